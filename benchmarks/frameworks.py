"""What a framework's producer adds to the framework's own cost, in CPU for each token.

Run `python -m benchmarks.frameworks [--quick] [SOURCE ...]`.

A scripted model streams the same tokens through the same framework in three ways, all in this process:

- *bare*: the framework's own streaming API is read, and its text thrown away.
- *as text*: that text is yielded by a one-line producer, in a `Runtime` on SQLite with one viewer.
- *producer*: the same, with Perdure's producer for the framework.

*Stored* is the second less the first: the core, the commits and the viewer, which any agent pays for. *Own* is the
third less the second: the recorder, the hooks, and what a turn records, such as its requests and checkpoints.

Paced, a commit holds about one token of each stream. Flat out, one model only yields to the event loop between tokens.
Rounds alternate, and each figure is the least of its rounds. The collector is set as `perdure serve` sets it.
"""

import argparse
import asyncio
import gc
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from functools import partial
from itertools import count
from math import inf
from typing import Any, NamedTuple

from perdure.adapters import Agent, Runtime
from perdure.adapters.collector import collect_seldom

Words = Callable[[], AsyncIterator[str]]


class Load(NamedTuple):
    streams: int
    tokens: int
    """In each reply."""
    rate: float
    """Tokens a second in each stream."""
    rounds: int

    async def words(self) -> AsyncIterator[str]:
        for number in range(self.tokens):
            await asyncio.sleep(1 / self.rate)
            yield f"w{number} "


FULL = (Load(streams=100, tokens=500, rate=50, rounds=3), Load(streams=1, tokens=2000, rate=inf, rounds=15))
QUICK = (Load(streams=30, tokens=200, rate=100, rounds=2), Load(streams=1, tokens=2000, rate=inf, rounds=4))


class Source(NamedTuple):
    bare: Words
    producer: Any


def pydantic_ai(words: Words) -> Source:
    from pydantic_ai import Agent, PartDeltaEvent, PartStartEvent
    from pydantic_ai.models.function import FunctionModel

    from perdure.adapters.frameworks.pydantic_ai import pydantic_ai_producer

    agent = Agent(FunctionModel(stream_function=lambda *_: words()))

    async def bare() -> AsyncIterator[str]:
        async with agent.iter("Hello") as run:  # the cheapest way to its events: no task or queue lies between
            async for node in run:
                if Agent.is_model_request_node(node):
                    async with node.stream(run.ctx) as events:
                        async for event in events:
                            if isinstance(event, PartDeltaEvent):
                                yield event.delta.content_delta
                            elif isinstance(event, PartStartEvent):
                                yield event.part.content

    return Source(bare, pydantic_ai_producer(agent))


def langgraph(words: Words) -> Source:
    from langchain.agents import create_agent
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessageChunk
    from langchain_core.outputs import ChatGenerationChunk

    from perdure.adapters.frameworks.langgraph import langgraph_producer

    class Scripted(BaseChatModel):
        _llm_type = "scripted"

        def _generate(self, *_: Any, **__: Any) -> Any:
            raise NotImplementedError("this model only streams")

        async def _astream(self, *_: Any, **__: Any) -> AsyncIterator[ChatGenerationChunk]:
            async for word in words():
                yield ChatGenerationChunk(message=AIMessageChunk(word))

    graph = create_agent(Scripted())

    async def bare() -> AsyncIterator[str]:
        async for message, _ in graph.astream({"messages": ["Hello"]}, stream_mode="messages"):
            yield message.content

    return Source(bare, langgraph_producer(graph))


def openai_agents(words: Words) -> Source:
    import agents
    from agents.models.chatcmpl_stream_handler import ChatCmplStreamHandler
    from openai.types.chat import ChatCompletionChunk
    from openai.types.responses import Response

    from perdure.adapters.frameworks.openai_agents import openai_agents_producer

    async def chunks() -> AsyncIterator[ChatCompletionChunk]:
        async for word in words():
            choices = [{"index": 0, "delta": {"content": word}}]
            yield ChatCompletionChunk(id="r", choices=choices, created=1, model="m", object="chat.completion.chunk")

    class Scripted(agents.Model):
        async def get_response(self, *_: Any, **__: Any) -> Any:
            raise NotImplementedError("this model only streams")

        def stream_response(self, *_: Any, **__: Any) -> AsyncIterator[Any]:
            fields = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "output": []}
            response = Response(id="r", created_at=1, model="m", object="response", **fields)
            return ChatCmplStreamHandler.handle_stream(response, chunks())

    agents.set_tracing_disabled(True)
    agent = agents.Agent("agent", model=Scripted())

    async def bare() -> AsyncIterator[str]:
        async for event in agents.Runner.run_streamed(agent, "Hello").stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                yield event.data.delta

    return Source(bare, openai_agents_producer(agent))


SOURCES = {"pydantic-ai": pydantic_ai, "langgraph": langgraph, "openai-agents": openai_agents}


async def cost(load: Load, reply: Callable[[], Awaitable[str]]) -> float:
    """Microseconds of CPU for each token. Raises `RuntimeError` unless every reply is whole."""

    async def staggered(stream: int) -> str:
        await asyncio.sleep(stream / load.streams / load.rate)
        return await reply()

    gc.collect()
    start = time.process_time()
    texts = await asyncio.gather(*map(staggered, range(load.streams)))
    seconds = time.process_time() - start
    if set(texts) != {"".join(f"w{number} " for number in range(load.tokens))}:
        raise RuntimeError("a reply is not what the model wrote")
    return seconds * 1e6 / (load.streams * load.tokens)


async def measure(source: Source, load: Load) -> list[float]:
    """The cost bare, as text, and with the producer."""
    conversations = count()
    agents = [Agent("text", producer=lambda turn: source.bare()), Agent("producer", producer=source.producer)]

    async def bare() -> str:
        return "".join([text async for text in source.bare()])

    async def ask(agent: Agent) -> str:
        chat = runtime.chat(agent, str(next(conversations)))
        result = await chat.result(await chat.send("Hello"))
        return result.text

    ways = [bare, *(partial(ask, agent) for agent in agents)]
    with tempfile.TemporaryDirectory() as folder:
        async with Runtime(agents, f"sqlite:///{folder}/chat.db") as runtime:
            await asyncio.gather(*(way() for way in ways))  # what they import and build once is not counted
            gc.freeze()
            rounds = [[await cost(load, way) for way in ways] for _ in range(load.rounds)]
    return [min(costs) for costs in zip(*rounds, strict=True)]


def report(load: Load, names: Iterable[str]) -> None:
    pace = "flat out" if load.rate == inf else f"at {load.rate:g} a second"
    print(f"{load.streams} x {load.tokens} tokens, {pace}. CPU µs a token:")
    print(f"{'source':16}", *(f"{title:>9}" for title in ("bare", "as text", "producer", "stored", "own")))
    for name in names:
        bare, text, producer = asyncio.run(measure(SOURCES[name](load.words), load))
        figures = (bare, text, producer, text - bare, producer - text)
        print(f"{name:16}", *(f"{figure:9.1f}" for figure in figures), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sources", metavar="SOURCE", nargs="*", help=", ".join(SOURCES))
    parser.add_argument("--quick", action="store_true", help="fewer and shorter replies, so a turn's start weighs more")
    arguments = parser.parse_args()
    if set(arguments.sources) - SOURCES.keys():
        parser.error(f"a source is one of {', '.join(SOURCES)}")
    collect_seldom()
    for load in QUICK if arguments.quick else FULL:
        report(load, arguments.sources or SOURCES)


if __name__ == "__main__":
    main()
