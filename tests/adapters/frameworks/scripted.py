"""One script and one set of tools, as an agent of each framework.

A script is a function from what the model sees to its response: a list of texts, `Call`s and exceptions.
"""

import ast
import asyncio
import functools
import json
import re
from itertools import pairwise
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

        def _should_stream(self, **_):
            return True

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


def openai_agents_agent(script, tools=(), gated=(), name="agent", **settings):
    import agents
    from agents.models.chatcmpl_stream_handler import ChatCmplStreamHandler
    from openai.types.chat import ChatCompletionChunk
    from openai.types.responses import Response

    agents.set_tracing_disabled(True)

    def result(output):
        """The SDK sends a dict as Python writes it, and has no mark for a failure."""
        if output.startswith("Error: ") or "not found" in output:
            return "error", output.removeprefix("Error: ")
        return "ok", ast.literal_eval(output) if output.startswith("{'") else _value(output)

    def leads_to_a_call(item, after):
        """The other frameworks have one message for a text and its call."""
        return item.get("role") == "assistant" and after.get("type") == "function_call"

    async def chunks(items):
        seen = Seen([], [], [item for item, after in pairwise([*items, {}]) if not leads_to_a_call(item, after)])
        for item in items:
            if item.get("role") == "user":
                seen.user.append(item["content"])
                seen.results.clear()
            elif item.get("type") == "function_call_output":
                seen.results.append(result(item["output"]))
        taken = {item.get("call_id") for item in items}
        async for piece in _pieces(script(seen)):
            delta = {"content": piece}
            if not isinstance(piece, str):
                index, id, name, arguments = piece
                id = f"{id}_{len(items)}" if id and id in taken else id  # the SDK takes a reused id for the same call
                delta = {"tool_calls": [{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}]}
            choices = [{"index": 0, "delta": delta}]
            yield ChatCompletionChunk(id="r", choices=choices, created=1, model="m", object="chat.completion.chunk")

    class Scripted(agents.Model):
        async def get_response(self, *_, **__):
            raise AssertionError("the producer must stream")

        def stream_response(self, system_instructions, input, *_, **__):
            fields = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "output": []}
            response = Response(id="r", created_at=1, model="m", object="response", **fields)
            return ChatCmplStreamHandler.handle_stream(response, chunks(input))

    def wrapped(tool):
        return agents.function_tool(tool, strict_mode=False, needs_approval=tool.__name__ in gated)

    tools = [tool if isinstance(tool, agents.FunctionTool) else wrapped(tool) for tool in tools]
    return agents.Agent(name, model=Scripted(), tools=tools, **settings)


def openai_agents(script, tools=(), gated=(), **terms):
    from perdure.adapters.frameworks.openai_agents import openai_agents_producer

    return openai_agents_producer(openai_agents_agent(script, tools, gated), **terms)


def pydantic_ai(script, tools=(), gated=(), **terms):
    from perdure.adapters.frameworks.pydantic_ai import pydantic_ai_producer

    return pydantic_ai_producer(pydantic_ai_agent(script, tools, gated), **terms)


def langgraph(script, tools=(), gated=(), **terms):
    from perdure.adapters.frameworks.langgraph import langgraph_producer

    return langgraph_producer(langgraph_agent(script, tools, gated), **terms)
