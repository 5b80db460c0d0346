"""The people and the server code that use the conversations. Each public method but `moves` is a step."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple

from perdure.adapters import Chat, Refused, ShuttingDown
from perdure.core.text import Json, dumps
from perdure.core.wire.checks import text_message
from perdure.storage import StoreUnavailable
from tests.simulation.connections import Socket, Stream
from tests.simulation.loop import choose_id
from tests.simulation.oracles.audit import FORGED, SWITCHES, Asked
from tests.simulation.oracles.clients import Reader
from tests.simulation.oracles.tape import Violation
from tests.simulation.process import Process, Surroundings

Step = tuple[Any, ...]

ASKS = ("send", "forge", "resend", "regenerate", "edit", "set", "stop", "clear")
"""What a tab asks for. `resend` is an old message under a new request id."""
CALLS = ("send", "resend", "repeat", "edit", "import", "later", "resolve", "switch", "stop", "clear")
"""What server code asks for. `repeat` is a new message under an old request id."""


class Seat(NamedTuple):
    conversation: str
    is_tab: bool


class Users:
    def __init__(self, around: Surroundings, processes: list[Process]) -> None:
        self._audits = around.audits
        self._counts = around.counts
        self._processes = processes
        kinds = [True] * around.scenario.tabs + [False] * around.scenario.readers
        self.seats = [Seat(conversation, is_tab) for conversation in around.audits for is_tab in kinds]
        """For each conversation its tabs, then its readers. A viewer's place here is its number."""
        self.links: list[Socket | Stream | None] = [None] * len(self.seats)
        self._inputs = 0

    def serving(self) -> list[int]:
        return [process.node for process in self._processes if not process.frozen and not process.closing]

    def sockets(self) -> dict[int, Socket]:
        return {at: link for at, link in enumerate(self.links) if isinstance(link, Socket) and link.is_open}

    def tabs(self) -> list[int]:
        """Those that can ask for something."""
        serving = self.serving()
        return [at for at, socket in self.sockets().items() if socket.process.node in serving]

    def moves(self, pick: int) -> list[Step]:
        """What viewers may do, apart from asking for something. `pick` chooses among nodes, runs and manners."""
        steps: list[Step] = []
        serving = self.serving()
        node = serving[pick % len(serving)] if serving else None
        speaks_http = serving and self._processes[node].release.policy.codec.name != "pi"
        for at, (seat, link) in enumerate(zip(self.seats, self.links, strict=True)):
            if link and link.is_open:
                steps.append(("probe" if seat.is_tab and pick % 5 < 2 else "leave", at))
            elif serving and seat.is_tab:
                steps += [("connect", at, node, pick % 5 > 0)] * 3
            elif speaks_http and pick % 11 < 3:
                steps += [("send_over_http", at, node)] * 3
            elif serving and self._audits[seat.conversation].runs:
                steps += [("follow", at, node, pick)] * 3
        for conversation in self._audits if serving else ():
            steps.append(("browse", conversation, node, pick // 3))
        return steps

    # Viewers

    def connect(self, at: int, node: int, probes: bool = True) -> None:
        self.links[at] = Socket(self._processes[node], self.seats[at].conversation)
        if probes:
            self.probe(at)

    def probe(self, at: int) -> None:
        socket = self.links[at]
        socket.tab.probing = True
        socket.tab.acked = False
        socket.send({"type": "cf_agent_stream_resume_request", "probeId": "p"})

    def ack(self, at: int) -> None:
        socket = self.links[at]
        socket.send({"type": "cf_agent_stream_resume_ack", "id": socket.tab.take_offer()})
        self._counts["tab: offer taken"] += 1

    def leave(self, at: int) -> None:
        self.links[at].close()

    def follow(self, at: int, node: int, pick: int = 1) -> None:
        """Open a stream: again, or for one of the last two runs."""
        conversation = self.seats[at].conversation
        process = self._processes[node]
        earlier = self.links[at]
        was_cut = earlier and not earlier.finished and earlier.reader.request in self._audits[conversation].runs
        if was_cut and earlier.codec is process.release.policy.codec:
            reader = earlier.reader
        else:
            requests = [*self._audits[conversation].runs][-2:]
            reader = Reader(requests[-1 if pick % 4 else 0])
        stream = self.links[at] = Stream(process, conversation, reader)
        process.serve(stream.get if pick % 7 > 1 and stream.codec.name != "pi" else stream.follow)

    def send_over_http(self, at: int, node: int) -> None:
        conversation = self.seats[at].conversation
        process = self._processes[node]
        _, id, _, message = self._intent(conversation, "send", pick=0)
        stream = self.links[at] = Stream(process, conversation, Reader(id))
        process.serve(lambda: stream.post(id, message))

    def browse(self, conversation: str, node: int, pick: int = 0) -> None:
        """Server code reads a page of the history, or the ledger, which takes all of the past."""
        process = self._processes[node]
        audit = self._audits[conversation]
        places = [None, *audit.transcript]
        before = places[pick // 12 % len(places)]
        limit = 1 + pick % 3

        async def look(chat: Chat) -> None:
            if pick % 4 == 3:
                await chat.calls()
                return
            try:
                page = await chat.messages(before=before, limit=limit)
            except LookupError:
                audit.history.check_missing(before)
            else:
                audit.history.check_page([id for id, _ in audit.check_listed(page)], before, limit)

        _run_server_code(process, conversation, "a page", look)

    # Inputs

    def new_input(self, conversation: str, meant: str, names: str | None = None) -> str:
        id = f"a{self._inputs:03}"
        self._inputs += 1
        self._audits[conversation].asked[id] = Asked(meant, names)
        return id

    def ask(self, at: int, what: str, pick: int = 0) -> None:
        """A tab asks for something, from its own copy of the history or from an older one."""
        socket = self.links[at]
        what, id, request, message = self._intent(socket.conversation, what, pick)
        forged = text_message(socket.audit.asked[id].names, FORGED) | {"role": ("assistant", "system")[pick % 2]}
        if what == "stop":
            frame = {"type": "cf_agent_chat_request_cancel", "id": request}
        elif what == "clear":
            socket.tab.messages = []
            frame = {"type": "cf_agent_chat_clear"}
        elif what == "set":
            kept = [id for position, (id, _) in enumerate(socket.tab.messages) if position != pick % 4]
            listed = [text_message(id, "Hello") if id in socket.audit.users else forged | {"id": id} for id in kept]
            frame = {"type": "cf_agent_chat_messages", "messages": [*listed, forged | {"id": "x"}]}
        else:
            messages = [message]
            if what == "forge":
                messages = [forged, message] if pick % 4 else [message, forged | {"role": "assistant"}]
            body = {"messages": messages, "trigger": "regenerate-message" if what == "regenerate" else "submit-message"}
            socket.tab.own.append(request)
            frame = {"type": "cf_agent_use_chat_request", "id": request, "init": {"body": dumps(body).decode()}}
        socket.send(frame, id)

    def call(self, conversation: str, node: int, what: str, pick: int = 0) -> None:
        """Server code asks for something."""
        what, id, request, message = self._intent(conversation, what, pick)
        if what == "stop":
            self._call(node, conversation, id, lambda chat: chat.stop(request))
        elif what == "clear":
            self._call(node, conversation, id, Chat.delete)
        elif what == "switch":
            named = self._audits[conversation].asked[id].names
            self._call(node, conversation, id, lambda chat: chat.switch(named))
        elif what == "later":
            self._call(node, conversation, id, lambda chat: chat.send(message, request=request, at=time.time() + 10))
        elif what == "resolve":
            call_id = next(iter(self._audits[conversation].calls.outside.values()), "none")
            self._call(node, conversation, id, lambda chat: chat.resolve(call_id, "done"))
        elif what == "import":
            self._call(node, conversation, id, lambda chat: chat.import_messages([message]))
        else:
            self._call(node, conversation, id, lambda chat: chat.send(message, request=request))

    def answer(self, conversation: str, node: int, pick: int = 1) -> None:
        """A person answers one of the open questions, through a tab if the node has one."""
        audit = self._audits[conversation]
        if audit.turns[audit.active].foreign and pick % 2:
            self._call(
                node, conversation, self.new_input(conversation, "stop"), Chat.stop
            )  # no node here can take an answer
            return
        questions = [*audit.calls.questions.values()]
        call, decides = questions[pick % len(questions)]
        id = self.new_input(conversation, "answer")
        approved = pick % 5 > 0
        here = (conversation, node)
        tabs = [at for at, socket in self.sockets().items() if (socket.conversation, socket.process.node) == here]
        if tabs:
            frame = {"type": "cf_agent_tool_approval" if decides else "cf_agent_tool_result", "toolCallId": call}
            self.links[tabs[0]].send(frame | {"approved": approved, "output": "seen"}, id)
            if pick % 3:
                self.probe(tabs[0])
        elif decides:
            self._call(node, conversation, id, lambda chat: chat.approve(call, approved))
        else:
            self._call(node, conversation, id, lambda chat: chat.answer(call, "seen"))

    def _intent(self, conversation: str, what: str, pick: int) -> tuple[str, str, str | None, Json]:
        """What can be asked now, the input's id, the request that it names, and its message."""
        audit = self._audits[conversation]
        users = audit.users
        requests = [*audit.runs]
        if not (users and requests) and what in ("resend", "repeat", "regenerate", "edit"):
            what = "send"
        if what == "stop":
            request = [None, *requests][-1 - pick % 2] if requests else None
            return what, self.new_input(conversation, what, request), request, {}
        replies = [id for id in audit.history.removed if id in audit.turns] or ["a000"]
        id = self.new_input(conversation, what, replies[pick % len(replies)] if what in SWITCHES else None)
        request = requests[-1 - pick % len(requests)] if what == "repeat" else f"r{id}"
        is_old = what in ("resend", "regenerate", "edit")
        name = users[-1 - pick % len(users)] if is_old else f"{conversation}-{id}"
        return what, id, request, text_message(name, id if what == "edit" else "Hello")

    def _call(self, node: int, conversation: str, id: str, ask: Callable[[Chat], Awaitable[object]]) -> None:
        async def call(chat: Chat) -> None:
            choose_id(id)
            audit = self._audits[conversation]
            rests = audit.rests
            was_at_rest = audit.is_at_rest
            was_unused = audit.head == 0
            with suppress(Refused):
                await ask(chat)
            # What would change nothing is not stored.
            meant = audit.asked[id].meant
            stops_nothing = meant == "stop" and (was_at_rest or audit.rests > rests)
            if id not in audit.receipts and not (stops_nothing or (meant == "clear" and was_unused)):
                raise Violation(1, f"{id} was acknowledged before it was stored")

        _run_server_code(self._processes[node], conversation, id, call)


def _run_server_code(process: Process, conversation: str, what: str, code: Callable[[Chat], Awaitable[None]]) -> None:
    async def run() -> None:
        process.callers.append(what)
        with suppress(StoreUnavailable, ShuttingDown):
            await code(process.chat(conversation))
        process.callers.remove(what)

    process.serve(run)
