"""The probe's agent in its other forms. `WIDE_SOURCE`, `WIDE_VOCABULARY` and `WIDE_PROVIDER` choose one."""

import json
import os

from benchmarks.probe_agent import ProbeModel, tokens
from perdure.adapters import Agent, App, tool
from perdure.adapters.models import Anthropic, Call, ModelRequest, OpenAIChat, OpenAIResponses, ScriptedModel
from perdure.core.wire.checks import text_message

SOURCE = os.environ.get("WIDE_SOURCE", "scripted")
VOCABULARY = os.environ.get("WIDE_VOCABULARY", "ai-sdk")
PROVIDER = os.environ.get("WIDE_PROVIDER", "")


async def words(script: str):
    """The tokens that a script asks for, at its rate."""
    async for event in ProbeModel().stream(ModelRequest([text_message("script", script)])):
        if isinstance(event, str):
            yield event


@tool
async def fill(size: int) -> str:
    """Return a result of this size."""
    return "x" * size


def many_calls(request: ModelRequest):
    script = json.loads(request.user_text)
    if "calls" in script and not request.reply:
        return [Call("fill", {"size": script["bytes"]})] * script["calls"]
    return tokens(script["tokens"])


async def chunks(turn):
    yield {"type": "text-start", "id": "t"}
    async for word in words(turn.text):
        yield {"type": "text-delta", "id": "t", "delta": word}


def pydantic_ai():
    import pydantic_ai
    from pydantic_ai.models.function import FunctionModel

    from perdure.adapters.frameworks.pydantic_ai import pydantic_ai_producer

    model = FunctionModel(stream_function=lambda messages, _: words(messages[-1].parts[-1].content))
    return pydantic_ai_producer(pydantic_ai.Agent(model))


def langgraph():
    from langchain.agents import create_agent
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessageChunk
    from langchain_core.outputs import ChatGenerationChunk

    from perdure.adapters.frameworks.langgraph import langgraph_producer

    class Words(BaseChatModel):
        _llm_type = "words"

        def _generate(self, *args, **kwargs):
            raise NotImplementedError("this model only streams")

        async def _astream(self, messages, *args, **kwargs):
            async for word in words(messages[-1].text):
                yield ChatGenerationChunk(message=AIMessageChunk(word))

    return langgraph_producer(create_agent(Words()))


SOURCES = {
    "scripted": lambda: {"model": ProbeModel()},
    "calls": lambda: {"model": ScriptedModel(many_calls), "tools": [fill]},
    "OpenAIChat": lambda: {"model": OpenAIChat("m", base_url=f"{PROVIDER}/v1", api_key="none")},
    "OpenAIResponses": lambda: {"model": OpenAIResponses("m", base_url=f"{PROVIDER}/v1", api_key="none")},
    "Anthropic": lambda: {"model": Anthropic("m", base_url=PROVIDER, api_key="none")},
    "producer": lambda: {"producer": chunks},
    "Pydantic AI": lambda: {"producer": pydantic_ai()},
    "LangGraph": lambda: {"producer": langgraph()},
}

agent = Agent("chat", vocabulary=VOCABULARY, **SOURCES[SOURCE]())


def asgi() -> App:
    return App(agent, os.environ["WIDE_STORE"])
