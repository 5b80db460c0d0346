"""Real nodes that serve `agents.py` on one store."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from tests.support.server import Server, until
from tests.support.tab import user


class Nodes(ExitStack):
    def __init__(self, url, folder):
        super().__init__()
        self.url = url
        self._folder = folder

    def start(self, *, env=None, **settings):
        env = {"DEPLOY_FOLDER": str(self._folder), **(env or {})}
        return self.enter_context(Server("tests.deploys.agents:agents", self.url, env=env, **settings))

    def start_together(self, count, **settings):
        with ThreadPoolExecutor() as threads:
            return list(threads.map(lambda _: self.start(**settings), range(count)))

    def go(self, conversation):
        (self._folder / f"{conversation}.go").touch()

    def notes(self, conversation, kind):
        file = self._folder / f"{conversation}.{kind}"
        return file.read_text().splitlines() if file.exists() else []


def send(node, agent, conversation, text="Go"):
    """Send a message, and leave once it is stored."""
    with node.http.stream(
        "POST", f"/api/{agent}/chat", json={"id": conversation, "messages": [user(text)]}
    ) as response:
        response.raise_for_status()


def chunks_of(response):
    lines = response.raise_for_status().iter_lines()
    return (json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {"))


def stored_reply(node, agent, conversation):
    """Wait for the conversation's first turn to end."""
    return until(lambda: node.messages(agent, conversation)[1:], "the turn to end")[0]


def ask_to_leave(node, number):
    """Send a signal, and wait until the node has acted on it."""
    node.process.send_signal(number)
    until(lambda: "handing over" in node.log or "Shutting down" in node.log, "the handover to begin")
