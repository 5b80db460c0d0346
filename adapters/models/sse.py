"""Reading server-sent events. All three providers repeat an event's name in its data, so only the data is kept."""

import json
from typing import Generic, TypeVar

import msgspec

from perdure.adapters.models.model import ModelError

T = TypeVar("T")


class Splitter:
    """Bytes in any chunking go in, and the data of each whole event comes out."""

    def __init__(self) -> None:
        self._unfinished_line: list[bytes] = []
        self._data: list[bytes] = []
        """The data lines of the event under way."""

    def feed(self, chunk: bytes) -> list[bytes]:
        *lines, rest = chunk.replace(b"\r", b"").split(b"\n")
        if lines and self._unfinished_line:
            lines[0] = b"".join([*self._unfinished_line, lines[0]])
            self._unfinished_line.clear()
        if rest:
            self._unfinished_line.append(rest)
        events = []
        data = self._data
        for line in lines:
            if line.startswith(b"data:"):
                data.append(line[5:])
            elif data and not line:  # a blank line ends an event
                event = b"\n".join(data).strip()
                if event:
                    events.append(event)
                data.clear()
        return events


class Decoder(Generic[T]):
    """JSON to `shape`. Half of a surrogate pair is kept, since the next event may hold the other half."""

    def __init__(self, shape: type[T]) -> None:
        self._shape = shape
        self._decode = msgspec.json.Decoder(shape).decode

    def decode(self, data: bytes) -> T:
        try:
            return self._decode(data)
        except (msgspec.DecodeError, ValueError, RecursionError):
            try:  # the standard library's parser accepts half a pair
                return msgspec.convert(json.loads(data), self._shape)
            except (msgspec.DecodeError, ValueError, RecursionError):
                raise ModelError("the provider sent an event that could not be read", transient=True) from None
