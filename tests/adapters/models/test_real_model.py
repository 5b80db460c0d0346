"""The adapters against llama.cpp. The model is tiny and not quite deterministic, so no test pins its words."""

import anyio
import pytest

from perdure.adapters.models import Anthropic, OpenAIChat
from tests.adapters.models.talk import ask, assistant, collect, text, until_failure, user
from tests.support.llama import llama as llama

QUESTION = user("Explain photosynthesis in detail.")


@pytest.fixture(params=[OpenAIChat, Anthropic])
def model(request, llama):
    url = llama.url if request.param is OpenAIChat else llama.origin
    return request.param("smol", base_url=url, continuation="prefill", settings={"temperature": 0, "max_tokens": 24})


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_a_reply_streams_to_its_token_limit(model, backend):
    *tokens, finish = anyio.run(collect, model, ask(QUESTION, instructions="You are a teacher."), backend=backend)
    assert len(tokens) > 15 and all(isinstance(token, str) for token in tokens)
    assert (finish.reason, finish.usage["output_tokens"]) == ("length", 24) and finish.usage["input_tokens"] > 10


async def test_prefill_goes_on_and_does_not_start_over(model):
    prefix = "Count with me: 1, 2, 3, 4, 5, 6,"
    request = ask(user("Count to 20."), assistant(prefix + " "), continuation="prefill", prefix=prefix)
    assert text(await collect(model, request)).startswith(" 7")


async def test_a_prompt_beyond_the_context_is_refused_as_too_long(model):
    _, error = await until_failure(model, ask(user("word " * 5000)))
    assert (error.refusal, error.window, error.transient) == ("too-long", 2048, False)


async def test_an_image_that_the_model_cannot_see_is_refused_as_content(model):
    image = {"type": "file", "mediaType": "image/png", "url": "data:image/png;base64,iVBORw0KGgo="}
    _, error = await until_failure(model, ask(user("What is this?", image)))
    assert (error.refusal, error.transient) == ("content", False)
