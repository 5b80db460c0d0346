"""One conversation in memory: its core, and the sockets, tasks and waiters that carry out its commands.

A room is the owner of its conversation while it has an `epoch`, and otherwise follows the log for its viewers. When
it is fenced, or its core fails, it forgets the log and starts a new `generation`. Whoever awaits something of a room
compares generations afterwards, since what they saw before may never have been stored.
"""

import itertools
import logging
import weakref
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from functools import partial
from typing import Protocol, TypeVar, assert_never

import anyio
from msgspec import Struct

from perdure.adapters.definition import Definition
from perdure.adapters.runtime import messages, reports
from perdure.adapters.runtime.alarms import Alarms
from perdure.adapters.runtime.attempts import Attempts
from perdure.adapters.runtime.committer import Committer
from perdure.adapters.runtime.outlet import Outlet
from perdure.adapters.runtime.process import Process, ShuttingDown, persistently
from perdure.adapters.telemetry import log, log_exception
from perdure.adapters.tracing.spans import Spans
from perdure.core import Conversation
from perdure.core import commands as c
from perdure.core import events as e
from perdure.core.inputs import Input
from perdure.core.log import Append, Recall, Row
from perdure.core.needs import Need
from perdure.core.state.records import Receipt
from perdure.core.text import dumps
from perdure.storage import Claim, Key, StoreUnavailable

T = TypeVar("T")

UNLOADABLE = "the conversation could not be loaded"
MAX_FAULT_PAUSE = 5.0


class Loader(Protocol):
    """What a room asks of the node, which does these things for many rooms at once."""

    async def claim_for(self, room: "Room", input: Input) -> None:
        """Try to become the owner."""

    async def recall(self, room: "Room", recall: Recall) -> None:
        """Give the room's core the part of the past that it asks for."""

    async def catch_up(self, room: "Room") -> None:
        """Bring the room up to date with the store."""

    async def give_up(self, key: Key, epoch: int) -> None:
        """Release the conversation in the store."""


class Neighbours(Protocol):
    """The node's other conversations."""

    def serves(self, agent: str) -> bool: ...

    def room(self, key: Key) -> AbstractAsyncContextManager["Room"]: ...


class _Asked(Struct):
    """An input on its way. The outbox may ask the same one again before its first try has returned."""

    askers: int = 0
    receipt: Receipt | None = None


