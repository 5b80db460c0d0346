"""How many JSON values are built from one request.

A small value costs 30 times its size in memory, so a limit on bytes does not bound what parsing costs. Skipping a
value builds nothing. So a request is cut into `Raw` pieces, and a piece's values are counted before it is parsed.
"""

from collections.abc import Sequence
from itertools import count
from typing import TypeAlias, TypeVar

from msgspec import Raw, Struct

from perdure.core.wire.checks import BadRequest, parse

T = TypeVar("T")
Data: TypeAlias = bytes | str | Raw

MAX_VALUES = 200_000
TOO_MANY = f"Apart from the history, a request is limited to {MAX_VALUES} JSON values. Send large data as a file."
OUTPUT_TOO_MANY = f"The output is over the limit of {MAX_VALUES} JSON values."
_PIECE_BYTES = 2**18


class Allowance:
    """What is left of one request's limit."""

    def __init__(self, request: Data) -> None:
        self._could_pass_limit = len(request) > MAX_VALUES
        self._left = MAX_VALUES

    def covers(self, data: Data) -> bool:
        """Whether there is room for these values. If there is, they take it."""
        values = _count(data, self._left) if self._could_pass_limit else 0
        if values > self._left:
            return False
        self._left -= values
        return True

    def spend(self, data: Data) -> None:
        if not self.covers(data):
            raise BadRequest(TOO_MANY)

    def parse(self, data: Data, shape: type[T], what: str) -> T:
        self.spend(data)
        return parse(data, shape, what)


def smallest_first(outputs: Sequence[Raw]) -> list[int]:
    """The order in which outputs get room. Those of server tools come back too, and must not crowd a client's out."""
    return sorted(range(len(outputs)), key=lambda index: len(outputs[index]))


def check_frame(data: str) -> None:
    """Refuse a frame with too many values. Those that hold a history are counted by whoever reads them."""
    if len(data) > MAX_VALUES:
        allowance = Allowance(data)
        for name, value in members(data, "frame").items():
            if name not in ("messages", "input"):
                allowance.spend(value)


class _Name(str):
    """A key. msgspec asks a hook to make each one, which lets the hook count them."""


def members(data: Data, what: str) -> dict[str, Raw]:
    """An object's members, unparsed."""
    seen = count(1)

    def name(_: type, key: str) -> _Name:
        if next(seen) > MAX_VALUES:
            raise ValueError(f"it has more than {MAX_VALUES} members")
        return _Name(key)

    return {str(key): value for key, value in parse(data, dict[_Name, Raw], what, name).items()}


def objects(data: Raw, what: str) -> list[Raw]:
    """The items of an array of objects, unparsed."""
    if len(data) > MAX_VALUES and bytes(data).count(b",") >= MAX_VALUES:
        _check_length(data, what)
    return parse(data, list[Raw], what)


def _check_length(data: Raw, what: str) -> None:
    """msgspec's own `max_length` is checked only once the whole list has been built."""
    seen = count(1)

    class Counted(Struct):
        def __post_init__(self) -> None:
            if next(seen) > MAX_VALUES:
                raise ValueError(f"it has more than {MAX_VALUES} items")

    parse(data, list[Counted], what)


def _count(data: Data, most: int) -> int:
    """One, and one more for each comma and opening bracket outside strings. Counting stops once it is past `most`."""
    whole = memoryview(data.encode(errors="replace") if isinstance(data, str) else data)
    values = 1
    in_string = False
    start = 0
    while start < len(whole) and values <= most:
        piece = bytes(whole[start : start + _PIECE_BYTES])
        start += _PIECE_BYTES
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            start += piece.endswith(b"\\")  # the next byte is escaped
        stretches = piece.split(b'"')
        outside = b"".join(stretches[in_string::2])
        values += outside.count(b",") + outside.count(b"[") + outside.count(b"{")
        in_string ^= len(stretches) % 2 == 0
    return values
