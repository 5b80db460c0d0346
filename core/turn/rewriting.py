"""Changes of the transcript other than a turn's own: another branch, a client's list, an import.

Nothing is deleted. What leaves the transcript stays in the tree.
"""

from collections.abc import Callable, Sequence

from perdure.core import inputs as i
from perdure.core.clock import Clock
from perdure.core.state import records as r
from perdure.core.state.transcript import as_ranges
from perdure.core.text import Json
from perdure.core.writer import Writer

MESSAGES_IN_A_ROW = 100
"""A long import is split, so that recalling one of its messages does not read them all."""


class Rewriting:
    def __init__(self, writer: Writer, clock: Clock, stop_all: Callable[[], None]) -> None:
        self._writer = writer
        self._state = writer.state
        self._clock = clock
        self._stop_all = stop_all

    def switch(self, switch: i.Switch) -> r.Receipt | None:
        transcript = self._state.transcript
        number = transcript.number(switch.message)
        if number is None:
            return invalid(switch, f"This conversation has no message {switch.message!r}.")
        if switch.version is not None:
            versions = transcript.tree.versions(number)
            if not 1 <= switch.version <= len(versions):
                return invalid(switch, f"That message has the versions 1 to {len(versions)}, not {switch.version}.")
            number = versions[switch.version - 1]
        if transcript.is_on_branch(number):
            return None
        if self._state.has_unfinished_turn:
            return r.Receipt(switch.id, refusal="busy", reason="A turn is unfinished. Stop it before switching.")
        self.go_to(transcript.tree.newest_under(number))
        return None

    def go_to(self, number: int) -> None:
        """Make the transcript end in this message."""
        self._stop_all()
        transcript = self._state.transcript
        path = transcript.tree.path(number)
        shared = sum(map(transcript.is_on_branch, path))
        if path != transcript.branch:
            self._writer.write(r.Rewritten(self._clock.now, shared, rejoined=as_ranges(path[shared:])))

    def rewrite(self, keep: int, tail: list[Json], times: Sequence[float] = ()) -> None:
        self._stop_all()
        if not tail and keep >= len(self._state.transcript):
            return
        for start in range(0, len(tail) or 1, MESSAGES_IN_A_ROW):
            part = slice(start, start + MESSAGES_IN_A_ROW)
            self._writer.write(r.Rewritten(self._clock.now, keep + start, tail[part], times=list(times[part])))

    def set_messages(self, wanted: i.SetMessages) -> None:
        """A client may remove or reorder messages, and write the user's. Any other message is the stored one."""
        state = self._state
        transcript = state.transcript
        listed = {item if isinstance(item, str) else item["id"]: item for item in wanted.messages}
        unfinished = {turn.message_id for turn in state.queue} | {state.active.id if state.active else None}
        positions = [position for position in map(transcript.position, listed) if position is not None]
        keep = min(positions, default=len(transcript)) if wanted.is_partial else 0
        tail: list[Json] = []
        for id, item in listed.items():
            position = transcript.position(id)
            stored = None if position is None else transcript.message(position)
            is_the_users = stored["role"] == "user" if stored else id not in state.turns
            message = item if isinstance(item, dict) and is_the_users and id not in unfinished else stored
            if position == keep and not tail and message == stored:
                keep += 1
            elif message:
                tail.append(message)
        if not tail and keep == len(transcript):
            return
        # Stopping adds the unfinished messages to the transcript. Those that the client lists stay.
        self._stop_all()
        for id in listed:
            position = transcript.position(id)
            if id in unfinished and position is not None:
                tail.append(transcript.message(position))
        self.rewrite(keep, tail)

    def add(self, input: i.Import) -> r.Receipt | None:
        state = self._state
        if state.has_unfinished_turn:
            return r.Receipt(input.id, refusal="busy", reason="A turn is unfinished. Stop it before importing.")
        for message in input.messages:
            if state.transcript.position(message["id"]) is not None:
                return invalid(input, f"The conversation already has a message with the id {message['id']!r}.")
        self.rewrite(len(state.transcript), input.messages)
        return None


def invalid(input: i.Input, reason: str) -> r.Receipt:
    return r.Receipt(input.id, refusal="invalid", reason=reason)
