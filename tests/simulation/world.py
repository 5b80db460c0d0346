"""Nodes, a database and users, moved one step at a time.

A step is a word and its arguments. The word names a method here or of `Users`, or else ends one of a node's pauses.
After each step the runtimes run until they wait again. `due` steps all happen in the end, and `faults` may never.
"""

from collections import Counter
from types import TracebackType
from typing import Self

from pytest import MonkeyPatch

from perdure.core import writer
from perdure.core.log import Append
from perdure.storage import Key, payloads
from tests.simulation.children import Children
from tests.simulation.loop import Loop
from tests.simulation.newcomer import Newcomer
from tests.simulation.oracles.audit import NOVELTY, Audit
from tests.simulation.oracles.turns import Author
from tests.simulation.process import Process, Surroundings
from tests.simulation.scenario import AGENT, Scenario
from tests.simulation.store import Database, Handle
from tests.simulation.users import Step, Users
from tests.simulation.watch import Trace, watch_cores, watch_logs

STEP_SECONDS = 0.003
LEAPS = (0.3, 1.1, 1.1, 11.0, 11.0, 11.0, 35.0, 130.0, 700.0)
"""Past a greeting, a back-off, a tool's timeout, a shutdown's grace, a stall, and the chunks' retention."""


class World(Database):
    """Use it in a `with` block. A thread can hold one at a time."""

    def __init__(self, scenario: Scenario, seed: int = 0, trace: Trace | None = None) -> None:
        self.loop = Loop(seed)
        super().__init__(lambda: self.loop.now, shared=scenario.shared)
        self.scenario = scenario
        self.counts = Counter[str]()
        self.audits = {f"c{number}": Audit() for number in range(scenario.conversations)}
        self.children = Children(self.audits)
        self.writes = 0
        self._trace = trace
        self._around = Surroundings(scenario, self.loop, self, self.audits, self.children, self.counts, [])
        self._patch = MonkeyPatch()
        self._patch.setattr(payloads, "LARGE", scenario.payload_bytes)
        self._patch.setattr(writer, "PACK_ROWS", scenario.pack_rows)
        watch_cores(self._patch, trace)
        watch_logs(self._patch, self._around.failures)
        self.processes = [Process(self._around, node, restarts=0) for node in range(scenario.nodes)]
        self.users = Users(self._around, self.processes)
        self._authors: dict[Key, Handle] = {}
        """Who has written to each conversation since it was last claimed."""

    def __enter__(self) -> Self:
        try:
            self._run()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def close(self) -> None:
        for process in self.processes:
            process.kill()
        try:
            self.loop.close()
        finally:
            self._patch.undo()

    def do(self, step: Step) -> None:
        if self._trace:
            self._trace(" ".join(map(str, step)))
        word, *arguments = step
        act = getattr(self, word, None) or getattr(self.users, word, None)
        if act:
            act(*arguments)
        else:
            node, *rest = arguments
            self.processes[node].pauses.end(word, *rest)
        self.loop.clock.jump(STEP_SECONDS)
        self._run()

    def _run(self) -> None:
        self.loop.run()
        for process in self.processes:
            if process.dead and not self._around.failures:
                self.processes[process.node] = Process(self._around, process.node, process.restarts + 1)
                self._prompt()
                self.loop.run()
        if self._around.failures:
            raise self._around.failures[0]

    # What can happen

    def due(self) -> list[Step]:
        steps: list[Step] = []
        for process in self.processes:
            if process.frozen:
                continue
            steps += process.pauses.steps(process.node, faults=False)
            if process.link.has_news:
                steps.append(("notify", process.node))
            if not process.link.leased and not process.link.cut:
                steps.append(("renew", process.node))
        return steps + [("ack", at) for at, socket in self.users.sockets().items() if socket.tab.offer]

    def faults(self) -> list[Step]:
        steps: list[Step] = [("expire",), *(("tick", seconds) for seconds in LEAPS)]
        for process in self.processes:
            node = process.node
            owns = any(log.owner is process.link for log in self.logs.values())
            if process.frozen or process.link.cut:
                steps += [("thaw" if process.frozen else "heal", node)] * 4
            else:
                steps += [("crash", node), ("drain", node, process.closing)] * (3 if owns else 1)
                steps += [("cut", node), ("drain", node, True)] if owns else []
                steps += [("freeze", node)] * 2 if owns and self.shared else []
                steps += [("notify", node), ("miss_news", node)]
            if owns and self.shared and process.link.leased:
                steps += [("lapse", node)] * (6 if process.frozen or process.link.cut else 3)
            if not process.frozen:
                steps += process.pauses.steps(node, faults=True)
        for conversation in self.audits if self.scenario.newer else ():
            log = self.log((AGENT, conversation))
            steps += [("newer_input", conversation)] * 2
            steps += [] if log.has_live_owner else [("newer_record", conversation)] * 12
        return steps

    # Steps

    def tick(self, seconds: float) -> None:
        self.loop.clock.jump(seconds)

    def crash(self, node: int) -> None:
        """The process dies with its tools, and a new one takes its place."""
        self.processes[node].kill()

    def drain(self, node: int, at_once: bool = False) -> None:
        self.processes[node].drain(at_once=at_once)

    def freeze(self, node: int) -> None:
        """None of its tasks runs, as under SIGSTOP."""
        self.processes[node].frozen = True

    def thaw(self, node: int) -> None:
        self.processes[node].frozen = False

    def cut(self, node: int) -> None:
        """It runs on, and cannot reach the store."""
        self.processes[node].link.cut = True

    def heal(self, node: int) -> None:
        link = self.processes[node].link
        link.cut = False
        link.outages += self.shared

    def lapse(self, node: int) -> None:
        """Its lease runs out. It does not know."""
        self.processes[node].link.leased = False
        self._prompt()

    def renew(self, node: int) -> None:
        link = self.processes[node].link
        link.leased = True
        link.outages += 1

    def notify(self, node: int) -> None:
        self.processes[node].link.notify()

    def miss_news(self, node: int) -> None:
        self.processes[node].link.changed.clear()

    def expire(self) -> None:
        Handle(self, "sweeper").expire(0)

    def newer_input(self, conversation: str) -> None:
        Newcomer(self).post_input((AGENT, conversation), self.users.new_input(conversation, NOVELTY))

    def newer_record(self, conversation: str) -> None:
        Newcomer(self).write_record((AGENT, conversation))

    # The database's side of the oracles

    def on_claim(self, by: Handle, key: Key) -> None:
        if key[0] == AGENT:
            self.audits[key[1]].claimed(by.name)
        self._authors.pop(key, None)
        self.counts["store: claimed with mail"] += bool(self.logs[key].inbox)

    def on_write(self, by: Handle, key: Key, append: Append) -> None:
        if not append.rows:
            return
        audit = self.audits.get(key[1])
        author = self._process(by)
        if audit is None:
            with author.watched():
                self.children.stored(key[1], append)
        elif author is None:
            audit.stored(self.scenario.policy, Author(by.name), append, self.counts)
        else:
            with author.watched():
                audit.stored(self.scenario.policy, author.author, append, self.counts)
        self.writes += 1
        self.counts["store: chunks packed"] += any(low for low, high in append.drops if high > low + 1)
        self.counts["store: posted input taken"] += len(append.consumed)
        if audit:
            self._authors[key] = by
        for process in self.processes:
            if process is not author:
                process.link.changed[key] = None

    def on_post(self) -> None:
        self._prompt()

    def on_release(self, by: Handle, key: Key) -> None:
        process = self._process(by)
        if process and process.closing and self._authors.get(key) is by and not process.gave_up:
            self.audits[key[1]].handed_over = True
        self._prompt()

    def on_expiry(self, key: Key) -> None:
        self.counts["store: chunks expired"] += 1
        for turn in self.audits[key[1]].turns.values() if key[0] == AGENT else ():
            turn.expired = bool(turn.outcome)

    def _process(self, link: Handle) -> Process | None:
        return next((process for process in self.processes if process.link is link), None)

    def _prompt(self) -> None:
        for process in self.processes:
            process.link.survey_at = 0.0
