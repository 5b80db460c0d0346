"""Two bare cores on one log, for the search. A running event loop cannot be copied, and this can.

Only the owner crashes, and it loses nothing else, so nobody is ever fenced and no input is ever routed.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

from attrs import Factory, define
from msgspec.structs import replace

from perdure.core import Conversation
from perdure.core import commands as c
from perdure.core import events as e
from perdure.core.inputs import Report
from perdure.core.log import Append
from perdure.core.model import Finish, ToolCall
from perdure.core.state.records import Call
from perdure.core.text import Json, dumps, loads
from perdure.core.wire.checks import text_message
from tests.simulation import writers
from tests.simulation.oracles.audit import Asked, Audit
from tests.simulation.oracles.calls import Effect
from tests.simulation.oracles.clients import Tab
from tests.simulation.oracles.tape import Violation
from tests.simulation.oracles.turns import Author
from tests.simulation.scenario import Scenario
from tests.simulation.store import Log

Step = tuple[Any, ...]

SHORT_WAIT = 60.0
"""A stall is a fault, so no turn may need a timer that is further off than this."""


@define
class Response:
    """What the model has yet to say."""

    attempt: str
    events: list[Any]
    calls: list[ToolCall]
    begun: bool = False


@define
class ToolRun:
    command: c.RunTool
    acted: bool = False


@define
class Node:
    core: Conversation
    pending: Append | None = None
    unheard: int | None = None
    """The last row of a write that is stored, until the node hears so."""
    response: Response | None = None
    tools: list[ToolRun] = Factory(list)
    alarm: float | None = None
    tabs: dict[int, Tab] = Factory(dict)


@define
class Snapshot:
    """All that changes."""

    nodes: list[Node]
    log: Log = Factory(Log)
    audit: Audit = Factory(Audit)
    owner: int | None = None
    now: float = 1000.0


class Pair:
    def __init__(self, scenario: Scenario, new_core: Callable[[], Conversation]) -> None:
        self._scenario = scenario
        self._new_core = new_core
        self.at = Snapshot([Node(new_core()), Node(new_core())])
        self.claim(0)
        self.join(0, viewer=0)
        self._send_the_message()

    def do(self, step: Step) -> None:
        word, *arguments = step
        getattr(self, word)(*arguments)
        self._take_offers()

    def due(self) -> list[Step]:
        at = self.at
        steps: list[Step] = []
        for n, node in enumerate(at.nodes):
            if node.unheard:
                steps.append(("hear", n))
            elif node.pending:
                steps.append(("write", n))
            elif node.response:
                steps.append(("produce", n))
            steps += [("work", n, position) for position in range(len(node.tools))]
            if node.tabs and at.log.head > node.core.head:
                steps.append(("read", n))
            if at.owner is None and at.log.needs_owner(at.now):
                steps.append(("claim", n))
        return steps or self._next_alarm()

    def check_at_rest(self) -> None:
        audit = self.at.audit
        audit.check_at_rest()
        # A crash may come before the message is stored, and then there is no turn.
        if any(turn.outcome != "completed" for turn in audit.turns.values()):
            raise Violation(3, "the turn did not complete")
        for node in self.at.nodes:
            for viewer, tab in node.tabs.items():
                tab.check_at_rest(f"tab {viewer}", audit)
        fresh = Conversation("agent", "chat", self._scenario.policy)
        fresh.handle(e.Learned(self.at.now, self.at.log.read(0)))
        if audit.check_listed([*map(loads, fresh.messages())]) != audit.listing():
            raise Violation(7, f"a new node serves {fresh.messages()}, and the history is {audit.listing()}")

    # Steps

    def claim(self, n: int) -> None:
        self.at.owner = n
        self.at.audit.writer = str(n)
        self._tell(n, e.Acquired, self._unread(n))

    def read(self, n: int) -> None:
        self._tell(n, e.Learned, self._unread(n))

    def write(self, n: int) -> None:
        node = self.at.nodes[n]
        self.at.audit.stored(self._scenario.policy, Author(str(n)), node.pending, Counter())
        self.at.log.apply(node.pending)
        node.unheard = self.at.log.head
        node.pending = None

    def hear(self, n: int) -> None:
        node = self.at.nodes[n]
        seq = node.unheard
        node.unheard = None
        self._tell(n, e.Committed, seq)

    def crash(self) -> None:
        self.at.nodes[self.at.owner] = Node(self._new_core())
        self.at.owner = None

    def tick(self, n: int) -> None:
        node = self.at.nodes[n]
        self.at.now = max(self.at.now, node.alarm)
        node.alarm = None
        self._tell(n, e.Tick)

    def join(self, n: int, viewer: int = 1) -> None:
        if n != self.at.owner:
            self.read(n)
        tab = self.at.nodes[n].tabs[viewer] = Tab()
        self._tell(n, e.SocketOpened, viewer)
        tab.probing = True
        self._frame(n, viewer, {"type": "cf_agent_stream_resume_request", "probeId": "p"})

    def produce(self, n: int) -> None:
        node = self.at.nodes[n]
        response = node.response
        if not response.begun:
            response.begun = True
            self._tell(n, e.Prepared, response.attempt, self._scenario.policy.continuation, self._scenario.limit)
        if response.events:
            self._tell(n, e.Produced, response.attempt, [response.events.pop(0)])
        else:
            node.response = None
            self._tell(n, e.Finished, response.attempt, Finish(), [(call, _terms(call)) for call in response.calls])

    def work(self, n: int, position: int) -> None:
        """A tool takes effect, or, if it has, returns."""
        tools = self.at.nodes[n].tools
        run = tools[position]
        key, call = run.command.key, run.command.call
        if run.acted:
            del tools[position]
            self._tell(n, e.ToolEnded, key, Report("ok", "done"))
        else:
            run.acted = True
            effect = Effect(run.command.idempotency_key, call.idempotent)
            self.at.audit.calls.took_effect(key.turn, call.id, call.arguments, effect)

    # Commands

    def _tell(self, n: int, event: type, *fields: Any) -> None:
        node = self.at.nodes[n]
        audit = self.at.audit
        for command in node.core.handle(event(self.at.now, *fields)):
            match command:
                case Append():
                    # The search gives out the same commands again, so they must not be changed.
                    node.pending = node.pending or Append([])
                    node.pending.extend(command)
                case c.Send():
                    for viewer in command.viewers:
                        node.tabs[viewer].receive(command.frames, self._scenario.policy.codec, audit)
                case c.Acknowledge() if command.receipt.input not in audit.receipts:
                    raise Violation(1, f"{command.receipt.input} was acknowledged before it was stored")
                case c.WakeAt():
                    node.alarm = command.time
                case c.StartAttempt():
                    self._call_the_model(node, command)
                case c.CancelAttempt():
                    node.response = None
                case c.RunTool():
                    self._start_tool(node, command)

    def _call_the_model(self, node: Node, start: c.StartAttempt) -> None:
        if node.response:
            raise Violation(2, f"{start.attempt} started while {node.response.attempt} was running")
        release = self._scenario.release(node=0, restarts=0)
        brief = writers.Brief(self._scenario, release, start.number, start.reply["parts"], start.prefix, start.anchor)
        node.response = Response(start.attempt, *writers.model(brief))

    def _start_tool(self, node: Node, command: c.RunTool) -> None:
        self.at.audit.calls.tool_started(command.key.turn, command.call.id, command.idempotency_key)
        node.tools.append(ToolRun(replace(command, turn=None)))
        limit = self._scenario.limit
        if limit and len(node.tools) > limit:
            raise Violation(0, f"more than {limit} tools run at once")

    # The rest

    def _unread(self, n: int) -> list[Any]:
        return self.at.log.read(self.at.nodes[n].core.committed)

    def _next_alarm(self) -> list[Step]:
        alarms = [(node.alarm, n) for n, node in enumerate(self.at.nodes) if node.alarm]
        return [("tick", n) for alarm, n in sorted(alarms)[:1] if alarm <= self.at.now + SHORT_WAIT]

    def _send_the_message(self) -> None:
        self.at.audit.asked["turn"] = Asked("send")
        self.at.nodes[0].tabs[0].own.append("request")
        body = dumps({"messages": [text_message("message", "Hello")]}).decode()
        self._frame(0, 0, {"type": "cf_agent_use_chat_request", "id": "request", "init": {"body": body}}, "turn")

    def _take_offers(self) -> None:
        for n, node in enumerate(self.at.nodes):
            for viewer, tab in node.tabs.items():
                while tab.offer:
                    self._frame(n, viewer, {"type": "cf_agent_stream_resume_ack", "id": tab.take_offer()})

    def _frame(self, n: int, viewer: int, frame: Json, input: str = "-") -> None:
        self._tell(n, e.FrameReceived, viewer, dumps(frame).decode(), input)


def _terms(call: ToolCall) -> Call:
    return Call(call.id, call.name, call.arguments, idempotent=call.name == "idempotent")
