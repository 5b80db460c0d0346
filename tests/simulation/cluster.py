"""Nodes on a store. Each public method is one atomic step, and does what `adapters/runtime` does at that point."""

from collections import Counter
from collections.abc import Callable

from perdure.core import Conversation
from perdure.core import commands as c
from perdure.core import events as e
from perdure.core.inputs import Report
from perdure.core.log import Append
from perdure.core.model import Finish, ToolCall
from perdure.core.text import dumps
from perdure.core.turn.calls import result_chunks
from tests.simulation import writers
from tests.simulation.audit import FORGED, Audit
from tests.simulation.clients import Reader, Tab
from tests.simulation.node import Attempt, Node, ToolRun
from tests.simulation.scenario import Scenario
from tests.simulation.store import Store
from tests.simulation.tape import Violation


class Cluster:
    def __init__(
        self,
        scenario: Scenario,
        trace: Callable[[str], None] | None = None,
        new_core: Callable[..., Conversation] = Conversation,
    ) -> None:
        self.scenario = scenario
        self.trace = trace
        self.new_core = new_core
        self.counts = Counter[str]()
        self.time = 1000.0
        self.store = Store()
        self.audit = Audit()
        self.nodes = [self._new_node() for _ in range(scenario.nodes)]
        self.viewers: list[Tab | Reader | None] = [None] * (scenario.tabs + scenario.readers)
        """Tabs, then readers. A viewer's place here is its number."""
        self.numbers = list(range(len(self.viewers)))
        """The number of each viewer's present connection, as the core knows it."""

    def _new_node(self) -> Node:
        return Node(self.new_core("agent", "chat", self.scenario.policy))

    def now(self, n: int) -> float:
        return self.time + self.scenario.skews[n]

    # Commands

    def _handle(self, n: int, event: e.Event) -> None:
        node = self.nodes[n]
        if self.trace and not isinstance(event, e.Learned | e.Acquired):
            self.trace(f"    node {n} < {event}")
        for command in node.core.handle(event):
            if self.trace:
                self.trace(_describe(n, command))
            if type(command) is c.Send:
                self._deliver(n, command)
            elif type(command) is Append:
                if isinstance(event, e.ViewerLeft):
                    raise Violation(5, "a disconnect changed the log")
                rows, drops, consumed = [*command.rows], [*command.drops], [*command.consumed]
                append = Append(rows, command.status, command.floor, drops, consumed)
                node.pending.extend(append) if node.pending else setattr(node, "pending", append)
            else:
                self._perform(n, node, command)

    def _viewer(self, n: int, number: int) -> Tab | Reader | None:
        at = number % len(self.viewers)
        viewer = self.viewers[at]
        return viewer if viewer and viewer.node == n and self.numbers[at] == number else None

    def _deliver(self, n: int, send: c.Send) -> None:
        for number in send.viewers:
            if viewer := self._viewer(n, number):
                viewer.receive(send.frames, self.scenario.policy.codec, self.audit)

    def _perform(self, n: int, node: Node, command: c.Command) -> None:
        match command:
            case c.WakeAt():
                node.alarm = command.time
            case c.Acknowledge():
                if command.receipt.input not in self.audit.receipts:
                    raise Violation(1, f"{command.receipt.input} was acknowledged before it was stored")
                node.unanswered = [id for id in node.unanswered if id != command.receipt.input]
            case c.StartAttempt():
                self._start_attempt(node, command)
            case c.Route():
                node.routing.append(command.input)
            case c.Close():
                self._close(n, command)
            case c.CancelAttempt():
                if node.attempt and node.attempt.id == command.attempt:
                    node.attempt = None
            case c.RunTool():
                self._start_tool(node, command)
            case c.CancelTool():
                for run in node.tools:
                    run.cancelled |= run.key == command.key
            case c.SettleEffect():
                if (attempt := node.attempt) and attempt.awaits and attempt.awaits[0] == command.ticket:
                    call, attempt.awaits = attempt.awaits[1], None
                    attempt.items.insert(
                        0, result_chunks(self.scenario.policy.codec, call.id, call.name, command.result)
                    )
            case c.AskRecovery():
                node.question = command.question
            case c.Release():
                node.releasing = True

    def _close(self, n: int, close: c.Close) -> None:
        if viewer := self._viewer(n, close.viewer):
            at = close.viewer % len(self.viewers)
            if close.how == "done":
                if not viewer.gave_up:
                    self.audit.check_end(viewer.request, None, viewer.tape)
                self.counts[f"stream: {'expired' if viewer.gave_up else 'read to its end'}"] += 1
                self.viewers[at] = None
            else:
                self._unlink(at)

    def _unlink(self, at: int) -> None:
        if isinstance(viewer := self.viewers[at], Reader):
            viewer.node = None
        else:
            self.viewers[at] = None

    def _start_attempt(self, node: Node, start: c.StartAttempt) -> None:
        scenario = self.scenario
        if node.attempt:
            raise Violation(2, f"{start.attempt} started while {node.attempt.id} was running")
        if FORGED.encode() in b"".join(start.history):
            raise Violation(7, "the model was shown a forged message")
        if scenario.policy.source == "model":
            items, calls = writers.model(scenario, start, False)
            afresh = writers.model(scenario, start, True)[0] if start.prefix else None
        else:
            items, calls = writers.producer(scenario, start, False), []
            afresh = writers.producer(scenario, start, True) if start.prefix else None
        node.attempt = Attempt(start.attempt, items, afresh, calls)

    def _start_tool(self, node: Node, command: c.RunTool) -> None:
        self.audit.tool_started(command)
        node.tools.append(run := ToolRun(command, node.epoch))
        limit = self.scenario.limit
        if limit and sum(other.epoch == node.epoch for other in node.tools) > limit:
            raise Violation(0, f"more than {limit} tools run at once")
        if run.reconcile or run.job in self.audit.effects:
            self.counts[f"tool: {'reconciled' if run.reconcile else 'run again'}"] += 1

    # The store

    def write(self, n: int) -> None:
        """The pending rows reach the store."""
        node = self.nodes[n]
        append, node.pending = node.pending, None
        node.flight = append, self.store.is_stale(node.epoch)
        if not node.flight[1]:
            self.audit.stored(self.scenario, n, append, self.counts)
            self.store.apply(append)

    def rewrite(self, n: int) -> None:
        """The store's answer was lost, so the write is repeated. It may be fenced now, though it is stored."""
        node = self.nodes[n]
        append, fenced = node.flight
        node.flight = append, self.store.is_stale(node.epoch)
        self.counts["store: stored write reported as fenced"] += node.flight[1] and not fenced

    def hear(self, n: int) -> None:
        """The store's answer reaches the node."""
        node = self.nodes[n]
        (append, fenced), node.flight = node.flight, None
        self._fenced(n) if fenced else self._handle(n, e.Committed(self.now(n), append.rows[-1].seq))

    def _fenced(self, n: int) -> None:
        node = self.nodes[n]
        node.epoch, node.pending, node.flight, node.releasing = 0, None, None, False
        self.counts["node: fenced"] += 1
        self._handle(n, e.Fenced(self.now(n)))

    def read(self, n: int) -> None:
        """A notice arrives, or the timer that stands in for a lost one."""
        core = self.nodes[n].core
        if self.store.head <= core.head:
            return
        if core.owned or core.committed < core.head:
            self._fenced(n)
        else:
            self._handle(n, e.Learned(self.now(n), self.store.read(core.committed)))

    def claim(self, n: int) -> None:
        node, store = self.nodes[n], self.store
        if epoch := store.claim(n):
            node.epoch, self.audit.writer = epoch, n
            self._handle(n, e.Acquired(self.now(n), store.read(node.core.committed), [*store.inbox.values()]))

    def route(self, n: int) -> None:
        node = self.nodes[n]
        if not node.core.owned and not node.closing:
            self.claim(n)
        input = node.routing.pop(0)
        if node.core.owned:
            self._handle(n, e.Asked(self.now(n), input))
        else:
            self.store.inbox.setdefault(input.id, dumps(input))
            self.counts["store: input posted"] += 1

    def mail(self, n: int) -> None:
        self._handle(n, e.Posted(self.now(n), [*self.store.inbox.values()]))

    def release(self, n: int) -> None:
        node = self.nodes[n]
        node.releasing = False
        self.audit.handed_over |= node.epoch == self.store.epoch
        self.store.release(node.epoch)

    def lapse(self) -> None:
        """The owner's lease runs out. It does not know."""
        self.store.owner = None

    def renew(self, n: int) -> None:
        self.store.owner = n

    def expire(self) -> None:
        self.counts["store: chunks expired"] += bool(self.store.expire())
        for turn in self.audit.turns.values():
            turn.expired = bool(turn.outcome)

    # Processes

    def crash(self, n: int) -> None:
        """The process dies with its tools, and a new one takes its place."""
        self.nodes[n] = self._new_node()
        if self.store.owner == n:
            self.store.owner = None
        for at, viewer in enumerate(self.viewers):
            if viewer and viewer.node == n:
                self._unlink(at)

    def drain(self, n: int, force: bool) -> None:
        self.nodes[n].closing = True
        self._handle(n, e.Drain(self.now(n), force))

    def exit(self, n: int) -> None:
        self.crash(n)

    def freeze(self, n: int) -> None:
        self.nodes[n].frozen = True

    def thaw(self, n: int) -> None:
        self.nodes[n].frozen = False

    def tick(self, n: int) -> None:
        """Time passes until the node's alarm."""
        node = self.nodes[n]
        at, node.alarm = node.alarm, None
        self.time = max(self.time, at - self.scenario.skews[n] + 1e-6)
        self._handle(n, e.Tick(self.now(n)))

    # Attempts

    def produce(self, n: int, count: int = 1) -> None:
        """The attempt yields its next items, asks for a side effect, or ends."""
        node, now, scenario = self.nodes[n], self.now(n), self.scenario
        attempt = node.attempt
        if not attempt.begun:
            attempt.begun, attempt.afresh = True, None
            self._handle(n, e.Prepared(now, attempt.id, scenario.policy.continuation, scenario.limit))
        elif scenario.broken:
            return self.fail(n, "transient")
        items = attempt.items
        if not items:
            node.attempt = None
            calls = [(ToolCall(at, call.id, call.name, call.arguments), call) for at, call in enumerate(attempt.calls)]
            return self._handle(n, e.Finished(now, attempt.id, Finish(), calls))
        if isinstance(items[0], writers.Effect):
            node.tickets += 1
            attempt.awaits = node.tickets, items.pop(0).call
            return self._handle(n, e.EffectWanted(now, attempt.id, *attempt.awaits))
        batch = []
        while count and items and not isinstance(items[0], writers.Effect):
            item, count = items.pop(0), count - 1
            batch += map(dumps, item) if isinstance(item, list) else [item]
        return self._handle(n, e.Produced(now, attempt.id, batch))

    def stray(self, n: int) -> None:
        """The model ignores the request to continue, and answers afresh in other words."""
        attempt = self.nodes[n].attempt
        attempt.items, attempt.afresh = attempt.afresh, None

    def fail(self, n: int, kind: str) -> None:
        node = self.nodes[n]
        attempt, node.attempt = node.attempt, None
        if kind == "permanent":
            self._doom(n)
        self._handle(n, e.Failed(self.now(n), attempt.id, "the provider failed.", kind))

    def choose(self, n: int, persist: bool | None = None, resume: bool = True) -> None:
        node = self.nodes[n]
        question, node.question = node.question, None
        if not resume:
            self._doom(n)
        self._handle(n, e.RecoveryChosen(self.now(n), question, persist, resume))

    def _doom(self, n: int) -> None:
        if self.audit.active and self.audit.writer == n:
            self.audit.turns[self.audit.active].doomed = True

    # Tools

    def work(self, n: int, at: int) -> None:
        """A tool takes effect, or, if it has, returns."""
        node = self.nodes[n]
        run = node.tools[at]
        if run.reconcile:
            self._return(n, at, Report("ok", "found") if run.job in self.audit.effects else Report("missing"))
        elif run.cancelled and run.tool != "thread":
            self._return(n, at, Report("cancelled"))
        elif not run.acted:
            run.acted = True
            self.audit.took_effect(run.job, run.tool == "idempotent", run.idempotency_key)
        else:
            node.returned.append(tuple(run.key))
            self._return(n, at, Report("ok", "done"))

    def refuse(self, n: int, at: int) -> None:
        """A tool fails before it has had an effect."""
        self._return(n, at, Report("error", error="It did not work."))

    def time_out(self, n: int, at: int) -> None:
        run = self.nodes[n].tools[at]
        if run.tool != "thread":
            self._return(n, at, Report("timeout"))
        else:
            run.timed_out = True
            self.counts["tool: thread lingered"] += 1
            self._handle(n, e.ToolEnded(self.now(n), run.key, Report("timeout"), final=False))

    def report(self, n: int, at: int) -> None:
        """A streaming tool yields."""
        self._handle(n, e.ToolYielded(self.now(n), self.nodes[n].tools[at].key, "so far"))

    def _return(self, n: int, at: int, report: Report) -> None:
        self._handle(n, e.ToolEnded(self.now(n), self.nodes[n].tools.pop(at).key, report))


def _describe(n: int, command: c.Command) -> str:
    match command:
        case Append():
            lines = [f"row {seq} {body.decode()}".replace("\n", " ") for seq, _, body in command.rows]
        case c.Send():
            frames = (frame.decode().replace("\\", "").replace("\n", " ") for frame in command.frames)
            lines = [f"viewers {[*command.viewers]} {frame}" for frame in frames]
        case c.StartAttempt():
            lines = [f"StartAttempt {command.attempt} {command.action} {command.strategy} {command.prefix!r}"]
        case c.RunTool():
            lines = [f"RunTool {tuple(command.key)} {command.call.name} reconcile={command.reconcile}"]
        case c.TurnEnded() | c.AskRecovery():
            lines = [type(command).__name__]
        case _:
            lines = [str(command)]
    return "\n".join(f"    node {n} > {line}" for line in lines)
