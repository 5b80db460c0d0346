"""A rolling deploy on Postgres, counted at the provider."""

import itertools
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx2
from websockets.exceptions import WebSocketException

from perdure.adapters.models import Call
from perdure.core.prompt import text_of
from tests.deploys.nodes import Nodes, ask_to_leave, chunks_of, send, stored_reply
from tests.support.providers import FakeChat
from tests.support.server import until
from tests.support.tab import Tab

STEPS = {f"c{number}": number % 3 + 1 for number in range(50)}
"""How many responses each conversation's turn takes. All but its last end in a charge."""


class Provider:
    """Each response waits in mid-sentence until the gate of its step opens."""

    def __init__(self):
        self.gates = [threading.Event() for _ in range(3)]
        self.calls = []

    def answer(self, request):
        messages = request.body["messages"]
        conversation = request.turns[0][1]
        step = sum(message["role"] == "tool" for message in messages)
        self.calls.append((conversation, step))
        ending = [] if step == STEPS[conversation] - 1 else [Call("charge")]
        return [f"Step {step} of", self.gates[step], f" {conversation} ends. ", *ending]

    def wait_for(self, step):
        wanted = {(conversation, step) for conversation, steps in STEPS.items() if step < steps}
        until(lambda: wanted <= set(self.calls), f"every response of step {step}")


class Viewers:
    """Each comes back on a node that is up when its link breaks, and returns the text that it ends with."""

    def __init__(self, nodes):
        self.up = list(nodes)
        self.watching = set()

    def over_http(self, conversation):
        for node in self._nodes(conversation):
            with (
                suppress(httpx2.HTTPError),
                node.http.stream("GET", f"/api/hosted/chat/{conversation}/stream") as reply,
            ):
                text = ""
                for chunk in chunks_of(reply):
                    self.watching.add((conversation, "http"))
                    text += chunk["delta"] if chunk["type"] == "text-delta" else ""
                    if chunk["type"] == "finish":
                        return text
        return None

    def over_a_socket(self, conversation):
        for node in self._nodes(conversation):
            with suppress(OSError, WebSocketException), Tab(node, "hosted", conversation) as tab:
                tab.probe()
                is_idle = False
                while True:
                    frame = tab.receive()
                    if tab.text:
                        self.watching.add((conversation, "socket"))
                    if frame.get("done") and frame["outcome"] != "recovering":
                        return tab.text
                    is_idle = is_idle or frame.get("reason") == "idle"  # the turn ended while it was away
                    listed = tab.of("chat_messages")[-1]["messages"][-1] if is_idle else None
                    if listed and listed["role"] == "assistant" and listed["parts"][-1].get("state") == "done":
                        return text_of(listed)
        return None

    def _nodes(self, conversation):
        """Half of the viewers begin on the node that owns their conversation."""
        for attempt in range(20):
            up = list(self.up)
            yield up[(int(conversation[1:]) // 2 + attempt) % len(up)]
            time.sleep(0.05)


def test_a_rolling_deploy_under_50_streaming_conversations_makes_no_extra_model_call(postgres, tmp_path):
    provider = Provider()
    with (
        ThreadPoolExecutor(2 * len(STEPS)) as threads,
        FakeChat(provider.answer) as fake,
        Nodes(postgres.create_database(), tmp_path) as nodes,
    ):
        *old, new = nodes.start_together(3, env={"DEPLOY_PROVIDER": fake.url}, grace=100)
        for conversation, node in zip(STEPS, itertools.cycle(old), strict=False):
            send(node, "hosted", conversation, text=conversation)
        viewers = Viewers(old)
        views = {
            conversation: [threads.submit(view, conversation) for view in (viewers.over_http, viewers.over_a_socket)]
            for conversation in STEPS
        }
        until(lambda: len(viewers.watching) == 2 * len(STEPS), "every viewer to join")
        viewers.up.append(new)

        for step, leaver in enumerate(old):
            provider.wait_for(step)
            viewers.up.remove(leaver)
            ask_to_leave(leaver, signal.SIGTERM)
            time.sleep(0.2)  # a handover that cuts has done so by now
            provider.gates[step].set()
            assert leaver.process.wait(60) == 0
        provider.gates[-1].set()

        stored = {conversation: text_of(stored_reply(new, "hosted", conversation)) for conversation in STEPS}
        assert Counter(conversation for conversation, _ in provider.calls) == STEPS
        assert len(fake.requests) == sum(STEPS.values())
        for conversation, steps in STEPS.items():
            assert stored[conversation] == "".join(f"Step {step} of {conversation} ends. " for step in range(steps))
            assert [view.result(60) for view in views[conversation]] == [stored[conversation]] * 2
            assert nodes.notes(conversation, "effects") == ["charge"] * (steps - 1)
