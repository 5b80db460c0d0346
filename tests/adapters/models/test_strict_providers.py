"""Histories of every shape, against fakes that each enforce one provider's rules."""

import base64
import json
import math
from contextlib import ExitStack

import pytest

from perdure.adapters import Runtime
from perdure.adapters import tool as as_tool
from perdure.adapters.models import Call, File, ModelError, Pause, Reasoning
from tests.adapters.models.talk import STEP, agent_of, ask, assistant, collect, message, talking, text, tool, user
from tests.adapters.scenes import eventually, results, store_in
from tests.support.providers import FakeAnthropic, Status
from tests.support.strict import STRICT, Claude, Groq, Mistral, OpenAIChatApi, OpenAIResponsesApi, Vllm

PNG = b"\x89PNG\r\n\x1a\n" + b"pixels" * 20
ENCODED = base64.b64encode(PNG).decode()
SEEING = [Fake for Fake in STRICT if "image_url" in getattr(Fake, "takes", ["image_url"])]


def file(media_type, url=None):
    return {"type": "file", "mediaType": media_type, "url": url or f"data:{media_type};base64,AAAA"}


@as_tool(idempotent=True)
def look() -> str:
    """Look."""
    return "seen"


HISTORIES = {
    "two questions in a row": [user("One")],
    "a turn that ended in a result": [user("One"), assistant(tool("a"))],
    "two replies in a row": [user("One"), assistant("A", STEP, "B"), assistant("C", tool("a"), "D")],
    "a greeting first": [assistant("Welcome!")],
    "a call first": [assistant(tool("a"))],
    "a late system message": [user("One"), assistant(tool("a")), message("system", "Be kind.")],
    "ids of other providers": [user("One"), assistant(tool("functions.look:0"), tool("x" * 70), tool("toolu_1"), "A")],
    "a reply that is only a file": [user("Draw"), assistant(file("image/png"))],
    "a reply that is only a provider's call": [user("One"), assistant(tool("s", providerExecuted=True))],
    "files that no model reads": [user(file("application/zip"), file("image/heic"), file("image/png", "s3://a/b"))],
    "a blank part": [user(" ", "One"), assistant("\n", "A")],
}


@pytest.mark.parametrize("Fake", STRICT)
async def test_the_next_message_is_answered_after_any_shape_of_history(Fake):
    with Fake() as fake:
        model = fake.model()
        for name, history in HISTORIES.items():
            assert text(await collect(model, ask(*history, user("Last"), instructions="Be brief."))) == "Hello.", name
            assert fake.requests[-1].turns[-1][1].endswith("Last"), name


async def test_a_stop_before_the_first_token_does_not_break_a_template_that_needs_alternating_roles():
    with Vllm([Pause(math.inf)], "Hello.") as fake:
        agent = agent_of(fake.model())
        async with Runtime(agent, "sqlite://") as runtime:
            chat = runtime.chat(agent, "chat")
            await chat.send("One")
            await eventually(lambda: fake.requests)
            await chat.stop()
            await chat.send("Two")
            assert (await chat.result()).text == "Hello."
    assert (fake.requests[-1].turns, fake.refused) == ([("user", "One\n\nTwo")], [])


async def test_mistral_answers_after_a_turn_that_ended_just_after_a_result():
    with Mistral(Call("look"), Status(401), "Hello.") as fake:
        async with talking(fake.model(), tools=[look]) as say:
            assert (await say("One")).outcome == "failed"
            assert (await say("Two")).text == "Hello."
    assert ("tool", "seen") in fake.requests[-1].turns and not fake.refused


@pytest.mark.parametrize("vocabulary", ["ai-sdk", "ag-ui"])
async def test_one_conversation_goes_from_provider_to_provider(vocabulary, tmp_path):
    """Each API is visited twice under different models, which do not know each other's signatures."""
    with ExitStack() as stack:
        for number, Fake in enumerate([*STRICT, Claude, OpenAIResponsesApi, Groq, Mistral]):
            fake = stack.enter_context(Fake([Reasoning("Hm"), Call("look")], [Reasoning("So"), "Done."]))
            model = fake.model(f"{fake.name}-{number}")
            async with talking(model, store_in(tmp_path), tools=[look], vocabulary=vocabulary) as say:
                assert ((await say("Go")).text, fake.refused) == ("Done.", [])
    assert json.dumps(fake.requests[-1].body).count("seen") == number + 1


@pytest.mark.parametrize("Fake", STRICT)
async def test_a_provider_takes_over_between_two_steps(Fake):
    with Fake() as fake:
        assert text(await collect(fake.model(), ask(user("Go"), assistant(tool("toolu_01"))))) == "Hello."


@pytest.mark.parametrize("Fake", [OpenAIChatApi, OpenAIResponsesApi, Claude])
@pytest.mark.parametrize("part", [file("application/zip"), file("image/png", "s3://a/b"), file("image/png", "data:,")])
async def test_a_file_that_cannot_be_sent_fails_its_own_turn_and_no_later_one(Fake, part):
    with Fake() as fake:
        model = fake.model()
        with pytest.raises(ModelError, match=part["mediaType"]) as failure:
            await collect(model, ask(user("Read this", part)))
        assert (failure.value.transient, failure.value.refusal, fake.requests) == (False, None, [])
        await collect(model, ask(user("Read this", part), user("Never mind")))
    assert "cannot read it" in str(fake.requests[0].turns)


async def test_an_image_goes_as_the_type_that_it_is():
    with FakeAnthropic() as fake:
        await collect(fake.model(), ask(user(file("image/jpeg", f"data:image/jpeg;base64,{ENCODED}"))))
    assert fake.requests[0].body["messages"][0]["content"][0]["source"]["media_type"] == "image/png"


def objects_in(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [value] * isinstance(value, dict) + [found for item in inner for found in objects_in(item)]


@pytest.mark.parametrize(("Fake", "vocabulary"), list(zip(SEEING, ["ai-sdk", "ag-ui", "pi"] * 2, strict=True)))
async def test_a_tools_image_goes_to_the_model_as_an_image(Fake, vocabulary):
    output = {"title": "Sales", "files": [File(PNG, "image/png", "chart.png"), File(b"a,b", "text/csv")]}
    with Fake([Call("chart"), Call("look")], "Nice.") as fake:
        tools = [as_tool(name="chart")(lambda: output), look]
        async with talking(fake.model(), tools=tools, vocabulary=vocabulary) as say:
            assert results((await say("Chart it")).message) == [output, "seen"]
            await say("Thanks")
    for request in fake.requests[1:]:
        sent = json.dumps(request.body)
        [image] = [
            item for item in objects_in(request.body) if item.get("type") in ("image", "image_url", "input_image")
        ]
        assert ENCODED in str(image) and sent.count(ENCODED) == 1
        assert "Sales" in sent and "chart.png" in sent and "a,b" in sent
    assert not fake.refused


async def test_a_link_in_a_tools_output_stays_text():
    output = [file("image/png", "https://example.invalid/a.png"), "data:"]
    with Claude() as fake:
        await collect(fake.model(), ask(user("Go"), assistant(tool("a", output=output))))
    assert json.loads(fake.requests[0].body["messages"][-1]["content"][0]["content"]) == output


@pytest.mark.parametrize(("arguments", "complaint"), [(("a.png", "image/png"), "bytes"), ((PNG, "png"), "media type")])
def test_a_wrong_file_is_named(arguments, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        File(*arguments)
