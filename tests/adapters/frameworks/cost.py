"""CPU per token of each framework, alone and in a stored turn: `python -m tests.adapters.frameworks.cost`."""

import asyncio
import tempfile
import time

from perdure.adapters.frameworks.langgraph import langgraph_producer
from perdure.adapters.frameworks.pydantic_ai import pydantic_ai_producer
from tests.adapters.frameworks.scripted import ask, langgraph_agent, pydantic_ai_agent, running

TOKENS = 10_000
TEXT = "word " * TOKENS


async def stored(producer):
    with tempfile.TemporaryDirectory() as folder:
        async with running(producer, folder) as runtime:
            assert (await ask(runtime)).text == TEXT


async def drain(events):
    async for _ in events:
        pass


async def microseconds(work):
    start = time.process_time()
    await work()
    return (time.process_time() - start) / TOKENS * 1e6


async def main():
    agent, graph = pydantic_ai_agent(lambda seen: [TEXT]), langgraph_agent(lambda seen: [TEXT])
    cases = {
        "Pydantic AI alone": lambda: agent.run("hi", event_stream_handler=lambda _, events: drain(events)),
        "Pydantic AI, stored": lambda: stored(pydantic_ai_producer(agent)),
        "LangGraph alone": lambda: drain(graph.astream({"messages": [("user", "hi")]}, stream_mode="messages")),
        "LangGraph, stored": lambda: stored(langgraph_producer(graph)),
    }
    for name, work in cases.items():
        print(f"{name}: {min([await microseconds(work) for _ in range(3)]):.0f} µs a token")


if __name__ == "__main__":
    asyncio.run(main())
