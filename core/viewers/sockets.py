"""A conversation's open sockets, and what is on its way to them: live chunks, held-back ends and the message list."""

from bisect import insort
from collections.abc import Iterable, Sequence
from math import inf
from typing import Any

from attrs import Factory, define, frozen

from perdure.core.codecs.codec import Chunk
from perdure.core.commands import Send
from perdure.core.inputs import Input
from perdure.core.journal import Journal
from perdure.core.state.fold import Run
from perdure.core.text import dumps, loads
from perdure.core.wire import cloudflare as f

SETTLE = 0.1
"""A tab applies chunks asynchronously, so a list right behind an end overtakes them."""
CATCH_UP = 0.5
"""A tab that gets a replay and its end between two renders keeps showing the error of its lost connection."""


@frozen
class Greeting:
    until: float


@frozen
class Pending:
    probe: f.Probe
    remind_at: float


@frozen
class Offer:
    request: str
    probed: bool


@define
class Socket:
    caller: Any
    vocabulary: str | None
    reads_snapshots: bool
    """Whether it learns the history from chunks, and not from the list's UI messages."""
    opened_at: float
    wait: Greeting | Pending | None = None
    offer: Offer | None = None
    sent: dict[str, Input] = Factory(dict)
    """Its inputs that have no receipt yet."""
    own: set[str] = Factory(set)
    """Its requests that have not ended."""
    lost: Sequence[str] = ()
    """The requests that its last probe asked for. It reads no stream of those, even if it sent them."""
    holds: Run | None = None
    """The resumed run whose earlier chunks it has, so that it needs only the rest."""
    attached: bool = False
    """Whether it reads the live run as a stream of its own, rather than watching."""
    acked: bool = False
    """Whether it took an offer of the live run. A tab ignores a second one."""
    acked_at: float = -inf
    probed: bool = False

    def reads(self, request: str) -> bool:
        """Whether it sent the request, and still reads the answer as a stream of its own."""
        return request in self.own and request not in self.lost


class Audience:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._state = journal.state
        self.sockets: dict[int, Socket] = {}
        self.live: dict[bytes, dict[int, None]] = {}
        """The sockets that get the current run live, by the head of their frames."""
        self._ends: list[tuple[float, int, bytes]] = []
        self._list_at: float | None = None

    def send(self, viewers: Iterable[int], frames: list[bytes]) -> None:
        if frames and (viewers := tuple(viewers)):
            self._journal.emit(Send(viewers, frames))

    def tell(self, viewers: Iterable[int], type: str, **members: object) -> None:
        self.send(viewers, [f.notice(type, **members)])

    def send_chunks(self, viewers: Iterable[int], head: bytes, chunks: Iterable[Chunk]) -> None:
        self.send(viewers, f.chunks(head, map(dumps, chunks)))

    def tick(self) -> None:
        self.send_ends(self._journal.now)
        if self._list_at is not None and self._journal.now < self._list_at:
            self._journal.wake(self._list_at)

    # Live chunks

    def is_live(self, viewer: int) -> bool:
        return any(viewer in viewers for viewers in self.live.values())

    def go_live(self, head: bytes, viewers: Sequence[int]) -> None:
        if viewers:
            self.live.setdefault(head, {}).update(dict.fromkeys(viewers))

    def go_quiet(self, viewer: int) -> None:
        for head, viewers in list(self.live.items()):
            viewers.pop(viewer, None)
            if not viewers:
                del self.live[head]

    # Ends

    def end(self, viewers: Iterable[int], frame: bytes) -> None:
        """Send a run's last frame, later to those that have only just had its replay."""
        ready = []
        for viewer in viewers:
            if (due := self.sockets[viewer].acked_at + CATCH_UP) <= self._journal.now:
                ready.append(viewer)
            else:
                insort(self._ends, (due, viewer, frame))
                self._journal.wake(due)
        self.send(ready, [frame])

    def send_ends(self, until: float = inf) -> None:
        while self._ends and self._ends[0][0] <= until:
            _, viewer, frame = self._ends.pop(0)
            self.send([viewer], [frame])
        if self._ends:
            self._journal.wake(self._ends[0][0])

    # The list

    def send_list(self, viewers: Iterable[int], *, connect: bool = False, reply: bool = True) -> None:
        state, turn = self._state, self._state.active
        replayed_twice = turn is not None and turn.phase != "paused" and bool(turn.reply.unsettled)
        bodies, queued = state.messages(reply=reply and not replayed_twice), state.queued_messages()
        groups: dict[bool, list[int]] = {}
        for viewer in viewers:
            # The run of an unfinished turn brings a snapshot of its own.
            groups.setdefault(self.sockets[viewer].reads_snapshots and turn is None, []).append(viewer)
        for as_chunks, group in groups.items():
            snapshot = state.codec.snapshot([*map(loads, bodies), *queued]) if as_chunks else None
            self.send(group, [f.message_list(bodies, queued, connect=connect, snapshot=snapshot)])

    def list_now(self) -> None:
        self._list_at = self._journal.now

    def list_after_ends(self) -> None:
        self._list_at = (self._ends[-1][0] if self._ends else self._journal.now) + SETTLE
        self._journal.wake(self._list_at)

    def cancel_list(self) -> None:
        self._list_at = None

    def flush(self) -> None:
        """Send the list if it is due. This waits for the end of an event, so that one list covers all its changes."""
        if self._list_at is not None and self._list_at <= self._journal.now:
            self._list_at = None
            self.send_ends()
            self.send_list(self.sockets)