class Room:
    def __init__(
        self,
        key: Key,
        agent: Definition,
        process: Process,
        committer: Committer,
        alarms: Alarms,
        loader: Loader,
        neighbours: Neighbours,
    ) -> None:
        self.key = key
        self.agent = agent
        self.process = process
        self._committer = committer
        self._alarms = alarms
        self._loader = loader
        self._neighbours = neighbours
        self.core = Conversation(*key, agent.policy)
        self.epoch = 0
        self.generation = 0
        self.last: Row | None = None
        """The latest row that the core knows to be stored."""
        self.checked = process.store.outages
        """The store's count of outages when it was last seen to hold that row."""
        self.faults = 0
        self.shunned_until = 0.0
        """Until then it is claimed only for an input. After a fault, the nodes would pass it round at full speed."""
        self.pins = 0
        self.used = process.now()
        self.outlets: dict[int, Outlet] = {}
        self._viewer_numbers = itertools.count(1)
        # Its parts refer to it weakly, or only a full collection, which pauses every stream, could free a room.
        # Whatever works for it keeps it pinned.
        host: Room = weakref.proxy(self)
        self.spans = Spans(
            agent.name,
            lambda: host.core,
            lambda event: host.handle(event),
            process.now,
            with_content=agent.trace_content,
        )
        self._attempts = Attempts(host, committer)
        self._routing: list[Input] = []
        self._asked: dict[str, _Asked] = {}
        self._chores = 0
        self._changed: anyio.Event | None = None

    # Events and commands

    def handle(self, event: e.Event) -> None:
        try:
            for command in self.core.handle(event):
                if type(command) is c.Send:
                    for viewer in command.viewers:
                        outlet = self.outlets.get(viewer)
                        if outlet:
                            outlet.send(command.frames)
                elif type(command) is Append:
                    self._committer.add(self, command)
                else:
                    self._perform(command)
        except Exception as error:  # a faulty codec or row must not take the other conversations down
            self.abandon(error)
        if self.spans.open:
            self.spans.end_if_over()
        if self._changed:
            self._notify()

    def _perform(self, command: c.Command) -> None:
        match command:
            case c.WakeAt():
                self._alarms.set(self.key, command.time)
            case c.Acknowledge():
                if command.receipt.input in self._asked:
                    self._asked[command.receipt.input].receipt = command.receipt
            case c.StartAttempt():
                if command.action != "step":
                    reports.note_recovery(self, command)
                self._attempts.start(command)
            case c.Summarise():
                self._attempts.start(command)
            case c.TurnEnded():
                self.used = self.process.now()
                self._attempts.settings.forget(command.turn.id)
                reports.note(self, command)
            case c.Route():
                self._routing.append(command.input)
                if len(self._routing) == 1:
                    self.chore("routing", self._route)
            case c.Close():
                if command.viewer in self.outlets:
                    self.outlets[command.viewer].close(command.how)
            case c.CancelAttempt():
                self._attempts.cancel(command)
            case c.RunTool():
                self._attempts.tools.start(command)
            case c.CancelTool():
                self._attempts.tools.cancel(command.key)
            case c.SettleEffect():
                self._attempts.tools.settle(command)
            case c.Deliver():
                self.spawn("on_turn_end", reports.deliver, self, command)
            case c.Forward():
                self.spawn("forwarding", messages.forward, self, command)
            case c.Watch():
                self.spawn("watching a child", messages.watch, self, command)
            case c.Erase():
                self.spawn("erasing", reports.erase, self, command)
            case c.AskRecovery():
                self.process.spawn("on_recovery", reports.ask_recovery, self, command)
            case Recall():
                self.spawn("recalling", self._recall_for_core, command)
            case c.Release():
                self.shunned_until = self.process.now() + command.leave_for
                self._release()
            case c.TurnRecovering() | c.OutcomeUnknown() | c.DeliveryGivenUp():
                reports.note(self, command)
            case c.Send() | Append():
                raise AssertionError("handled on the hot path")
            case _:
                assert_never(command)

    def serves(self, agent: str) -> bool:
        return self._neighbours.serves(agent)

    def visit(self, key: Key) -> AbstractAsyncContextManager["Room"]:
        return self._neighbours.room(key)

    # Staying in memory

    def pin(self) -> None:
        self.pins += 1

    def unpin(self) -> None:
        self.pins -= 1
        self.used = self.process.now()

    def spawn(self, what: str, job: Callable[..., Awaitable[object]], *args: object) -> None:
        async def pinned() -> None:
            try:
                await job(*args)
            finally:
                self.unpin()

        self.pin()
        self.process.spawn(what, pinned)

    def chore(self, what: str, job: Callable[..., Awaitable[object]], *args: object) -> None:
        async def counted() -> None:
            try:
                await job(*args)
            finally:
                self._chores -= 1

        self._chores += 1
        self.spawn(what, counted)

    # Viewers and callers

    @contextmanager
    def viewer(self, outlet: Outlet) -> Iterator[int]:
        metrics = self.process.metrics
        number = next(self._viewer_numbers)
        self.outlets[number] = outlet
        metrics.viewers.inc()
        if self.process.closing:
            outlet.close("restart")
        try:
            yield number
        finally:
            del self.outlets[number]
            metrics.viewers.dec()
            if outlet.closed == "dropped":
                metrics.dropped_viewers.inc()
            self.handle(e.ViewerLeft(self.process.now(), number))

    def show(self, opened: e.SocketOpened | e.StreamOpened, generation: int) -> None:
        """Add a viewer, unless the log that was loaded for it has been forgotten since."""
        if generation == self.generation:
            self.handle(opened)
        else:
            self.outlets[opened.viewer].close("restart")

    async def ask(self, input: Input) -> Receipt:
        """Have the owner act on an input, and return once that is stored."""
        has_nobody_to_ask = self.process.closing and not (self.core.owned or self.process.store.shared)
        if has_nobody_to_ask:
            raise ShuttingDown
        generation = self.generation
        asked = self._asked.setdefault(input.id, _Asked())
        asked.askers += 1
        try:
            self.handle(e.Asked(self.process.now(), input))
            while asked.receipt is None:
                if self.generation != generation and not self.core.awaits(input.id):
                    raise StoreUnavailable(UNLOADABLE)
                await self._change()
            return asked.receipt
        finally:
            asked.askers -= 1
            if not asked.askers:
                del self._asked[input.id]

    async def settled(self) -> None:
        generation = self.generation
        while self.core.behind and self.generation == generation:
            await self._change()
        head = self.core.head
        while self._routing or (self.generation == generation and self.core.committed < head):
            await self._change()

    async def others_told(self) -> None:
        while self.core.state.debts.reach_others:
            await self._change()

    async def read(self, look: Callable[[Conversation], T], need: Need | None = None) -> T:
        """What `look` sees in the core, once that is stored and so may be shown. It gets what `need` recalls."""
        faults = self.faults
        while self.faults == faults:
            generation = self.generation
            try:
                recall = need(self.core.state) if need else None
                if recall is None:
                    seen = look(self.core)
            except LookupError:  # that something is not there may not be stored yet either
                if await self._holds_once_settled():
                    raise
            else:
                if recall:
                    await self._loader.recall(self, recall)
                elif await self._holds_once_settled():
                    return seen
            if self.generation != generation:
                await self._loader.catch_up(self)
        raise StoreUnavailable(UNLOADABLE)

    async def _holds_once_settled(self) -> bool:
        """Whether what the core knows now has been stored, and not lost."""
        generation = self.generation
        await self.settled()
        return self.generation == generation

    async def _change(self) -> None:
        if self.process.closed:
            raise ShuttingDown
        self._changed = self._changed or anyio.Event()
        await self._changed.wait()

    def _notify(self) -> None:
        if self._changed:
            self._changed.set()
            self._changed = None

    # The store

    async def _route(self) -> None:
        """Take each input to the owner: this process if it can claim the conversation, or else the inbox."""
        tried_to_claim = False
        while self._routing:
            input = self._routing[0]
            if self.core.owned:
                self._routing.pop(0)
                self.handle(e.Asked(self.process.now(), input))
            elif not tried_to_claim and not self.process.closing:
                await self._loader.claim_for(self, input)
                tried_to_claim = True
            else:
                try:
                    await persistently(partial(self.process.store.post, self.key, input.id, dumps(input)))
                except Exception as error:
                    self.abandon(error)
                self._routing.pop(0)
        self._notify()

    async def _recall_for_core(self, recall: Recall) -> None:
        try:
            await persistently(partial(self._loader.recall, self, recall))
        except ShuttingDown:
            pass
        except Exception as error:
            self.abandon(error)

    def _release(self) -> None:
        self.chore("release", self._loader.give_up, self.key, self.epoch)

    def stored(self, last: Row, now: float) -> None:
        self.last = last
        self.handle(e.Committed(now, last.seq))

    def acquire(self, claim: Claim) -> None:
        self.epoch = claim.epoch
        if claim.rows:
            self.last = claim.rows[-1]
        self.handle(e.Acquired(self.process.now(), claim.rows, claim.inbox))

    def learn(self, rows: Sequence[Row]) -> None:
        """Take rows that were read from the store. An owner that finds some it did not write has been fenced."""
        if not rows or rows[-1].seq <= self.core.head:
            return
        if self.core.owned or self.core.committed < self.core.head:
            self.fenced()
        else:
            self.last = rows[-1]
            self.handle(e.Learned(self.process.now(), rows))

    def note_checked(self, outages: int) -> None:
        self.checked = outages

    # Time, and leaving

    def tick(self, now: float) -> None:
        # The watchdog must not take waiting chunks for silence. It rests while a commit is pending, and taking chunks
        # in then would let the producer run ever further ahead of a store that is down.
        if self.core.committed == self.core.head:
            self._attempts.flush()
        self.handle(e.Tick(now))

    def drain(self, *, force: bool, until: float | None) -> None:
        self._attempts.flush()
        self.handle(e.Drain(self.process.now(), force, until))

    @property
    def leaving(self) -> bool:
        """Whether a shutdown must still wait for it."""
        return self.core.owned or self.core.committed < self.core.head or self._chores > 0

    @property
    def has_strays(self) -> bool:
        """Whether tools still run here for a conversation that was lost. Their results go to its new owner."""
        return self.generation > 0 and self._attempts.tools.running

    def fenced(self, why: str = "conversation lost to another node") -> None:
        log(logging.WARNING, why, agent=self.key[0], conversation=self.key[1])
        self._forget()
        self.handle(e.Fenced(self.process.now()))

    def rewound(self) -> None:
        if self.epoch:
            self._release()
        self.fenced("the store has lost rows of a conversation")

    def abandon(self, error: Exception) -> None:
        """Act as if this process had died for this one conversation."""
        log_exception("conversation failed", error, agent=self.key[0], conversation=self.key[1])
        self.faults += 1
        self.used = self.process.now()
        self.shunned_until = self.used + min(MAX_FAULT_PAUSE, self.faults / 4)
        if self.epoch:
            self._release()
        self._forget()
        self.core = Conversation(*self.key, self.agent.policy)
        self._attempts.cancel_all()
        self.dismiss()

    def close(self) -> None:
        """The node has dropped this room. Whatever is still on its way here finds it as after a fence."""
        self._forget()
        self.core.close()
        self._alarms.cancel(self.key)

    def dismiss(self) -> None:
        """Send every viewer to look elsewhere, and wake every waiter."""
        for outlet in self.outlets.values():
            outlet.close("restart")
        self._notify()

    def _forget(self) -> None:
        self.epoch = 0
        self.last = None
        self.generation += 1
        self._committer.discard(self)
