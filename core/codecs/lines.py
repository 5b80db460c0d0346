"""Chunks from lines of JSON, with runs of deltas merged before they are parsed.

Nearly every line of a reply is a delta that differs from its neighbour only in its text. Splicing those texts as bytes
costs a fraction of building an object for each. The splice is made only where it provably means the same as the lines
one by one; anything odd is left to the parser.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import islice, repeat

import msgspec

from perdure.core.text import Json, loads

_BLOCK = 2048  # lines at a time: few enough to stay in the CPU's cache
_STRIDE = 8  # lines between probes for the end of a run

_decode = msgspec.json.Decoder(dict).decode
_decode_string = msgspec.json.Decoder(str).decode
_FAULTS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class LineReader:
    def __init__(self, *deltas: str) -> None:
        """Each of `deltas` is the line of a mergeable chunk, with `ID` for any string, `INDEX` for any number, and
        `TEXT` for the text. That must be the last field, and equally deep in all of them."""
        heads = "|".join(re.escape(delta.partition("TEXT}")[0]) for delta in deltas) or "(?!)"
        heads = heads.replace("ID", r'"[^"\\]*+"').replace("INDEX", r"\d++")
        self._head = re.compile(f'(?:{heads})"'.encode()).match
        self._tail = b'"' + (deltas[0].rpartition("TEXT")[2].encode() if deltas else b"")
        # A text that ends inside an escape or a surrogate pair would be completed by the next one.
        self._cut_escape = re.compile(rb"\\(?:u.{0,3}|u[dD][89abAB]..)?" + re.escape(self._tail) + rb"\n").search

    def read(self, lines: bytes) -> list[Json]:
        """The chunks before the first torn line."""
        return self._parse(lines.split(b"\n"))[0]

    def batches(self, bodies: Iterable[bytes] | bytes) -> Iterator[list[Json]]:
        """The same, a few at a time."""
        rest = iter(bodies.split(b"\n") if isinstance(bodies, bytes) else bodies)
        whole = True
        while whole and (block := list(islice(rest, _BLOCK))):
            chunks, whole = self._parse(block)
            yield chunks

    def _parse(self, lines: list[bytes]) -> tuple[list[Json], bool]:
        """The chunks, and whether no line was torn."""
        try:
            return list(map(_decode, filter(None, self._merged(lines) if len(lines) > 2 else lines))), True
        except _FAULTS:
            return read_plainly(lines)

    def _merged(self, lines: list[bytes]) -> list[bytes]:
        merged: list[bytes] = []
        match_head, at, count = self._head, 0, len(lines)
        while at < count:
            line = lines[at]
            at += 1
            if not (match := match_head(line)):
                merged.append(line)
                continue
            # Comparing is the cheapest test for a prefix. Probes may step over a stray line, which `_splice` catches.
            head = match[0]
            beyond, last = head + b"\xff", at - 1
            while (probe := last + _STRIDE) < count and head < lines[probe] < beyond:
                last = probe
            for stride in (4, 2, 1):
                if (probe := last + stride) < count and head < lines[probe] < beyond:
                    last = probe
            run = lines[at - 1 : last + 1]
            if last >= at and (spliced := self._splice(head, run)):
                merged.append(spliced)
            else:
                merged += run
            at = last + 1
        return merged

    def _splice(self, head: bytes, run: list[bytes]) -> bytes | None:
        """One line for a run of lines, if each is `head`, a text and the tail. Where a text is itself invalid, this
        raises or gives a line that does not parse."""
        tail, seams = self._tail, len(run) - 1
        rests = b"\n".join(map(bytes.removeprefix, run, repeat(head)))
        text = rests.replace(tail + b"\n", b"")
        if (
            len(rests) != len(b"".join(run)) + seams - len(head) * len(run)
            or len(text) != len(rests) - seams * (len(tail) + 1)
            or text[-len(tail) :] != tail
        ):
            return None
        if not rests.isascii():
            rests.decode()  # no character may straddle two lines
        if 0x5C in text and self._cut_escape(rests):
            return None
        if text.index(0x22) != len(text) - len(tail):
            try:
                _decode_string(b'"' + text[: 1 - len(tail)])  # a bare quote would begin another field
            except msgspec.DecodeError:
                return None
        return head + text


def read_plainly(lines: Iterable[bytes]) -> tuple[list[Json], bool]:
    """Parse line by line: the chunks, and whether no line was torn. This defines what reading means."""
    chunks = []
    for line in filter(bytes.strip, lines):
        try:
            chunks.append(loads(line, dict))
        except msgspec.DecodeError:
            return chunks, False
    return chunks, True
