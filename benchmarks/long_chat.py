"""What a turn costs in a chat of 10,000 turns, over what it costs in one of 100: `python -m benchmarks.long_chat`.

Both chats are real turns of the core, committed in bulk, under a context window that keeps the model's requests the
same size. A real server then answers further turns in each, alternately. A cold open is a fresh process that has
served one other chat, so that its imports are done; a tab then loads the chat, connects and sends.

A `paged` tab loads the last 50 messages and uploads the last two. A `stock` tab loads and uploads them all.
The agents are a plain model, the same in the AG-UI vocabulary, and a Pydantic AI agent with no `options`.
"""

import asyncio
import http.client
import json
import os
import statistics
import tempfile
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import click
from websockets.sync.client import connect

from perdure.adapters import Agent
from perdure.adapters.models import ScriptedModel
from perdure.core import Conversation
from perdure.core import commands as c
from perdure.core import events as e
from perdure.core.inputs import Submit
from perdure.core.log import Append
from perdure.core.wire.checks import text_message
from perdure.storage import Write, open_store
from tests.support.postgres import Postgres
from tests.support.server import Server

QUESTION = "What should I know about the next thing on the list?"
REPLY = "It is much like the last one, though a little larger, and it is due a week later. " * 2
SUMMARY = "The user is going through a list. " * 10
PAGE = 50
SHORT = 100
TURNS_IN_A_COMMIT = 200
SETTLE = 0.15
"""Long enough for what a socket is sent after a reply's end."""


def chat_agent(**settings) -> Agent:
    return Agent("chat", context_window=2000, summariser=lambda request: SUMMARY, **settings)


def framework_agent() -> Agent:
    import pydantic_ai
    from pydantic_ai.models.function import FunctionModel

    from perdure.adapters.frameworks.pydantic_ai import pydantic_ai_producer

    async def reply(*_) -> AsyncIterator[str]:
        yield REPLY

    return chat_agent(producer=pydantic_ai_producer(pydantic_ai.Agent(FunctionModel(stream_function=reply))))


AGENTS = {
    "model": lambda: chat_agent(model=ScriptedModel(REPLY)),
    "ag-ui": lambda: chat_agent(model=ScriptedModel(REPLY), vocabulary="ag-ui"),
    "pydantic-ai": framework_agent,
}
served = AGENTS[os.environ.get("LONG_CHAT_AGENT", "model")]()


# Building a chat


def appends_of_a_turn(core: Conversation) -> Iterator[Append]:
    id = uuid.uuid4().hex[:24]
    now = time.time()
    events: list[e.Event] = [e.Asked(now, Submit(id, id, text_message(f"{id}-user", QUESTION)))]
    while events:
        for command in core.handle(events.pop(0)):
            if isinstance(command, Append):
                yield command
                events.append(e.Committed(now, command.rows[-1].seq))
            elif isinstance(command, c.Summarise):
                events.append(e.Summarised(now, command.attempt, SUMMARY))
            elif isinstance(command, c.StartAttempt):
                events += [e.Produced(now, command.attempt, [REPLY]), e.Finished(now, command.attempt)]


async def build(agent: Agent, url: str, name: str, turns: int) -> None:
    key = (agent.name, name)
    core = Conversation(*key, agent.policy)
    core.handle(e.Acquired(time.time()))
    async with open_store(url) as store:
        epoch = (await store.claim({key: 0}))[key].epoch
        for done in range(0, turns, TURNS_IN_A_COMMIT):
            batch = Append([])
            for _ in range(min(TURNS_IN_A_COMMIT, turns - done)):
                for append in appends_of_a_turn(core):
                    batch.extend(append)
            assert not await store.commit([Write(key, epoch, batch)])
        await store.release({key: epoch})


# Tabs


