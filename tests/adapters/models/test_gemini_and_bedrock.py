"""Pydantic AI's Gemini and Bedrock models under `PydanticAIModel`, with Google's and Amazon's own clients."""

import json
import math

import anyio
import pytest

from perdure.adapters import tool
from perdure.adapters.models import Call, Cut, File, Pause, Reasoning
from tests.adapters.models.talk import agent_of, ask, talking, until_failure, user
from tests.adapters.models.test_pydantic_model import on_asyncio
from tests.adapters.models.test_strict_providers import ENCODED, HISTORIES, PNG
from tests.adapters.scenes import chatting, results, shown, store_in
from tests.support.native_providers import SIGNATURE, Bedrock, Gemini
from tests.support.providers import KEY, Drop, Fail, Status

pytestmark = pytest.mark.parametrize("Fake", [Gemini, Bedrock])


@tool
def chart(year: int) -> list:
    """Draw a chart."""
    return [f"Sales of {year}", File(PNG, "image/png")]


@on_asyncio
async def test_a_turn_with_signed_reasoning_a_call_and_an_image(Fake):
    with Fake([Reasoning("Let me see"), Call("chart", {"year": 2026})], "Up.") as fake:
        result = await agent_of(fake.model(), tools=[chart], instructions="Be brief.").generate("Go")
    assert (result.text, results(result.message)[0][0], fake.refused) == ("Up.", "Sales of 2026", [])
    assert (result.usage["input_tokens"], result.usage["output_tokens"]) == (22, 14)
    sent = json.dumps(fake.requests[1].body)
    assert all(piece in sent for piece in ("Let me see", SIGNATURE, "Be brief.", "Draw a chart.", "Sales of 2026"))
    assert sent.replace("-", "+").replace("_", "/").count(ENCODED) == 1


@pytest.mark.parametrize("fault", [Cut(), Drop(), Fail("throttlingException"), Fail("modelStreamErrorException")])
@on_asyncio
async def test_a_cut_reply_is_joined_and_its_call_never_runs(Fake, fault):
    answers = [[Call("chart", {"year": 1}), fault], ["The cat sat down", fault], "The cat sat down and slept."]
    with Fake(*answers) as fake:
        result = await agent_of(fake.model(), tools=[chart]).generate("Go")
    assert (result.text, result.calls, fake.refused) == ("The cat sat down and slept.", [], [])
    assert "Start your message with" in json.dumps(fake.requests[2].body)


@on_asyncio
async def test_any_shape_of_history_is_taken(Fake):
    with Fake() as fake:
        model = fake.model()
        for name, history in HISTORIES.items():
            async with chatting(agent_of(model)) as chat:
                await chat.import_messages([message | {"id": f"m{at}"} for at, message in enumerate(history)])
                assert (await chat.result(await chat.send("Last"))).text == "Hello.", name
    assert fake.refused == []


@on_asyncio
async def test_a_conversation_comes_from_the_other_provider(Fake, tmp_path):
    for Kind in (Bedrock if Fake is Gemini else Gemini, Fake):
        with Kind([Reasoning("Hm"), Call("chart", {"year": 1})], [Reasoning("So"), "Done."]) as fake:
            async with talking(fake.model(), store_in(tmp_path), tools=[chart]) as say:
                assert ((await say("Go")).text, fake.refused) == ("Done.", [])
    assert json.dumps(fake.requests[-1].body).count("Sales of 1") == 2


@on_asyncio
async def test_a_request_that_is_too_long_names_the_window_and_the_chat_goes_on(Fake):
    with Fake(window=1000) as fake:
        model = fake.model()
        _, error = await until_failure(model, ask(user("word " * 1000)))
        async with talking(model) as say:
            assert {(await say("word " * 150)).text for _ in range(8)} == {"Hello."}
    assert (error.refusal, error.window) == ("too-long", 1000)
    assert any("Now write the summary" in json.dumps(request.body) for request in fake.requests)


@pytest.mark.parametrize(("status", "transient"), [(429, True), (503, True), (403, False)])
@on_asyncio
async def test_an_error_is_told_apart_and_reaches_the_operator(Fake, status, transient):
    with Fake(Status(status)) as fake:
        _, error = await until_failure(fake.model())
    assert (error.transient, error.refusal, error.detail.status) == (transient, None, status)
    assert error.detail.message.startswith("It failed for the key") and KEY not in error.detail.message
    assert error.detail.code and error.detail.request_id == ("req-1" if Fake is Bedrock else "")


@on_asyncio
async def test_a_stop_hangs_up(Fake):
    with Fake(["The cat sat", Pause(math.inf)]) as fake:
        async with chatting(agent_of(fake.model())) as chat:
            await chat.send("Go")
            await shown(chat, "The cat sat")
            await chat.stop()
            assert await anyio.to_thread.run_sync(fake.requests[0].hung_up.wait, 20)
