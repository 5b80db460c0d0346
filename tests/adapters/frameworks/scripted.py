"""One script and one set of tools, as an agent of either framework.

A script is a function from what the model sees to its response: a list of texts, `Call`s and exceptions.
"""

import asyncio
import functools
import json
import re
from typing import Any

from attrs import define

from perdure.adapters import Agent, Budget, Runtime
from perdure.adapters.models import Call, Pause


@define
class Seen:
    user: list[str]
    results: list[tuple[str, Any]]
    """Since the user's last message: `ok` or `error`, and the content."""
    messages: list[Any]


def on_asyncio(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


def running(producer, tmp_path, **settings):
    agent = Agent("a", producer=producer, budget=Budget(backoff=0.01, errors=3), **settings)
    return Runtime(agent, f"sqlite:///{tmp_path}/chat.db")


async def ask(runtime, text="hi", **options):
    chat = runtime.chat("a", "c")
    return await chat.result(await chat.send(text, **options))


def calls_of(message):
    return [part for part in message["parts"] if "toolCallId" in part]


async def _pieces(response):
    """Words, and (index, id, name, arguments) for each half of a call."""
    for index, item in enumerate(response):
        if isinstance(item, Exception):
            raise item
        if isinstance(item, Pause):
            await asyncio.sleep(item.seconds)
        elif isinstance(item, Call):
            text = item.arguments if isinstance(item.arguments, str) else json.dumps(item.arguments)
            yield index, item.id or f"call_{index}", item.name, text[:3]
            yield index, None, None, text[3:]
        else:
            for word in re.findall(r"\S+\s*", item):
                yield word


def _value(content):
    try:
        return json.loads(content)
    except (TypeError, ValueError):
        return content


def pydantic_ai_agent(script, tools=(), gated=(), **settings):
    import pydantic_ai
    from pydantic_ai.models.function import DeltaToolCall, FunctionModel

    async def stream(messages, _):
        seen = Seen([], [], messages)
        for part in (part for message in messages for part in message.parts):
            if part.part_kind == "user-prompt":
                seen.user.append(part.content)
                seen.results.clear()
            elif part.part_kind == "tool-return":
                seen.results.append(("ok" if part.outcome == "success" else "error", part.content))
        async for piece in _pieces(script(seen)):
            if isinstance(piece, str):
                yield piece
            else:
                yield {piece[0]: DeltaToolCall(piece[2], piece[3], tool_call_id=piece[1])}

    tools = [pydantic_ai.Tool(tool, requires_approval=tool.__name__ in gated) for tool in tools]
    return pydantic_ai.Agent(FunctionModel(stream_function=stream), tools=tools, **settings)


def chat_model(script):
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessageChunk
    from langchain_core.outputs import ChatGenerationChunk

    class Scripted(BaseChatModel):
        @property
        def _llm_type(self):
            return "scripted"

        def bind_tools(self, tools, **_):
            return self

        def _generate(self, *_, **__):
            raise AssertionError("the producer must stream")

        async def _astream(self, messages, *_, **__):
            seen = Seen([], [], messages)
            for message in messages:
                if message.type == "human":
                    seen.user.append(message.content)
                    seen.results.clear()
                elif message.type == "tool":
                    seen.results.append(("ok" if message.status == "success" else "error", _value(message.content)))
            async for piece in _pieces(script(seen)):
                if isinstance(piece, str):
                    yield ChatGenerationChunk(message=AIMessageChunk(piece))
                else:
                    call = dict(zip(("index", "id", "name", "args"), piece, strict=True))
                    yield ChatGenerationChunk(message=AIMessageChunk("", tool_call_chunks=[call]))

    return Scripted()


def langgraph_agent(script, tools=(), gated=(), **settings):
    from langchain.agents import create_agent
    from langchain.agents.middleware import HumanInTheLoopMiddleware
    from langchain_core.tools import tool
    from langgraph.checkpoint.memory import InMemorySaver

    if gated:
        gate = HumanInTheLoopMiddleware(dict.fromkeys(gated, True))
        settings = {"checkpointer": InMemorySaver(), "middleware": [gate]} | settings
    return create_agent(chat_model(script), [tool(description="A tool.")(each) for each in tools], **settings)


def pydantic_ai(script, tools=(), gated=(), **terms):
    from perdure.adapters.frameworks.pydantic_ai import pydantic_ai_producer

    return pydantic_ai_producer(pydantic_ai_agent(script, tools, gated), **terms)


def langgraph(script, tools=(), gated=(), **terms):
    from perdure.adapters.frameworks.langgraph import langgraph_producer

    return langgraph_producer(langgraph_agent(script, tools, gated), **terms)
