"""Each framework's own client for each provider, against strict fakes of their APIs."""

import pytest

from perdure.adapters.frameworks.langgraph import langgraph_producer
from perdure.adapters.frameworks.pydantic_ai import pydantic_ai_producer
from perdure.adapters.models import Call, Cut, Finish, Reasoning
from tests.adapters.frameworks.scripted import ask, calls_of, on_asyncio, running
from tests.support import dialects
from tests.support.providers import KEY, Drop, FakeAnthropic, FakeChat, FakeResponses, Status


class Anthropic(FakeAnthropic):
    """The frameworks need a signature in one piece, as the real API sends it, and send content as a string."""

    class dialect(dialects.Messages):
        def reasoning(self, text):
            *thinking, _, _, stop = super().reasoning(text)
            return [*thinking, self._delta("signature_delta", signature=dialects.SIGNATURE), stop]

        @staticmethod
        def flaw(body):
            return dialects.Messages.flaw({"messages": [m for m in body["messages"] if type(m["content"]) is list]})


class Responses(FakeResponses):
    """With the fields of the real API that only the frameworks read."""

    class dialect(dialects.Responses):
        item_id = None

        def _close(self):
            if self.message:
                yield self._event("output_text.done", content_index=0, text="")
            yield from super()._close()

        def _event(self, kind, **fields):
            self.item_id = fields.get("item", {}).get("id", self.item_id)
            if "response" in fields:
                fields["response"] |= {"output": [], "model": "m", "created_at": 1, "object": "response"}
                fields["response"].setdefault("status", kind)
            if kind.startswith("reasoning_summary"):
                fields |= {"summary_index": 0, "part": {"type": "summary_text", "text": ""}}
            return super()._event(kind, item_id=self.item_id, **fields)


def pydantic_ai(fake, tool):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    model, provider = {
        FakeChat: (OpenAIChatModel, OpenAIProvider),
        Responses: (OpenAIResponsesModel, OpenAIProvider),
        Anthropic: (AnthropicModel, AnthropicProvider),
    }[type(fake)]
    return pydantic_ai_producer(
        Agent(model("gpt-5.5", provider=provider(base_url=fake.url, api_key=KEY)), tools=[tool])
    )


def langgraph(fake, tool):
    from langchain.agents import create_agent
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    settings = {"model": "m", "base_url": fake.url, "api_key": KEY}
    if isinstance(fake, Anthropic):
        return langgraph_producer(create_agent(ChatAnthropic(**settings), [tool]))
    model = ChatOpenAI(**settings, use_responses_api=isinstance(fake, Responses))
    return langgraph_producer(create_agent(model, [tool]))


pytestmark = [
    pytest.mark.parametrize("make", [pydantic_ai, langgraph]),
    pytest.mark.parametrize("provider", [FakeChat, Responses, Anthropic]),
]


def charge(cents: int = 100) -> str:
    """Charge a card."""
    return f"charged {cents}"


@pytest.mark.parametrize("fault", [Drop(), Cut()])
@on_asyncio
async def test_a_broken_stream_is_replaced_and_the_provider_takes_the_history(make, provider, fault, tmp_path):
    first = [Reasoning("Hmm."), "Charging. ", Call("charge", {"cents": 5}, "c1")]
    answers = first, ["Half an ", fault], "The whole answer.", "Again."
    with provider(*answers, prefill="refuse") as fake:
        async with running(make(fake, charge), tmp_path) as runtime:
            result = await ask(runtime)
            assert (result.error, result.text) == (None, "Charging. The whole answer.")
            assert [part["output"] for part in calls_of(result.message)] == ["charged 5"]
            assert (await ask(runtime)).text == "Again."


@pytest.mark.parametrize("arguments", ['{"cents": 12', ""])
@on_asyncio
async def test_a_call_that_the_token_limit_cut_does_not_run(make, provider, arguments, tmp_path):
    with provider([Call("charge", arguments, "c1"), Finish("length")], "Sorry.", strict=False) as fake:
        async with running(make(fake, charge), tmp_path) as runtime:
            result = await ask(runtime)
    assert ([part["state"] for part in calls_of(result.message)], result.calls) == (["output-error"], [])


@on_asyncio
async def test_a_refused_key_ends_the_turn_without_the_providers_text(make, provider, tmp_path):
    with provider(Status(401, "bad_key")) as fake:
        async with running(make(fake, charge), tmp_path) as runtime:
            assert (await ask(runtime)).error == "the provider answered HTTP 401 (bad_key)"
    assert len(fake.requests) == 1
