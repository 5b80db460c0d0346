"""Each framework's own client gets the handling of context, and its requests are on record."""

import json

import pytest

from perdure.adapters.models import Call
from perdure.core.model import File
from tests.adapters.frameworks import clients
from tests.adapters.frameworks.scripted import ask, calls_of, on_asyncio, running
from tests.support.strict import Groq, OpenAIChatApi, tokens_in

pytestmark = pytest.mark.parametrize("make", clients.ALL)


class Chat(OpenAIChatApi):
    """As the real API does, it takes a call whose content is null or left out."""

    def check(self, body):
        messages = [message | {"content": message.get("content") or ""} for message in body["messages"]]
        super().check(body | {"messages": messages})


def look() -> str:
    """Look."""
    return "Seen."


def outcomes(result):
    return [request.outcome for request in result.requests if request.purpose == "step"]


@on_asyncio
async def test_each_request_is_on_record_with_its_usage(make, tmp_path):
    with Chat([Call("look", {}, "c1")], "Done.") as fake:
        async with running(make(fake, look), tmp_path) as runtime:
            result = await ask(runtime)
    sent = [tokens_in(request.body) for request in fake.requests]
    assert [(request.usage["input_tokens"], request.estimated) for request in result.requests] == [
        (tokens, False) for tokens in sent
    ]
    assert (len(sent), result.usage["input_tokens"]) == (2, sum(sent))


@on_asyncio
async def test_no_request_is_sent_past_the_turns_limit_of_tokens(make, tmp_path):
    with Chat([Call("look", {}, "c1")], "Done.") as fake:
        async with running(make(fake, look), tmp_path, max_turn_tokens=5) as runtime:
            assert (await ask(runtime)).error == "The turn reached its limit of 5 tokens."
    assert len(fake.requests) == 1


@on_asyncio
async def test_a_history_that_is_too_long_is_answered(make, tmp_path):
    with Chat("Fine.", window=1500) as fake:
        async with running(make(fake, look), tmp_path) as runtime:
            results = [await ask(runtime, f"Message {number}. " + "word " * 250) for number in range(7)]
            assert len(await runtime.chat("a", "c").messages()) == 14
    assert [result.text for result in results] == ["Fine."] * 7
    assert fake.refused == ["too long"]
    purposes = {request.purpose for result in results for request in result.requests}
    assert ("summary" in purposes) == (make is clients.pydantic_ai)


@on_asyncio
async def test_a_result_that_is_too_long_is_shortened_between_two_steps(make, tmp_path):
    runs = []

    def read() -> str:
        """Read."""
        runs.append(1)
        return "word " * 5000

    with Chat([Call("read", {}, "c1")], "Done.", window=1500) as fake:
        async with running(make(fake, read), tmp_path) as runtime:
            result = await ask(runtime)
    assert (result.text, runs, outcomes(result)) == ("Done.", [1], ["completed", "refused", "completed"])
    assert calls_of(result.message)[0]["output"] == "word " * 5000


@on_asyncio
async def test_a_result_that_is_refused_is_left_out_between_two_steps(make, tmp_path):
    def read() -> dict:
        """Read."""
        return {"text": "BAD"}

    with Chat([Call("read", {}, "c1")], "Done.", refuses=["BAD"]) as fake:
        async with running(make(fake, read), tmp_path) as runtime:
            results = [await ask(runtime), await ask(runtime)]
    assert [(result.text, len(result.calls)) for result in results] == [("Done.", 1), ("Done.", 0)]


@pytest.mark.parametrize("media_type", ["image/png", "video/mp4"])
@on_asyncio
async def test_the_message_after_a_refused_attachment_is_answered(make, media_type, tmp_path):
    message = {"role": "user", "parts": [{"type": "text", "text": "Look"}, File(b"hello", media_type)]}
    with Groq("Fine.") as fake:
        async with running(make(fake, look), tmp_path) as runtime:
            refused = await ask(runtime, message)
            assert (refused.outcome, media_type in refused.error) == ("failed", True)
            assert (await ask(runtime)).text == "Fine."


@pytest.mark.parametrize("form", ["ours", "theirs"])
@on_asyncio
async def test_an_image_that_a_tool_returns_goes_as_an_image_in_this_turn_and_the_next(make, form, tmp_path):
    def shoot():
        """Take a picture."""
        return File(b"hello", "image/png") if form == "ours" else clients.IMAGE_OF[make]()

    with clients.Responses([Call("shoot", {}, "c1")], "Nice.") as fake:
        async with running(make(fake, shoot), tmp_path) as runtime:
            first = await ask(runtime)
            assert (first.text, (await ask(runtime)).text) == ("Nice.", "Nice.")
    assert json.dumps(File(b"hello", "image/png")) in json.dumps(calls_of(first.message)[0]["output"])
    for request in fake.requests[1:]:
        sent = json.dumps(request.body)
        assert (sent.count("aGVsbG8="), sent.count('"image_url": "data:image/png;base64,aGVsbG8="')) == (1, 1)