class Tab:
    """It keeps its messages as JSON text, so that its own work does not grow much with the chat."""

    def __init__(self, server: Server, name: str, *, paged: bool) -> None:
        self.name = name
        self.paged = paged
        self.query = f"limit={PAGE}" if paged else ""
        self.http = http.client.HTTPConnection("127.0.0.1", server.port)
        self.http.request("GET", f"/agents/chat/{name}/get-messages?{self.query}")
        history = self.http.getresponse().read()
        self.received = len(history)
        self.history = history.decode()[1:-1]
        self.last = self.history[self.history.rfind('{"id":') :]
        self.first_token_at = 0.0

    def turn(self) -> float:
        """Returns the seconds from the send to the first token."""
        question = self.message(uuid.uuid4().hex, "user", QUESTION)
        messages = ",".join(filter(None, [self.last if self.paged else self.history, question]))
        request = self.request(f'"messages":[{messages}]')
        began = time.perf_counter()
        id = text = ""
        for chunk in self.exchange(request):
            id = chunk.get("messageId", id)
            if chunk["type"] in ("text-delta", "TEXT_MESSAGE_CONTENT"):
                self.first_token_at = self.first_token_at if text else time.perf_counter()
                text += chunk["delta"]
        assert text == REPLY, text
        self.last = self.message(id, "assistant", text)
        self.history = ",".join(filter(None, [self.history, question, self.last]))
        return self.first_token_at - began

    def message(self, id: str, role: str, text: str) -> str:
        return json.dumps({"id": id, "role": role, "parts": [{"type": "text", "text": text}]})

    def request(self, members: str) -> str:
        raise NotImplementedError

    def exchange(self, request: str) -> Iterator[dict]:
        raise NotImplementedError

    def settle(self) -> None:
        """Wait for the server to finish what follows a turn, so that this counts towards the right chat."""
        time.sleep(SETTLE)

    def close(self) -> None:
        self.http.close()


class EventStreamTab(Tab):
    path = "/api/chat/chat"

    def request(self, members: str) -> str:
        return f'{{"id":"{self.name}","trigger":"submit-message",{members}}}'

    def exchange(self, request: str) -> Iterator[dict]:
        self.http.request("POST", self.path, request.encode(), {"content-type": "application/json"})
        for line in self.http.getresponse():
            self.received += len(line)
            if line.startswith(b"data: {"):
                yield json.loads(line.removeprefix(b"data: "))


class AgUiTab(EventStreamTab):
    """Always paged. An AG-UI client that asks for the history, or opens a socket, is sent all of it."""

    path = "/api/chat/ag-ui"

    def __init__(self, server: Server, name: str, *, paged: bool) -> None:
        super().__init__(server, name, paged=paged)
        self.last = self.message(json.loads(self.last)["id"], "assistant", REPLY)

    def message(self, id: str, role: str, text: str) -> str:
        return json.dumps({"id": id, "role": role, "content": text})

    def request(self, members: str) -> str:
        return f'{{"threadId":"{self.name}","runId":"{uuid.uuid4().hex}",{members}}}'


class SocketTab(Tab):
    def __init__(self, server: Server, name: str, *, paged: bool) -> None:
        super().__init__(server, name, paged=paged)
        url = f"{server.ws_url}/agents/chat/{name}?_pk={uuid.uuid4()}&{self.query}"
        self.socket = connect(url, proxy=None, max_size=None, compression=None).__enter__()
        while b"cf_agent_chat_messages" not in self._receive()[:40]:
            pass

    def request(self, members: str) -> str:
        init = {"method": "POST", "body": f'{{"trigger":"submit-message",{members}}}'}
        return json.dumps({"type": "cf_agent_use_chat_request", "id": uuid.uuid4().hex, "init": init})

    def exchange(self, request: str) -> Iterator[dict]:
        self.socket.send(request)
        while True:
            data = self._receive()
            frame = json.loads(data) if b"cf_agent_use_chat_response" in data[:40] else {}
            if frame.get("done"):
                return
            if frame.get("body"):
                yield json.loads(frame["body"])

    def settle(self) -> None:
        try:
            while True:
                self._receive(SETTLE)
        except TimeoutError:
            pass

    def close(self) -> None:
        super().close()
        self.socket.close()

    def _receive(self, timeout: float = 60) -> bytes:
        data = self.socket.recv(timeout, decode=False)
        self.received += len(data)
        return data


class Row(NamedTuple):
    agent: str
    transport: str
    tab: type[Tab]
    paged: bool


ROWS = [
    Row("model", "WebSocket", SocketTab, paged=True),
    Row("model", "SSE", EventStreamTab, paged=True),
    Row("model", "WebSocket", SocketTab, paged=False),
    Row("model", "SSE", EventStreamTab, paged=False),
    Row("ag-ui", "SSE", AgUiTab, paged=True),
    Row("pydantic-ai", "SSE", EventStreamTab, paged=True),
]


