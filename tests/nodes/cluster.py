"""Real nodes on one store, and ways to see what they stored and did."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
import trio
from prometheus_client.parser import text_string_to_metric_families
from websockets.exceptions import ConnectionClosed

from perdure.adapters.inspection import timeline
from perdure.storage import open_store
from tests.support.server import Server, until
from tests.support.tab import user

TARGET = "tests.nodes.agents:agents"
SHORT_LEASE = 1.0


class Cluster(ExitStack):
    def __init__(self, url, folder):
        super().__init__()
        self.url = url
        self.folder = folder

    def node(self, url=None, **settings):
        env = {"NODES_FOLDER": str(self.folder), **settings.pop("env", {})}
        return self.enter_context(Server(TARGET, url or self.url, env=env, **settings))

    def nodes(self, count, **settings):
        return self.together(*[settings] * count)

    def together(self, *each):
        """Start a node with each of these settings, all at once."""
        with ThreadPoolExecutor() as threads:
            return list(threads.map(lambda settings: self.node(**settings), each))

    def go(self, conversation="c"):
        (self.folder / f"{conversation}.go").touch()

    def notes(self, kind, conversation="c"):
        file = self.folder / f"{conversation}.{kind}"
        return file.read_text() if file.exists() else ""

    def rows(self, agent, conversation="c", after=0):
        async def read():
            async with open_store(self.url, observer=True) as store:
                return (await store.read({(agent, conversation): after})).get((agent, conversation), [])

        return trio.run(read)

    def stored(self, agent, member, conversation="c"):
        """One member of each event of the timeline that has it, such as `cause` or `outcome`."""
        return [event[member] for event in timeline(self.rows(agent, conversation)) if member in event]

    def ended(self, agent, conversation="c", turns=1):
        def outcomes():
            events = timeline(self.rows(agent, conversation))
            return [event["outcome"] for event in events if event["event"] == "ended"]

        until(lambda: len(outcomes()) >= turns, "the turn to end")
        return outcomes()


@contextmanager
def frozen(node):
    node.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        node.process.send_signal(signal.SIGCONT)


@contextmanager
def events(node, agent, conversation="c", send=None):
    """The chunks of an event stream: that of a new message, or else of the latest turn."""
    if send is None:
        request = node.http.stream("GET", f"/api/{agent}/chat/{conversation}/stream")
    else:
        request = node.http.stream("POST", f"/api/{agent}/chat", json={"id": conversation, "messages": [user(send)]})
    with request as response:
        lines = response.raise_for_status().iter_lines()
        yield (json.loads(line[6:]) for line in lines if line.startswith("data: {"))


def start(node, agent, conversation="c", text="go"):
    """Send a message, and leave once it is stored."""
    with events(node, agent, conversation, text):
        pass


def say(node, agent, conversation, text):
    with events(node, agent, conversation, text) as chunks:
        return text_in(chunks)


def text_in(chunks):
    return "".join(chunk["delta"] for chunk in chunks if chunk["type"] == "text-delta")


def texts(node, agent, conversation="c"):
    messages = node.messages(agent, conversation)
    return ["".join(part.get("text", "") for part in message["parts"]) for message in messages]


def hear(tab, node):
    """Read until the latest word is one that `node` wrote."""
    tab.until(lambda _: tab.text.endswith(f":{node.process.pid} "))


def until_closed(tab):
    with pytest.raises(ConnectionClosed) as closed:
        tab.until(lambda _: False)
    return closed.value.rcvd.code


def writers(text):
    """Who wrote a reply, in order. It must have each place once."""
    places, marks = zip(*(word.split(":") for word in text.split()), strict=True)
    assert list(map(int, places)) == list(range(len(places)))
    return [mark for mark, before in zip(marks, (None, *marks), strict=False) if mark != before]


def pids(*nodes):
    return [str(node.process.pid) for node in nodes]


def metric(node, name, **labels):
    families = text_string_to_metric_families(node.http.get("/metrics").raise_for_status().text)
    samples = [sample for family in families for sample in family.samples if sample.name == f"perdure_{name}"]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())
