"""Pydantic AI's own clients under `PydanticAIModel`, against the fakes of their APIs."""

import functools
import json

import anyio
import pytest

from perdure.adapters import tool
from perdure.adapters.models import Call, Cut, File, Finish, PydanticAIModel, Reasoning, ToolCall
from tests.adapters.frameworks.test_providers import Anthropic, Responses
from tests.adapters.models.talk import agent_of, ask, collect, only, parts_of, talking, text, until_failure, user
from tests.adapters.models.test_anthropic_messages import block
from tests.adapters.models.test_strict_providers import ENCODED, HISTORIES, PNG
from tests.adapters.scenes import results
from tests.support.providers import KEY, Drop, FakeChat, Status
from tests.support.strict import Vllm


class TakesNull:
    """Pydantic AI sends a null content beside calls, as OpenAI allows."""

    def refusal(self, request):
        for message in request.body["messages"]:
            message["content"] = message.get("content") or ""
        return super().refusal(request)


class Chat(TakesNull, FakeChat):
    pass


class Template(TakesNull, Vllm):
    pass


every_api = pytest.mark.parametrize("Fake", [Chat, Responses, Anthropic])


def on_asyncio(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        anyio.run(functools.partial(test, *args, **kwargs))

    return run


def model_for(fake, **options):
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if isinstance(fake, Anthropic):
        native = AnthropicModel("claude-sonnet-4-6", provider=AnthropicProvider(base_url=fake.url, api_key=KEY))
    else:
        kind = OpenAIResponsesModel if isinstance(fake, Responses) else OpenAIChatModel
        native = kind("gpt-5.5", provider=OpenAIProvider(base_url=fake.url, api_key=KEY))
    native.client.max_retries = 0
    return PydanticAIModel(native, **options)


@every_api
@on_asyncio
async def test_a_turn_with_reasoning_a_call_and_an_image(Fake):
    @tool
    def chart(year: int) -> list:
        """Draw a chart."""
        return [f"Sales of {year}", File(PNG, "image/png")]

    with Fake([Reasoning("Let me see"), Call("chart", {"year": 2026})], "Up.") as fake:
        model = model_for(fake, settings={"max_tokens": 77})
        result = await agent_of(model, tools=[chart], instructions="Be brief.").generate("Go")
    assert (result.text, results(result.message)[0][0]) == ("Up.", "Sales of 2026")
    assert (result.usage["input_tokens"], result.usage["output_tokens"], len(fake.requests)) == (22, 14, 2)
    sent = json.dumps(fake.requests[1].body)
    assert all(piece in sent for piece in ("Let me see", "Be brief.", "Draw a chart.", ": 77", '"image', "Sales of"))
    assert sent.count(ENCODED) == 1


@every_api
@pytest.mark.parametrize("fault", [Cut(), Drop()])
@on_asyncio
async def test_a_call_in_a_response_that_was_cut_never_runs(Fake, fault):
    with Fake([Call("pay"), fault], "Never mind.") as fake:
        result = await agent_of(model_for(fake), tools=[tool(name="pay")(lambda: 1)]).generate("Go")
    assert (result.text, result.calls) == ("Never mind.", [])


@on_asyncio
async def test_arguments_that_the_limit_cut_are_not_made_valid():
    with FakeChat([Call("pay", '{"cents": 12'), Finish("length")]) as fake:
        events = await collect(model_for(fake))
    assert (only(ToolCall, events)[0].arguments, events[-1].reason) == ('{"cents": 12', "length")


@on_asyncio
async def test_any_shape_of_history_suits_a_strict_template_and_its_errors_are_understood():
    with Template(window=500) as fake:
        model = model_for(fake)
        for name, history in HISTORIES.items():
            if name != "files that no model reads":
                assert text(await collect(model, ask(*history, user("Last")))) == "Hello.", name
        _, error = await until_failure(model, ask(user("word " * 500)))
    assert (error.refusal, error.window) == ("too-long", 500)


@every_api
@on_asyncio
async def test_an_error_keeps_its_wait_and_loses_the_key(Fake):
    with Fake(Status(429, "rate_limit_error", {"retry-after": "7"})) as fake:
        _, error = await until_failure(model_for(fake))
    assert (error.transient, error.retry_after, error.detail.message) == (
        True,
        7,
        "Free text that quotes the key [key]",
    )


@on_asyncio
async def test_a_providers_search_is_shown_cited_and_sent_back():
    from pydantic_ai.native_tools import WebSearchTool

    use = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
    page = {"url": "https://example.invalid/", "title": "Cats"}
    found = {"type": "web_search_result", **page, "encrypted_content": "secret-page", "page_age": None}
    answer = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": [found]}
    citation = {"type": "web_search_result_location", **page, "cited_text": "Purr", "encrypted_index": "i"}
    cites = {"type": "content_block_delta", "index": 0, "delta": {"type": "citations_delta", "citation": citation}}
    query = {"type": "input_json_delta", "partial_json": '{"query": "cats"}'}
    searched = [*block(use, query), *({**event, "index": 10} for event in block(answer))]
    with Anthropic([*searched, "They purr.", cites], "Bye.") as fake:
        async with talking(model_for(fake, native_tools=[WebSearchTool()])) as say:
            result = await say("Go")
            await say("Thanks")
    [ran], [source] = parts_of(result, "tool-"), parts_of(result, "source-url")
    assert (ran["input"], source["url"], result.calls) == ({"query": "cats"}, page["url"], [])
    sent = fake.requests[1].body["messages"][1]["content"]
    assert [block["type"] for block in sent] == ["server_tool_use", "web_search_tool_result", "text"]


@on_asyncio
async def test_a_model_with_no_provider_behind_it_works_by_name():
    result = await agent_of(PydanticAIModel("test"), tools=[tool(name="look")(lambda: "seen")]).generate("Go")
    assert (results(result.message), result.outcome) == (["seen"], "completed")


def test_something_that_is_no_model_is_named():
    with pytest.raises(TypeError, match="Pydantic AI model or its name"):
        PydanticAIModel(object())
