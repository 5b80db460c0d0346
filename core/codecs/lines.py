"""Chunks from lines of JSON, with runs of deltas merged before they are parsed.

Nearly every line of a reply is a delta that differs from its neighbour only in its text. Splicing those texts as bytes
costs a fraction of building an object for each. The splice is made only where it provably means the same as the lines
one by one; anything odd is left to the parser.
"""

import re
from collections.abc import Iterable, Iterator

import msgspec

from perdure.core.text import Json, loads

_BLOCK = 2048  # lines at a time: few enough to stay in the CPU's cache
_BACKSLASH, _QUOTE = b'\\"'  # as integers, which `in` and `find` look for fastest

_decode = msgspec.json.Decoder(dict).decode
_FAULTS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class LineReader:
    def __init__(self, *deltas: str) -> None:
        """Each of `deltas` is the line of a mergeable chunk, with `ID` for any string, `INDEX` for any number, and
        `TEXT` for the text. That must be the last field, and equally deep in all of them."""
        heads = "|".join(re.escape(delta.partition("TEXT}")[0]) for delta in deltas) or "(?!)"
        heads = heads.replace("ID", r'"[^"\\]*+"').replace("INDEX", r"\d++")
        self._head = re.compile(f'(?:{heads})"'.encode()).match
        self._tail = b'"' + (deltas[0].rpartition("TEXT")[2].encode() if deltas else b"")
        self._seam = self._tail + b"\n"
        self._one_string = re.compile(rb'[^"\\]*+(?:\\.[^"\\]*+)*+' + re.escape(self._tail)).fullmatch
        # A text that ends inside an escape or a surrogate pair would be completed by the next one.
        self._cut_escape = re.compile(rb"\\(?:u.{0,3}|u[dD][89abAB]..)?" + re.escape(self._seam)).search

    def read(self, lines: bytes) -> list[Json]:
        """The chunks before the first torn line."""
        return self._parse(lines.split(b"\n"))[0]

    def batches(self, bodies: Iterable[bytes] | bytes) -> Iterator[list[Json]]:
        """The same, a few at a time."""
        lines = bodies.split(b"\n") if isinstance(bodies, bytes) else bodies if type(bodies) is list else list(bodies)
        for at in range(0, len(lines), _BLOCK):
            chunks, whole = self._parse(lines[at : at + _BLOCK])
            yield chunks
            if not whole:
                return

    def _parse(self, lines: list[bytes]) -> tuple[list[Json], bool]:
        """The chunks, and whether no line was torn."""
        try:
            return list(map(_decode, filter(None, self._merged(lines) if len(lines) > 4 else lines))), True
        except _FAULTS:
            return read_plainly(lines)

    def _merged(self, lines: list[bytes]) -> list[bytes]:
        merged: list[bytes] = []
        match_head, count = self._head, len(lines)
        done = at = 0
        while at < count:
            if not (match := match_head(lines[at])):
                at += 1
                continue
            # Comparing is the cheapest test for a prefix. Probes may step over a stray line, which `_splice` catches.
            head = match[0]
            beyond, last = head + b"\xff", at
            while last + 8 < count and head < lines[last + 8] < beyond:
                last += 8
            for stride in (4, 2, 1):
                if last + stride < count and head < lines[last + stride] < beyond:
                    last += stride
            if last > at and (spliced := self._splice(head, lines[at : last + 1])):
                merged += lines[done:at]
                merged.append(spliced)
                done = last + 1
            at = last + 3  # the next two lines nearly always close this lane and open another
        return merged + lines[done:]

    def _splice(self, head: bytes, run: list[bytes]) -> bytes | None:
        """One line for a run of lines, if each is `head`, a text and the tail. Where a text is itself invalid, this
        raises or gives a line that does not parse."""
        tail, seam, count = self._tail, self._seam, len(run)
        rests = b"\n".join([line.removeprefix(head) for line in run])
        text = rests.replace(seam, b"")
        if len(b"".join(run)) - len(rests) != (len(head) - 1) * count + 1:
            return None  # a line lacked the head
        if len(rests) - len(text) != len(seam) * (count - 1):
            return None  # or the tail
        if not rests.isascii():
            rests.decode()  # no character may straddle two lines
        if _BACKSLASH in text and self._cut_escape(rests):
            return None
        if text[text.find(_QUOTE) :] != tail and not self._one_string(text):
            return None  # a bare quote begins another field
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
