"""The index of a conversation: the names under which old rows can be found without reading the log.

A message has two marks, for its number and for its id. A request has one, which only says that it is known. They are
written with each checkpoint, for what that checkpoint takes out of a load.
"""

from collections.abc import Iterable, Iterator, Sequence

import msgspec
from msgspec import Raw, Struct

from perdure.core.log import Mark, Row, Span
from perdure.core.state.transcript import Message, Place, as_ranges
from perdure.core.text import dumps


class _Holder(Struct):
    """Any record that brings messages, even one of a newer version."""

    at: float = 0.0
    message: Raw = Raw()
    tail: list[Raw] = []
    times: list[float] = []


_decode_holder = msgspec.json.Decoder(_Holder).decode
_decode_place = msgspec.json.Decoder(Place).decode


def by_id(id: str) -> str:
    return f"id:{id}"


def by_request(request: str) -> str:
    return f"request:{request}"


def by_number(number: int) -> str:
    return f"message:{number:012}"  # padded, so that names sort as numbers do


def names_a_number(name: str) -> bool:
    return name.startswith("message:")


def spans_of(numbers: Sequence[int]) -> tuple[Span, ...]:
    return tuple(Span(by_number(start), by_number(stop - 1)) for start, stop in as_ranges(numbers))


def marks_of(message: Message) -> list[Mark]:
    place = message.place
    note = dumps(place)
    return [Mark(by_number(place.number), message.seq, note), Mark(by_id(place.id), message.seq, note)]


def messages_at(marks: Iterable[Mark], rows: Iterable[Row]) -> Iterator[Message]:
    """The messages that these marks name, out of their rows."""
    held = {row.seq: _messages_in(row) for row in rows}
    for mark in marks:
        if mark.note:
            place = _decode_place(mark.note)
            yield Message(place, mark.seq, *held[mark.seq][place.slot])


def _messages_in(row: Row) -> list[tuple[bytes, float]]:
    """Each one's body and time."""
    holder = _decode_holder(row.body)
    bodies = [bytes(message) for message in holder.tail or [holder.message]]
    return list(zip(bodies, holder.times or [holder.at] * len(bodies), strict=True))
