"""The rows that hold a reply: an `Output` record, and then one line for each chunk.

A line that is a number stands for so many gaps, which `chunks.py` explains.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from typing import TypeAlias

import msgspec

from perdure.core.codecs.codec import Chunk
from perdure.core.codecs.lines import read_plainly
from perdure.core.log import Row
from perdure.core.state.records import Output
from perdure.core.text import Json, dumps

Line: TypeAlias = Chunk | int

MOST_JOINED = 96
"""More would only be copied through memory that the processor's cache does not hold."""

_decode_lines = msgspec.json.Decoder(dict | int).decode_lines
_decode_record = msgspec.json.Decoder(Output).decode


def output_row(seq: int, offset: int, cursor: Json | None, lines: list[bytes]) -> Row:
    return Row(seq, False, b"\n".join([dumps(Output(offset, cursor)), *lines]))


def parse_lines(stored: bytes) -> list[Line]:
    """The lines before the first that is torn."""
    try:
        return _decode_lines(stored)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return list(read_plainly(stored.split(b"\n"), dict | int))


def joined(rows: Iterable[Row], after: int) -> Iterator[Row]:
    """The rows beyond the `seq` `after`, with output rows that follow on from each other as one, which folds faster."""
    news = [row for row in rows if row.seq > after]
    for kept, alike in groupby(news, attrgetter("kept")):
        stretch = list(alike)
        yield from stretch if kept or len(stretch) < 3 else _joined_outputs(stretch)


def _joined_outputs(rows: list[Row]) -> Iterator[Row]:
    """The last row stays as it is. It has the latest cursor, and its offset shows whether any row is missing."""
    *earlier, last = rows
    pieces: list[bytes] = []
    seq = 0
    offset = 0
    for row in earlier:
        record, _, lines = row.body.partition(b"\n")
        try:
            start = _decode_record(record).offset
        except msgspec.ValidationError:  # a newer version's kind of row
            start = -1
        follows_on = start > offset >= 0
        if pieces and (not follows_on or len(pieces) == MOST_JOINED):
            yield Row(seq, False, b"\n".join(pieces))
            pieces = []
        pieces.append(lines if pieces else row.body)
        seq = row.seq
        offset = start
    if pieces:
        yield Row(seq, False, b"\n".join(pieces))
    yield last
