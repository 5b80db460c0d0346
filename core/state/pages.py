"""The history for a client that loads it, whole or a page at a time.

It is the transcript, then a reply that waits for a person, then the queued messages. A reply that is still streaming
comes by replay instead.
"""

from attrs import frozen

from perdure.core.state.fold import State
from perdure.core.text import Json, dumps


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
        finished = len(state.transcript)
        unfinished = _unfinished(state)[max(0, start - finished) : max(0, stop - finished)]
        return state.transcript.bodies(start, stop) + [dumps(message) for message in unfinished]

    def _stop(self, state: State) -> int:
        position = state.transcript.position(self.before)
        if position is not None:
            return position
        ids = [message["id"] for message in _unfinished(state)]
        if self.before is None:
            return len(state.transcript) + len(ids)
        if self.before in ids:
            return len(state.transcript) + ids.index(self.before)
        raise LookupError(f"This conversation's history has no message {self.before!r}.")


def _unfinished(state: State) -> list[Json]:
    waits = state.active and not state.streaming
    reply = state.active.message() if state.active and waits else None
    return [reply, *state.queued_messages()] if reply else state.queued_messages()
