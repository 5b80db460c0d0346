"""Large values, stored once for each conversation.

An edit repeats its attachment, a client sends the same tool definitions with every turn, and a tool's output is in
both the ledger and the message. So a store cuts each large JSON value out of a kept row and keeps it as a *payload*,
under its SHA-256 digest. The row keeps what is left, and its *cuts*: where each payload goes back in.

Parsing only chooses where to cut. A payload is a slice of the body, so any body comes back byte for byte.
"""

import struct
from collections.abc import Iterable, Iterator, Mapping
from hashlib import sha256

import msgspec
from msgspec import Struct

from perdure.core.log import Row
from perdure.storage.store import Key

LARGE = 16 << 10
MOST_DEPTH = 12
"""Each level of nesting is parsed once more, so this bound keeps the time linear in the body's size."""

CUT = struct.Struct(">32sQ")
"""A payload's digest, and its offset in what is left of the body. A row's cuts are stored end to end."""

_decode_container = msgspec.json.Decoder(list[msgspec.Raw] | dict[str, msgspec.Raw]).decode


class CutRows(Struct):
    rows: list[Row] = []
    """Every row, without its payloads."""
    cuts: dict[int, bytes] = {}
    """By `seq`, for the rows that had any."""
    payloads: dict[bytes, memoryview] = {}
    """By digest."""


def any_large(rows: Iterable[Row]) -> bool:
    for row in rows:  # noqa: SIM110 (a generator would cost more than the test, for every stream in every commit)
        if len(row.body) >= LARGE:
            return True
    return False


def cut(rows: Iterable[Row]) -> CutRows:
    result = CutRows()
    for row in rows:
        if row.kept and len(row.body) >= LARGE:
            row = _cut_row(row, result)
        result.rows.append(row)
    return result


def digests(cuts: Iterable[bytes]) -> set[bytes]:
    """The payloads that rows with these cuts use."""
    return {digest for packed in cuts for digest, _ in CUT.iter_unpack(packed)}


def restore(rest: bytes, cuts: bytes, payloads: Mapping[bytes, bytes]) -> bytes:
    pieces = []
    position = 0
    for digest, offset in CUT.iter_unpack(cuts):
        pieces.append(rest[position:offset])
        pieces.append(payloads[digest])
        position = offset
    pieces.append(rest[position:])
    return b"".join(pieces)


def describe_loss(key: Key) -> str:
    return f"Conversation {key[1]!r} of agent {key[0]!r} has a row whose payload is missing. Restore it from a backup."


def _cut_row(row: Row, result: CutRows) -> Row:
    body = memoryview(row.body)
    rest = bytearray()
    cuts = bytearray()
    position = 0
    for child in _large_children(row.body, slice(0, len(body))):
        for part in _payloads_in(row.body, child, depth=1):
            digest = sha256(body[part]).digest()
            result.payloads[digest] = body[part]
            rest += body[position : part.start]
            cuts += CUT.pack(digest, len(rest))
            position = part.stop
    if not cuts:
        return row
    rest += body[position:]
    result.cuts[row.seq] = bytes(cuts)
    return row._replace(body=bytes(rest))


def _payloads_in(body: bytes, value: slice, depth: int) -> Iterator[slice]:
    """Divide a large value at its large children, which may also turn up without it. Small stretches stay behind."""
    children = _large_children(body, value) if depth < MOST_DEPTH else []
    position = value.start
    for child in children:
        if child.start - position >= LARGE:
            yield slice(position, child.start)
        yield from _payloads_in(body, child, depth + 1)
        position = child.stop
    if value.stop - position >= LARGE:
        yield slice(position, value.stop)


def _large_children(body: bytes, value: slice) -> list[slice]:
    """Where the large members of a JSON array or object lie: in order, apart, and inside it. Anything else has none."""
    if body[value.start] not in b"[{":
        return []
    try:
        container = _decode_container(memoryview(body)[value])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return []
    members = container.items() if isinstance(container, dict) else ((None, member) for member in container)
    found = []
    # The decoder gives no offsets. This count is exact for compact JSON, and falls short if there is white space.
    position = value.start
    for key, member in members:
        position += len(",") if key is None else len(key) + len(',"":')
        if len(member) >= LARGE:
            position = body.find(memoryview(member)[:64], position, value.stop)
            if position < 0 or position + len(member) > value.stop:
                break  # a repeated key has put the members out of order
            found.append(slice(position, position + len(member)))
        position += len(member)
    return found
