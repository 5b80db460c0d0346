"""Save, then act: the gate holds each command back until every row written before it is committed.

A record changes the state at once, so decisions never wait for the store. Only their effects do, and they all wait
here. That is why nothing is shown, acknowledged or started before it is stored.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import TypeVar

from perdure.core.commands import Command, Send

C = TypeVar("C", bound=Command)


class Gate:
    def __init__(self) -> None:
        self.committed = 0
        self._fresh: list[Command] = []
        """The commands of the event that is being handled."""
        self._held: list[tuple[int, list[Command]]] = []
        """Those of earlier events, each batch with the `seq` that it waits for."""

    def emit(self, command: Command) -> None:
        self._fresh.append(command)

    def end_event(self, head: int) -> list[Command]:
        """Return the event's commands if the log is committed up to `head`. Otherwise hold them until it is."""
        fresh = _with_sends_joined(self._fresh) if len(self._fresh) > 1 else self._fresh
        self._fresh = []
        if fresh and self.committed < head:
            self._held.append((head, fresh))
            return []
        return fresh

    def confirm(self, seq: int) -> list[Command]:
        """Note a commit, and return the commands that waited for it."""
        self.committed = seq
        released: list[Command] = []
        held = self._held
        while held and held[0][0] <= seq:
            released += held.pop(0)[1]
        return released

    def held(self, kind: type[C]) -> list[C]:
        return [command for batch in self._batches() for command in batch if isinstance(command, kind)]

    def revoke(self, kind: type[C]) -> list[C]:
        """Take back the commands of one kind that are still held, and return them."""
        revoked = self.held(kind)
        for batch in self._batches():
            batch[:] = [command for command in batch if not isinstance(command, kind)]
        return revoked

    def _batches(self) -> list[list[Command]]:
        return [*(batch for _, batch in self._held), self._fresh]


def _with_sends_joined(commands: list[Command]) -> list[Command]:
    """Each `Send` costs a write to every socket, so neighbours that are for the same viewers become one."""
    joined: list[Command] = []
    for viewers, neighbours in groupby(commands, _viewers_of):
        if viewers is None:
            joined += neighbours
        else:
            frames = [frame for send in neighbours if isinstance(send, Send) for frame in send.frames]
            joined.append(Send(viewers, frames))
    return joined


def _viewers_of(command: Command) -> Sequence[int] | None:
    return command.viewers if isinstance(command, Send) else None
