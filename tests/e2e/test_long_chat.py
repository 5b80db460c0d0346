"""300 turns against llama.cpp with a context of 2,048 tokens, through kills. `-s` shows the counts."""

import json
import random
import time
from collections import Counter

import pytest
import trio

from perdure.adapters.inspection import report
from perdure.core.prompt import text_of
from tests.deploys.nodes import send
from tests.support.llama import llama as llama
from tests.support.server import Server, until

TURNS = 300
KILL_EVERY = 20
TOPICS = ["rivers", "bread", "the moon", "bicycles", "owls", "winter", "chess", "salt", "trains", "violins"]


def timeline(store):
    lines = []
    trio.run(report, store, "long", "chat", None, True, lines.append)
    return [json.loads(line) for line in lines]


@pytest.mark.timeout(3600)
def test_every_turn_of_a_chat_far_past_the_context_is_answered(llama, tmp_path):
    store = f"sqlite:///{tmp_path}/store.db"
    chance = random.Random(1)
    questions = [f"Question {number}: tell me something about {chance.choice(TOPICS)}." for number in range(TURNS)]
    with Server("tests.e2e.long_chat_agent:agent", store, env={"LLAMA_URL": llama.url}) as server:

        def has_answered(count):
            time.sleep(0.1)
            return len(server.messages("long", "chat")) == 2 * count

        for number, question in enumerate(questions, 1):
            send(server, "long", "chat", question)
            if number % KILL_EVERY == 0:
                time.sleep(chance.uniform(0.0, 0.6))
                server.restart()
            until(lambda number=number: has_answered(number), f"turn {number}", timeout=600)
        messages = server.messages("long", "chat")

    events = timeline(store)
    counts = Counter((event["event"], event.get("cause") or event.get("outcome")) for event in events)
    print(dict(counts))
    assert [text_of(message) for message in messages[::2]] == questions
    assert all(text_of(message).strip() for message in messages[1::2])
    assert counts["ended", "completed"] == TURNS
    assert counts["summarised", None] > 0
    assert counts["interrupted", "crash"] > 0
