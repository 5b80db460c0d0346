"""The history for a client that loads it, whole or a page at a time.

It is the transcript, then a reply that waits for a person, then the queued messages. A reply that is still streaming
comes by replay instead.
"""

from typing import NamedTuple

from attrs import frozen

from perdure.core.state.fold import State
from perdure.core.state.transcript import Message
from perdure.core.text import Json, dumps


class Listed(NamedTuple):
    """A message of the history, with what its body does not say."""

    body: bytes
    at: float
    version: int = 1
    versions: int = 1


@frozen
class Page:
    before: str | None = None
    """The page ends just before the message with this id."""
    limit: int | None = None

    def bounds(self, state: State) -> tuple[int, int]:
        """The positions at which the page starts and stops. Raises `LookupError` for an unknown `before`."""
        stop = self._stop(state)
        start = 0 if self.limit is None else max(0, stop - self.limit)
        return start, stop

    def read(self, state: State) -> list[bytes]:
        start, stop = self.bounds(state)
        return state.transcript.bodies(start, stop) + [dumps(message) for message, _ in self._unfinished(state)]

    def listed(self, state: State) -> list[Listed]:
        start, stop = self.bounds(state)
        transcript = state.transcript
        finished = [listed(state, transcript.in_memory[number]) for number in transcript.branch[start:stop]]
        return finished + [Listed(dumps(message), at) for message, at in self._unfinished(state)]

    def _unfinished(self, state: State) -> list[tuple[Json, float]]:
        start, stop = self.bounds(state)
        finished = len(state.transcript)
        return _unfinished(state)[max(0, start - finished) : max(0, stop - finished)]

    def _stop(self, state: State) -> int:
        position = state.transcript.position(self.before)
        if position is not None:
            return position
        ids = [message["id"] for message, _ in _unfinished(state)]
        if self.before is None:
            return len(state.transcript) + len(ids)
        if self.before in ids:
            return len(state.transcript) + ids.index(self.before)
        raise LookupError(f"This conversation's history has no message {self.before!r}.")


def listed(state: State, message: Message) -> Listed:
    number = message.place.number
    versions = state.transcript.tree.versions(number)
    return Listed(message.body, message.at, versions.index(number) + 1, len(versions))


def _unfinished(state: State) -> list[tuple[Json, float]]:
    """Each message with its time."""
    found = [(turn.submitted.message, turn.submitted.at) for turn in state.queue]
    if state.active and not state.streaming:
        found.insert(0, (state.active.message(), state.active.run.ended_at))
    return [(message, at) for message, at in found if message]
