"""What a framework's producer adds to the framework's own cost, in CPU for each token.

Run `python -m benchmarks.frameworks [--quick] [SOURCE ...]`.

A scripted model streams the same tokens twice in this process. *Bare*, the framework's own streaming API is read and
its text thrown away. *Through*, the same agent runs as a producer in a `Runtime` on SQLite, with one viewer. *Added* is
the difference, so it covers the producer, the core, the commits, and each turn's start and end.

The source `plain` is an async generator of text with no framework. What is added there, any agent pays for being
stored. *Own* is what a framework's producer adds beyond that.

There are two loads. Paced, a commit holds about one token of each stream. Flat out, one model only yields to the event
loop between tokens, so commits weigh little. Rounds alternate, and each figure is the least of its rounds. The
collector is set as `perdure serve` sets it.
"""

import argparse
import asyncio
import gc
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from itertools import count
from math import inf
from typing import Any, NamedTuple

from perdure.adapters import Agent, Runtime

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


def plain(words: Words) -> Source:
    return Source(words, lambda turn: words())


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


SOURCES = {"plain": plain, "pydantic-ai": pydantic_ai, "langgraph": langgraph, "openai-agents": openai_agents}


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


async def measure(source: Source, load: Load) -> tuple[float, float]:
    """The cost bare, and through Perdure."""
    conversations = count()

    async def bare() -> str:
        return "".join([text async for text in source.bare()])

    async def through() -> str:
        chat = runtime.chat("agent", str(next(conversations)))
        result = await chat.result(await chat.send("Hello"))
        return result.text

    with tempfile.TemporaryDirectory() as folder:
        async with Runtime(Agent("agent", producer=source.producer), f"sqlite:///{folder}/chat.db") as runtime:
            await asyncio.gather(bare(), through())  # what they import and build once is not counted
            gc.freeze()
            rounds = [(await cost(load, bare), await cost(load, through)) for _ in range(load.rounds)]
    return min(bare for bare, _ in rounds), min(through for _, through in rounds)


def report(load: Load, names: Iterable[str]) -> None:
    pace = "flat out" if load.rate == inf else f"at {load.rate:g} a second"
    print(f"{load.streams} streams of {load.tokens} tokens, {pace}. CPU µs a token:")
    print(f"{'source':16}{'bare':>8}{'through':>9}{'added':>8}{'own':>8}")
    added = {}
    for name in names:
        bare, through = asyncio.run(measure(SOURCES[name](load.words), load))
        added[name] = through - bare
        print(f"{name:16}{bare:8.1f}{through:9.1f}{added[name]:8.1f}{added[name] - added['plain']:8.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sources", metavar="SOURCE", nargs="*", help=", ".join(SOURCES))
    parser.add_argument("--quick", action="store_true", help="fewer and shorter replies, so a turn's start weighs more")
    arguments = parser.parse_args()
    if set(arguments.sources) - SOURCES.keys():
        parser.error(f"a source is one of {', '.join(SOURCES)}")
    gc.set_threshold(50_000, 10, 10)
    for load in QUICK if arguments.quick else FULL:
        report(load, dict.fromkeys(["plain", *(arguments.sources or SOURCES)]))


if __name__ == "__main__":
    main()
