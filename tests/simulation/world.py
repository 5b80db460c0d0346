"""The cluster with its users: which steps can happen next, and what must hold once none can.

A step is a method's name and its arguments. `due` steps all happen in the end. `faults` and `moves` may never.
"""

from typing import Any

from msgspec.json import decode

from perdure.core import Conversation
from perdure.core import events as e
from perdure.core.inputs import Answer, Respond
from perdure.core.text import Json, dumps
from perdure.core.wire.checks import text_message
from tests.simulation.audit import FORGED
from tests.simulation.clients import Reader, Tab
from tests.simulation.cluster import Cluster
from tests.simulation.tape import Violation

Step = tuple[Any, ...]

MAX_SETTLING_STEPS = 5000
ASKS = ("send", "forge", "resend", "regenerate", "edit", "set", "stop", "clear")
_DIALECTS = {"ai-sdk": "ai-sdk", "ag-ui": "ag-ui", "pi": "chunks"}


class World(Cluster):
    def do(self, step: Step) -> None:
        if self.trace:
            self.trace(" ".join(map(str, step)))
        getattr(self, step[0])(*step[1:])

    # What can happen

    def due(self) -> list[Step]:
        steps: list[Step] = []
        add, store = steps.append, self.store
        for n, node in enumerate(self.nodes):
            if node.frozen:
                continue
            if node.flight:
                add(("hear", n))
            elif node.pending:
                add(("write", n))
            elif store.inbox and store.owner == n and node.core.owned:
                add(("mail", n))
            if node.attempt and not node.attempt.awaits:
                add(("produce", n))
            for at in range(len(node.tools)):
                add(("work", n, at))
            if node.routing:
                add(("route", n))
            if node.question:
                add(("choose", n))
            if store.head > node.core.head and (node.core.owned or node.core.busy):
                add(("read", n))
            if node.releasing:
                add(("release", n))
            elif node.closing:
                if not (node.core.owned or node.writing or node.routing):
                    add(("exit", n))
            elif store.owner is None:
                if node.core.owned and node.epoch == store.epoch:
                    add(("renew", n))
                elif store.orphaned and not node.core.owned:
                    add(("claim", n))
        for at, viewer in enumerate(self.viewers):
            if type(viewer) is Tab and viewer.offer and not self.nodes[viewer.node].frozen:
                add(("ack", at))
        return steps

    def alarms(self, within: float = float("inf")) -> list[Step]:
        """Ticks, the earliest first."""
        waits = [(node.alarm - self.now(n), n) for n, node in enumerate(self.nodes) if node.alarm and not node.frozen]
        return [("tick", n) for wait, n in sorted(waits) if wait <= within]

    def faults(self) -> list[Step]:
        store = self.store
        steps: list[Step] = [("expire",), ("compare",)]
        if store.owner is not None:
            steps += [("lapse",), ("crash", store.owner)] * 2
        for n, node in enumerate(self.nodes):
            if node.frozen:
                steps += [("thaw", n)] * 2
                continue
            steps += [("crash", n), ("drain", n, node.closing), ("read", n)]
            if node.core.owned:
                steps += [("freeze", n), ("drain", n, node.closing)]
            if node.alarm:
                steps.append(("tick", n))
            if node.flight:
                steps += [("rewrite", n)] * 2
            if store.inbox and store.owner == n:
                steps.append(("mail", n))
            if node.question:
                steps += [
                    ("choose", n, False),
                    ("choose", n, True),
                    ("choose", n, False, False),
                    ("choose", n, None, False),
                ]
            if attempt := node.attempt:
                steps += [("fail", n, "transient")] * 3 + [("fail", n, "misfit" if attempt.afresh else "permanent")]
            for at, run in enumerate(node.tools):
                steps += [] if run.timed_out else [("time_out", n, at)] * 2
                steps += [] if run.acted or run.reconcile else [("refuse", n, at)] * 2
                steps += [] if run.tool == "thread" else [("report", n, at)]
        return steps

    def serving(self) -> list[int]:
        return [n for n, node in enumerate(self.nodes) if not node.frozen and not node.closing]

    def moves(self, pick: int) -> list[Step]:
        """What viewers may do, apart from asking for something. `pick` chooses among nodes, runs and manners."""
        steps: list[Step] = []
        serving = self.serving()
        n = serving[pick % len(serving)] if serving else None
        for at, viewer in enumerate(self.viewers):
            if viewer and viewer.node is not None:
                if not self.nodes[viewer.node].frozen:
                    steps.append(("probe" if type(viewer) is Tab and pick % 5 < 2 else "leave", at))
            elif n is not None and at < self.scenario.tabs:
                steps += [("connect", at, n, pick % 5 > 0)] * 3
            elif n is not None and self.audit.runs:
                steps += [("follow", at, n, pick)] * 3
        return steps

    def tabs(self) -> list[int]:
        return [at for at, tab in enumerate(self.viewers) if type(tab) is Tab and tab.node in self.serving()]

    # Viewers

    def _attach(self, at: int, n: int) -> int:
        if not self.nodes[n].core.owned:
            self.read(n)
        if self.nodes[n].writing:  # frames for its last connection may still be held
            self.numbers[at] += len(self.viewers)
        return self.numbers[at]

    def connect(self, at: int, n: int, probes: bool) -> None:
        number = self._attach(at, n)
        self.viewers[at] = Tab(n)
        self._handle(n, e.SocketOpened(self.now(n), number))
        if probes:
            self.probe(at)

    def probe(self, at: int) -> None:
        self.viewers[at].probing, self.viewers[at].acked = True, False
        self._frame(at, "-", {"type": "cf_agent_stream_resume_request", "probeId": "p"})

    def ack(self, at: int) -> None:
        tab = self.viewers[at]
        request, tab.offer, tab.acked = tab.offer, None, True
        self.counts["tab: offer taken"] += 1
        self._frame(at, "-", {"type": "cf_agent_stream_resume_ack", "id": request})

    def leave(self, at: int) -> None:
        n = self.viewers[at].node
        self._unlink(at)
        self._handle(n, e.ViewerLeft(self.now(n), self.numbers[at]))

    def follow(self, at: int, n: int, pick: int) -> None:
        """Open an event stream: again, or for one of the last two runs."""
        number, requests = self._attach(at, n), [*self.audit.runs][-2:]
        reader = self.viewers[at] or Reader(requests[-1 if pick % 4 else 0])
        if reader.request not in self.nodes[n].core.state.runs:  # an owner that has not noticed its loss
            return
        self.viewers[at], reader.node = reader, n
        if reader.cursor:
            self.counts["stream: resumed from a cursor"] += 1
        else:
            reader.tape = []
        dialect = _DIALECTS[self.scenario.policy.codec.name]
        self._handle(n, e.StreamOpened(self.now(n), number, dialect, reader.request, cursor=reader.cursor))

    def _frame(self, at: int, id: str, frame: Json) -> None:
        n = self.viewers[at].node
        self._handle(n, e.FrameReceived(self.now(n), self.numbers[at], dumps(frame).decode(), id))

    # Inputs

    def _input(self, n: int, meant: str, request: str | None = None) -> str:
        id = f"t{len(self.audit.asked)}"
        self.audit.asked[id] = meant, request
        self.nodes[n].unanswered.append(id)
        return id

    def ask(self, at: int, what: str, pick: int = 0) -> None:
        """A tab asks for something, from its own copy of the history or from an older one."""
        tab, audit = self.viewers[at], self.audit
        users = sorted(audit.users - {""})
        old = users[-1 - pick % len(users)] if users else None
        if old is None and what in ("resend", "regenerate", "edit"):
            what = "send"
        request = [None, *audit.runs][-1 - pick % 2] if what == "stop" and audit.runs else None
        id = self._input(tab.node, what, request)
        forged = {"id": "t0", "role": ("assistant", "system")[pick % 2], "parts": [{"type": "text", "text": FORGED}]}
        if what == "stop":
            return self._frame(at, id, {"type": "cf_agent_chat_request_cancel", "id": request})
        if what == "clear":
            tab.messages = []
            return self._frame(at, id, {"type": "cf_agent_chat_clear"})
        if what == "set":
            kept = [id for position, (id, _) in enumerate(tab.messages) if position != pick % 4]
            listed = [text_message(id, "Hello") if id in audit.users else forged | {"id": id} for id in kept]
            return self._frame(at, id, {"type": "cf_agent_chat_messages", "messages": [*listed, forged | {"id": "x"}]})
        message = text_message(f"u{id}" if what in ("send", "forge") else old, id if what == "edit" else "Hello")
        messages = [message] if what != "forge" else [forged, message] if pick % 4 else [message, forged]
        body = {"messages": messages, "trigger": "regenerate-message" if what == "regenerate" else "submit-message"}
        if what == "forge" and pick % 4 == 0:
            forged["role"] = "assistant"
        tab.own.append(f"r{id}")
        init = {"body": dumps(body).decode()}
        return self._frame(at, id, {"type": "cf_agent_use_chat_request", "id": f"r{id}", "init": init})

    def answer(self, n: int, pick: int = 1) -> None:
        """A person answers one of the open questions, through a tab if the node has one."""
        questions = [*self.audit.questions.values()]
        call, decides, _ = questions[pick % len(questions)]
        id, approved = self._input(n, "answer"), pick % 5 > 0
        if at := [at for at in self.tabs() if self.viewers[at].node == n]:
            frame = {"type": "cf_agent_tool_approval" if decides else "cf_agent_tool_result", "toolCallId": call}
            self._frame(at[0], id, frame | {"approved": approved, "output": "seen"})
            if pick % 3:
                self.probe(at[0])
        else:
            if not self.nodes[n].core.owned:
                self.read(n)
            answer = Answer(call, approved) if decides else Answer(call, output="seen")
            self._handle(n, e.Asked(self.now(n), Respond(id, [answer])))

    # The end

    def settle(self) -> None:
        """The faults stop. Everything that is due happens in turn, and then all must be in order."""
        for node in self.nodes:
            node.frozen = False
        for count in range(MAX_SETTLING_STEPS):
            if steps := self.due():
                step = steps[count % len(steps)]
                self.do((*step, 3) if step[0] == "produce" and not self.scenario.broken else step)
            elif steps := self.alarms(within=60.0):  # a stall is a fault, and the watchdog must not be needed
                self.do(steps[0])
            elif self.audit.questions and self.scenario.attentive:
                self.do(("answer", count % len(self.nodes)))
            elif self.audit.active and not self.audit.paused and (steps := self.alarms()):
                self.counts["settling: long timer needed"] += 1
                self.do(steps[0])
            else:
                return self._check_quiet()
        raise Violation(3, "work goes on for ever after the faults stopped")

    def _check_quiet(self) -> None:
        audit = self.audit
        queued = [id for id in audit.queue if not audit.turns[id].outcome]
        if queued or (audit.active and not (audit.paused and audit.questions)):
            raise Violation(3, f"{audit.active or queued} neither ended nor waits for a person")
        for n, node in enumerate(self.nodes):
            if node.unanswered or node.closing:
                raise Violation(3, f"node {n} never answered {node.unanswered}, or never finished its handover")
            for key in node.returned:
                if not {"ok", "error"} & {*audit.results.get(key, ())} and key[0] in node.core.state.turns:
                    raise Violation(4, f"the result of {key} was lost by a node that lived")
        listing = audit.listing()
        for at, viewer in enumerate(self.viewers):
            if isinstance(viewer, Reader) and viewer.node is not None:
                raise Violation(3, f"the stream of {viewer.request} was never closed")
            if isinstance(viewer, Tab):
                if viewer.own or viewer.tapes or viewer.probing:
                    raise Violation(3, f"tab {at} still waits: for {viewer.own}, {[*viewer.tapes]} or its probe")
                if viewer.messages != listing:
                    raise Violation(2, f"tab {at} ends with {viewer.messages}, the store with {listing}")
        fresh = self.compare()
        if audit.check_listed([*map(decode, fresh.messages())]) != listing:
            raise Violation(7, f"a new node serves {fresh.messages()}, and the history is {listing}")
        if [decode(body)["id"] for body in fresh.state.archive] != audit.removed:
            raise Violation(7, f"the archive is not the removed messages, {audit.removed}")

    def compare(self) -> Conversation:
        """A fresh fold of the stored log must equal the state of every node that is level with it."""
        fresh = Conversation("agent", "chat", self.scenario.policy)
        fresh.handle(e.Learned(self.time, self.store.read(0)))
        wanted = _essence(fresh)
        for n, node in enumerate(self.nodes):
            if node.core.committed == node.core.head == self.store.head and (found := _essence(node.core)) != wanted:
                differences = [(has, folds) for has, folds in zip(found, wanted, strict=False) if has != folds]
                raise Violation(0, f"node {n}'s state and a fresh fold of the log differ: {differences}")
        return fresh


def _essence(core: Conversation) -> list[object]:
    """All the state that a decision can rest on."""
    state = core.state
    essence = [state.status, core.messages(), state.archive, state.barred, state.call_ids, [*state.runs]]
    for turn in state.turns.values():
        essence += [turn.phase, turn.spent, turn.ledger.entries, turn.attempts, turn.run.ending]
    if turn := state.active:
        essence += [turn.reply.chunks(), turn.reply.revision, turn.step_offset, turn.cursor, turn.interruption]
        essence += [turn.high_water, turn.resume_wanted, turn.continuation, turn.recovering, [*turn.ledger.open]]
    return essence