# Measuring


@dataclass
class Cost:
    cpu: float
    first_token: float
    received: float


def cpu_seconds(server: Server) -> float:
    threads = Path(f"/proc/{server.process.pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def warm_turn(server: Server, tab: Tab) -> Cost:
    cpu = cpu_seconds(server)
    received = tab.received
    first_token = tab.turn()
    tab.settle()
    return Cost(cpu_seconds(server) - cpu, first_token, tab.received - received)


def cold_open(server: Server, row: Row, name: str) -> tuple[Tab, Cost]:
    cpu = cpu_seconds(server)
    began = time.perf_counter()
    tab = row.tab(server, name, paged=row.paged)
    tab.turn()
    tab.settle()
    return tab, Cost(cpu_seconds(server) - cpu, tab.first_token_at - began, tab.received)


def measure(url: str, row: Row, *, starts: int, turns: int) -> dict[str, list[list[Cost]]]:
    """The costs in the short chat and in the long one."""
    costs: dict[str, list[list[Cost]]] = {"a turn": [[], []], "a cold open": [[], []]}
    short = uuid.uuid4().hex  # a new one each time, since measuring makes it longer
    asyncio.run(build(AGENTS[row.agent](), url, short, SHORT))
    env = {"LONG_CHAT_AGENT": row.agent}
    for _ in range(starts):
        with Server("benchmarks.long_chat:served", url, env=env) as server, ExitStack() as stack:
            stack.enter_context(closing(cold_open(server, row, f"other-{row.agent}")[0]))
            time.sleep(1)  # what a process does once, soon after its start, belongs to neither chat
            tabs = []
            for name, found in zip((short, f"long-{row.agent}"), costs["a cold open"], strict=True):
                tab, cost = cold_open(server, row, name)
                tabs.append(stack.enter_context(closing(tab)))
                found.append(cost)
            for _ in range(turns):
                for tab, found in zip(tabs, costs["a turn"], strict=True):
                    found.append(warm_turn(server, tab))
    return costs


def compared(costs: list[list[Cost]], field: str, unit: float) -> str:
    short, long = (statistics.median(getattr(cost, field) for cost in found) / unit for found in costs)
    return f"{short:.1f} → {long:.1f} ({long / short:.1f}×)"


def report(store: str, url: str, agents: tuple[str, ...], length: int, starts: int, turns: int) -> None:
    for agent in agents:
        for name, count in (("other", SHORT), ("long", length)):
            asyncio.run(build(AGENTS[agent](), url, f"{name}-{agent}", count))
    for row in (row for row in ROWS if row.agent in agents):
        for what, costs in measure(url, row, starts=starts, turns=turns).items():
            cells = [store, row.agent, row.transport, "paged" if row.paged else "stock", what]
            cells += [compared(costs, "cpu", 1e-3), compared(costs, "first_token", 1e-3)]
            print("|", " | ".join([*cells, compared(costs, "received", 1e3)]), "|", flush=True)


@click.command(help=__doc__)
@click.option("--length", default=10_000, help="Turns in the long chat.")
@click.option("--starts", default=5, help="Fresh processes for each row.")
@click.option("--turns", default=5, help="Turns in each chat, in each process.")
@click.option("--store", "stores", type=click.Choice(["sqlite", "postgres"]), multiple=True)
@click.option("--agent", "agents", type=click.Choice(list(AGENTS)), multiple=True, default=list(AGENTS))
def main(length: int, starts: int, turns: int, stores: tuple[str, ...], agents: tuple[str, ...]) -> None:
    print(f"Medians, {SHORT} turns → {length} turns\n")
    print("| Store | Agent | Transport | Tab | What | Server CPU, ms | First token, ms | To the tab, kB |")
    print("|---|---|---|---|---|---|---|---|")
    if "sqlite" in stores or not stores:
        with tempfile.TemporaryDirectory() as folder:
            report("SQLite", f"sqlite:///{folder}/chat.db", agents, length, starts, turns)
    if "postgres" in stores or not stores:
        with Postgres(fsync=True) as postgres:
            report("Postgres", postgres.create_database(), agents, length, starts, turns)


if __name__ == "__main__":
    main()
