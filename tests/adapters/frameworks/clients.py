"""Each framework's producer on that framework's own client, pointed at a fake of a provider's API."""

from perdure.adapters.frameworks.langgraph import langgraph_producer
from perdure.adapters.frameworks.pydantic_ai import pydantic_ai_producer
from tests.support import dialects
from tests.support.providers import KEY, FakeAnthropic, FakeResponses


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
        Responses: (OpenAIResponsesModel, OpenAIProvider),
        Anthropic: (AnthropicModel, AnthropicProvider),
    }.get(type(fake), (OpenAIChatModel, OpenAIProvider))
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
    model = ChatOpenAI(**settings, use_responses_api=isinstance(fake, Responses), stream_usage=True)
    return langgraph_producer(create_agent(model, [tool]))


def openai_agents(fake, tool):
    import agents
    from openai import AsyncOpenAI

    from perdure.adapters.frameworks.openai_agents import openai_agents_producer

    agents.set_tracing_disabled(True)
    kind = agents.OpenAIResponsesModel if isinstance(fake, Responses) else agents.OpenAIChatCompletionsModel
    model = kind("m", AsyncOpenAI(base_url=fake.url, api_key=KEY))
    settings = agents.ModelSettings(include_usage=True)
    tools = [agents.function_tool(tool, strict_mode=False)]
    return openai_agents_producer(agents.Agent("a", model=model, model_settings=settings, tools=tools))


def pydantic_ai_image():
    from pydantic_ai import BinaryContent

    return BinaryContent(b"hello", media_type="image/png")


IMAGE_OF = {
    pydantic_ai: pydantic_ai_image,
    langgraph: lambda: [{"type": "image", "base64": "aGVsbG8=", "mime_type": "image/png"}],
    openai_agents: lambda: {"type": "image", "image_url": "data:image/png;base64,aGVsbG8="},
}
ALL = list(IMAGE_OF)
