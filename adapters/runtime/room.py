"""One conversation in memory: its core, and the sockets, tasks and waiters that carry out its commands."""

import itertools
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, TypeVar, assert_never

import anyio

from perdure.adapters.agent import Agent
from perdure.adapters.hooks import Interruption, Recovery, call_hook, turn_result
from perdure.adapters.runtime.attempts import Attempts
from perdure.adapters.runtime.committer import persistently
from perdure.adapters.runtime.outlet import Outlet
from perdure.adapters.telemetry import log, log_exception
from perdure.core import Conversation
from perdure.core import commands as c
from perdure.core import events as e
from perdure.core.inputs import Input
from perdure.core.log import Append, Row
from perdure.core.state.records import CallKey, Receipt
from perdure.core.text import dumps, loads
from perdure.storage import Key, StoreUnavailable

if TYPE_CHECKING:
    from perdure.adapters.runtime.node import Node

T = TypeVar("T")

UNLOADABLE = "the conversation could not be loaded"
MAX_FAULT_PAUSE = 5.0

_viewer_numbers = itertools.count(1)


class Room:
    def __init__(self, node: "Node", agent: Agent, key: Key) -> None:
        self.node = node
        self.agent = agent
        self.key = key
        self.core = Conversation(*key, agent.policy)
        self.epoch = 0
        self.generation = 0
        """Rises whenever the core forgets the log, so that reads which began before that are not applied."""
        self.last: Row | None = None
        """The latest row that the core knows to be stored."""
        self.checked = node.store.outages
        """The store's count of outages when it was last seen to hold that row."""
        self.faults = 0
        self.shunned_until = 0.0
        """After a fault the conversation is left alone for a while, or the nodes would pass it round at full speed."""
        self.pins = 0
        self.used = node.now()
        self.alarm = 0.0
        self.outlets: dict[int, Outlet] = {}
        self._attempts = Attempts(self)
        self._routing: deque[Input] = deque()
        self._receipts: dict[str, Receipt | None] = {}
        self._chores = 0
        self._tools: set[CallKey] = set()
        self.strays: set[CallKey] = set()
        """Tools that still run here, for a conversation that was lost. Their results go to its new owner."""
        self._changed: anyio.Event | None = None

    def unpin(self) -> None:
        self.pins -= 1
        self.used = self.node.now()

    def handle(self, event: e.Event) -> None:
        if type(event) is e.ToolEnded and event.final:
            self._tools.discard(event.key)
            self.strays.discard(event.key)
        try:
            for command in self.core.handle(event):
                if type(command) is c.Send:
                    for viewer in command.viewers:
                        if outlet := self.outlets.get(viewer):
                            outlet.send(command.frames)
                elif type(command) is Append:
                    self.node.committer.add(self, command)
                else:
                    self._perform(command)
        except Exception as error:  # a faulty codec or row must not take the other conversations down
            self.abandon(error)
        if self._changed:
            self._notify()

    def _perform(self, command: c.Command) -> None:
        node, (agent, conversation) = self.node, self.key
        match command:
            case c.WakeAt():
                node.wake(self, command.time)
            case c.Acknowledge():
                if command.receipt.input in self._receipts:
                    self._receipts[command.receipt.input] = command.receipt
            case c.StartAttempt():
                if command.action != "step":
                    node.metrics.recoveries.labels(agent, command.strategy or command.action).inc()
                self._attempts.start(command)
            case c.Route():
                self._routing.append(command.input)
                if len(self._routing) == 1:
                    self.chore("routing", self._route)
            case c.TurnEnded():
                self._turn_ended(command)
            case c.Close():
                if outlet := self.outlets.get(command.viewer):
                    outlet.close(command.how)
            case c.CancelAttempt():
                self._attempts.cancel(command)
            case c.RunTool():
                self._tools.add(command.key)
                self._attempts.tools.start(command)
            case c.CancelTool():
                self._attempts.tools.cancel(command.key)
            case c.SettleEffect():
                self._attempts.tools.settle(command)
            case c.AskRecovery():
                node.spawn("on_recovery", self._ask_recovery, command)
            case c.TurnRecovering():
                node.metrics.interruptions.labels(agent, command.cause).inc()
                log(logging.WARNING, "turn interrupted", **self.named(command.turn), cause=command.cause)
            case c.OutcomeUnknown():
                node.metrics.unknown_outcomes.labels(agent, command.name).inc()
                log(logging.WARNING, "tool outcome unknown", **self.named(command.key.turn), tool=command.name)
            case c.Release():
                epochs = {(agent, conversation): self.epoch}
                self.chore("release", persistently, lambda: node.store.release(epochs))
            case c.Send() | Append():
                raise AssertionError("handled on the hot path")
            case _:
                assert_never(command)

    def named(self, turn: str) -> dict[str, str]:
        return {"agent": self.key[0], "conversation": self.key[1], "turn": turn}

    def chore(self, what: str, job: Callable[..., Awaitable[object]], *args: object) -> None:
        """Run a job that keeps the room in memory, and that a shutdown waits for."""

        async def run() -> None:
            try:
                await job(*args)
            finally:
                self._chores -= 1
                self.unpin()

        self._chores += 1
        self.pins += 1
        self.node.spawn(what, run)

    # Viewers and callers

    @contextmanager
    def viewer(self, outlet: Outlet) -> Iterator[int]:
        number, metrics = next(_viewer_numbers), self.node.metrics
        self.outlets[number] = outlet
        metrics.viewers.inc()
        if self.node.closing:
            outlet.close("restart")
        try:
            yield number
        finally:
            del self.outlets[number]
            metrics.viewers.dec()
            if outlet.closed == "dropped":
                metrics.dropped_viewers.inc()
            self.handle(e.ViewerLeft(self.node.now(), number))

    def show(self, opened: e.SocketOpened | e.StreamOpened, generation: int) -> None:
        """Add a viewer, unless the log that was loaded for it has been forgotten since."""
        if generation == self.generation:
            self.handle(opened)
        else:
            self.outlets[opened.viewer].close("restart")

    async def ask(self, input: Input) -> Receipt:
        """Have the owner act on an input, and return once that is stored."""
        generation = self.generation
        self._receipts[input.id] = None
        try:
            self.handle(e.Asked(self.node.now(), input))
            while (receipt := self._receipts[input.id]) is None:
                if self.generation != generation and not self.core.awaits(input.id):
                    raise StoreUnavailable(UNLOADABLE)
                await self._change()
            return receipt
        finally:
            del self._receipts[input.id]

    async def settled(self) -> None:
        """Wait until all that the core knows now is stored, or lost."""
        head, generation = self.core.head, self.generation
        while self._routing or (self.generation == generation and self.core.committed < head):
            await self._change()

    async def read(self, look: Callable[[Conversation], T]) -> T:
        """What `look` sees in the core, once that is stored and so may be shown."""
        while True:
            generation, seen = self.generation, look(self.core)
            await self.settled()
            if self.generation == generation:
                return seen
            async with self.node.room(self.key):
                continue

    async def _change(self) -> None:
        self._changed = self._changed or anyio.Event()
        await self._changed.wait()

    def _notify(self) -> None:
        if self._changed:
            self._changed.set()
            self._changed = None

    async def _route(self) -> None:
        node, tried = self.node, False
        while self._routing:
            input = self._routing[0]
            if self.core.owned:
                self._routing.popleft()
                self.handle(e.Asked(node.now(), input))
            elif not tried and not node.closing:
                await node.claim(self).wait()
                tried = True
            else:
                try:
                    await persistently(partial(node.store.post, self.key, input.id, dumps(input)))
                except Exception as error:
                    self.abandon(error)
                self._routing.popleft()
        self._notify()

    # The node

    def tick(self, now: float) -> None:
        # The watchdog must not take waiting chunks for silence. It rests while a commit is pending, and taking chunks
        # in then would let the producer run ever further ahead of a store that is down.
        if self.core.committed == self.core.head:
            self._attempts.flush()
        self.handle(e.Tick(now))

    def drain(self, *, force: bool) -> None:
        self._attempts.flush()
        self.handle(e.Drain(self.node.now(), force))

    @property
    def leaving(self) -> bool:
        return self.core.owned or self.core.committed < self.core.head or self._chores > 0

    def fenced(self, why: str = "conversation lost to another node") -> None:
        log(logging.WARNING, why, agent=self.key[0], conversation=self.key[1])
        self.strays |= self._tools
        self._forget()
        self.handle(e.Fenced(self.node.now()))

    def abandon(self, error: Exception) -> None:
        """Act as if this process had died for this one conversation."""
        log_exception("conversation failed", error, agent=self.key[0], conversation=self.key[1])
        self.faults += 1
        self.used = self.node.now()
        self.shunned_until = self.used + min(MAX_FAULT_PAUSE, self.faults / 4)
        if self.epoch:
            self.node.release({self.key: self.epoch})
        self._forget()
        self.core = Conversation(*self.key, self.agent.policy)
        self._attempts.cancel_all()
        self.dismiss()

    def dismiss(self) -> None:
        for outlet in self.outlets.values():
            outlet.close("restart")
        self._notify()

    def _forget(self) -> None:
        self.epoch, self.last = 0, None
        self.generation += 1
        self.node.committer.discard(self)

    # Hooks

    async def _ask_recovery(self, command: c.AskRecovery) -> None:
        assert self.agent.on_recovery
        turn, choice = command.turn, None
        try:
            interruption = Interruption(
                **self.named(turn.turn),
                cause=command.cause,
                count=command.interruptions,
                partial=command.partial,
                persist=turn.persist,
                caller=turn.caller,
                fields=turn.fields,
            )
            choice = await call_hook(self.agent.on_recovery, interruption)
            if not isinstance(choice, Recovery | None):
                choice = None
                raise TypeError("on_recovery must return a Recovery or None")
        except Exception as error:
            log_exception("on_recovery failed", error, **self.named(turn.turn))
        choice = choice or Recovery()
        self.handle(e.RecoveryChosen(self.node.now(), command.question, choice.persist, choice.resume))

    def _turn_ended(self, command: c.TurnEnded) -> None:
        turn, ending = command.turn, command.turn.run.ending
        assert ending
        self.used = self.node.now()
        self._attempts.forget(turn.id)
        self.node.metrics.turns.labels(self.key[0], ending.outcome).inc()
        if ending.outcome == "failed":
            log(logging.ERROR, "turn failed", **self.named(turn.id), reason=ending.reason)
        else:
            log(logging.DEBUG, "turn ended", **self.named(turn.id), outcome=ending.outcome)
        if hook := self.agent.on_turn_end:
            message = loads(command.message) if command.message else None
            self.chore("on_turn_end", call_hook, hook, turn_result(*self.key, turn, message))
