"""Whatever a conversation has been through, each provider answers its next plain message.

The histories are made by really living them, against the fakes that enforce each provider's rules. For a long run:

    PERDURE_HISTORIES=1000 uv run pytest tests/adapters/test_never_stuck.py --timeout 0
"""

import os
import threading
from contextlib import ExitStack

import anyio
import pytest
import trio
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from perdure.adapters import Agent, Budget, CallSettings, Runtime, tool
from perdure.adapters.models import Call, Reasoning
from perdure.core.model import File
from perdure.core.wire.checks import text_message
from tests.adapters.scenes import eventually
from tests.support.providers import Drop, Status
from tests.support.strict import STRICT

HISTORIES = int(os.environ.get("PERDURE_HISTORIES", "12"))
WINDOW = 1500
ANSWER = "Here is the answer."
NEVER = threading.Event()
FILES = {
    "photo": File(b"a photo", "image/png"),
    "scan": File(b"a scan", "image/tiff"),
    "song": File(b"a song", "audio/mpeg"),
    "paper": File(b"%PDF", "application/pdf", "paper.pdf"),
    "link": {"type": "file", "mediaType": "image/png", "url": "https://example.com/BAD.png"},
}
OUTPUTS = {"short": "found", "long": "word " * 20_000, "refused": "BAD", "photo": FILES["photo"], "song": FILES["song"]}

texts = st.sampled_from(["Hello", "Something BAD", "word " * 900, "word " * 9000, " "])
messages = st.tuples(texts, st.lists(st.sampled_from(list(FILES)), max_size=2))
call_ids = st.sampled_from(["", "call_1", "functions.look:0", "x" * 70])
calls = st.builds(lambda what, id: [Call("look", {"what": what}, id=id)], st.sampled_from(list(OUTPUTS)), call_ids)
last_responses = st.sampled_from(
    [
        ["Fine."],
        ["A BAD reply."],
        [Reasoning("Hmm."), "Fine."],
        [Reasoning("Only a thought.")],
        [Status(401)],
        ["Half a sent", Drop()],
        [NEVER],  # each of these is stopped
        ["Half a sent", NEVER],
        [Reasoning("Half a thou"), NEVER],
        [Call("refund", {})],  # left waiting for approval
    ]
)
responses = st.builds(lambda steps, last: [*steps, last], st.lists(calls, max_size=2), last_responses)
turns = st.fixed_dictionaries(
    {
        "provider": st.integers(0, len(STRICT) - 1),
        "message": messages,
        "responses": responses,
        "edits": st.none() | st.integers(0, 5),
    }
)


@tool(idempotent=True)
def look(what: str):
    return OUTPUTS[what]


@tool(needs_approval=True)
def refund() -> str:
    return "refunded"


class Script:
    """What every fake answers next. Summaries are answered aside."""

    def __init__(self):
        self.responses = []
        self.hangs = False

    def __call__(self, request):
        if "Now write the summary" in str(request.body):
            return "A summary."
        response = self.responses.pop(0) if self.responses else [ANSWER]
        self.hangs = NEVER in response
        return response


@pytest.fixture(scope="module")
def world():
    script = Script()
    with ExitStack() as stack:
        yield script, [stack.enter_context(kind(script, window=WINDOW, refuses=["BAD"])) for kind in STRICT]


async def live(chat, script, turn):
    text, files = turn["message"]
    asked = [message["id"] for message in await chat.messages() if message["role"] == "user"]
    is_an_edit = asked and turn["edits"] is not None
    message = text_message(asked[turn["edits"] % len(asked)] if is_an_edit else f"m{len(asked)}", text)
    message["parts"] += [FILES[name] for name in files]
    script.responses = list(turn["responses"])
    script.hangs = False
    request = await chat.send(message, fields={"provider": turn["provider"]})

    async def stop_when_it_hangs():
        await eventually(lambda: script.hangs)
        await anyio.sleep(0.02)
        await chat.stop()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(stop_when_it_hangs)
        await chat.result(request)
        tasks.cancel_scope.cancel()


@settings(max_examples=HISTORIES, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(history=st.lists(turns, min_size=2, max_size=6))
def test_each_provider_answers_the_next_plain_message(world, history):
    script, fakes = world
    models = [fake.model(type(fake).__name__) for fake in fakes]
    agent = Agent(
        "test",
        model=models[0],
        tools=[look, refund],
        budget=Budget(backoff=0.001, errors=2),
        prepare_call=lambda turn: CallSettings(model=models[turn.fields["provider"]]),
    )

    async def main():
        async with Runtime(agent, "sqlite://") as runtime:
            chat = runtime.chat(agent, "lived")
            for turn in history:
                await live(chat, script, turn)
            await chat.stop()
            script.responses = []
            for provider, fake in enumerate(fakes):
                # A fork has the history and nothing that was learned from it, so each provider meets it as it is.
                fork = await chat.fork(f"for-{provider}")
                result = await fork.result(await fork.send("Go on, please.", fields={"provider": provider}))
                assert (result.outcome, result.text) == ("completed", ANSWER), (type(fake), fake.refused[-3:])
            lived = await chat.result(await chat.send("Go on, please.", fields={"provider": history[0]["provider"]}))
            assert (lived.outcome, lived.text) == ("completed", ANSWER)

    trio.run(main)
