"""A producer's chunks from lines of JSON, with runs of deltas merged before they are parsed.

Nearly every line is a delta that differs from its neighbour only in its text. Splicing those texts as bytes costs a
fraction of building and checking an object for each. Such a line is a head, a text and a tail:

    {"type":"text-delta","id":"a","delta":"Hello"}
    |---------------- head ---------------|     |tail

The reader works in three steps:

1. It finds a line that begins with a known head, and guesses how far the run of lines with that head goes.
2. It splices the run into one line, but only if that provably means the same as the lines one by one.
3. It parses the lines that are left. If any fails, it starts again with `read_plainly`, which defines what reading
   means.
"""

import re
from collections.abc import Iterable

import msgspec

from perdure.core.text import Json, loads

_WORTH_MERGING = 5
"""Fewer lines than this are parsed as they are."""

# These are integers, which `in` and `find` look for faster than bytes.
_BACKSLASH = ord("\\")
_QUOTE = ord('"')

_decode = msgspec.json.Decoder(dict).decode
_FAULTS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class LineReader:
    def __init__(self, *deltas: str) -> None:
        """Each of `deltas` is the line of a mergeable chunk, with `ID` for any string, `INDEX` for any number, and
        `TEXT` for the text. The text must be the last field, and equally deep in all of them."""
        matches_nothing = "(?!)"
        heads = "|".join(re.escape(delta.partition("TEXT}")[0]) for delta in deltas) or matches_nothing
        heads = heads.replace("ID", r'"[^"\\]*+"').replace("INDEX", r"\d++")
        self._match_head = re.compile(f'(?:{heads})"'.encode()).match
        braces = deltas[0].rpartition("TEXT")[2] if deltas else ""
        self._tail = b'"' + braces.encode()
        self._line_end = self._tail + b"\n"
        self._is_one_string = re.compile(rb'[^"\\]*+(?:\\.[^"\\]*+)*+' + re.escape(self._tail)).fullmatch
        # A text that ends inside an escape or a surrogate pair would be completed by the next one.
        self._has_cut_escape = re.compile(rb"\\(?:u.{0,3}|u[dD][89abAB]..)?" + re.escape(self._line_end)).search

    def read(self, data: bytes) -> list[Json]:
        """The chunks before the first torn line."""
        lines = data.split(b"\n")
        try:
            merged = self._merged(lines) if len(lines) >= _WORTH_MERGING else lines
            return list(map(_decode, filter(None, merged)))
        except _FAULTS:
            return read_plainly(lines)

    def _merged(self, lines: list[bytes]) -> list[bytes]:
        merged: list[bytes] = []
        match_head = self._match_head
        count = len(lines)
        copied = 0  # the lines before this one are in `merged`
        first = 0
        while first < count:
            match = match_head(lines[first])
            if not match:
                first += 1
                continue
            # A line begins with `head` if it sorts between these two, and comparing is the cheapest such test.
            head = match[0]
            beyond = head + b"\xff"
            # These strides may step over a stray line, which `_splice` catches.
            last = first
            while last + 8 < count and head < lines[last + 8] < beyond:
                last += 8
            for stride in (4, 2, 1):
                if last + stride < count and head < lines[last + stride] < beyond:
                    last += stride
            spliced = self._splice(head, lines[first : last + 1]) if last > first else None
            if spliced:
                merged += lines[copied:first]
                merged.append(spliced)
                copied = last + 1
            first = last + 3  # the next two lines nearly always close this lane and open another
        return merged + lines[copied:]

    def _splice(self, head: bytes, run: list[bytes]) -> bytes | None:
        """One line for a run of lines, or None unless each of them is `head`, a text and the tail.

        If a text is itself invalid, this raises or gives a line that does not parse.
        """
        breaks = len(run) - 1
        headless = b"\n".join([line.removeprefix(head) for line in run])
        joined = headless.replace(self._line_end, b"")  # all the texts, and the last line's tail
        # Counting the bytes that went shows whether every line had its head and its tail.
        head_bytes = len(b"".join(run)) + breaks - len(headless)
        if head_bytes != len(head) * len(run):
            return None
        tail_bytes = len(headless) - len(joined)
        if tail_bytes != len(self._line_end) * breaks:
            return None
        if not headless.isascii():
            headless.decode()  # raises if a character straddles two lines
        if _BACKSLASH in joined and self._has_cut_escape(headless):
            return None
        only_the_tail_has_a_quote = joined[joined.find(_QUOTE) :] == self._tail
        if not only_the_tail_has_a_quote and not self._is_one_string(joined):
            return None  # a bare quote begins another field
        return head + joined


def read_plainly(lines: Iterable[bytes], shape: object = dict) -> list[Json]:
    """The chunks before the first torn line, parsed one by one."""
    chunks = []
    for line in filter(bytes.strip, lines):
        try:
            chunks.append(loads(line, shape))
        except msgspec.DecodeError:
            break
    return chunks
