"""An app written as most are: asyncio, asyncpg and SQLAlchemy. The user's message names the tool to call."""

import asyncio
import contextvars
import os
import sys
import threading
from contextlib import asynccontextmanager
from types import SimpleNamespace

import asyncpg
import trio
from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine

from perdure.adapters import Agent, ToolContext, tool
from perdure.adapters.models import Call, Finish, ScriptedModel
from tests.adapters.frameworks import scripted

URL = os.environ["TEST_DATABASE"]
tenant = contextvars.ContextVar("tenant", default="nobody")
opened = SimpleNamespace()


async def note(what):
    await opened.pool.execute("INSERT INTO notes VALUES ($1)", what)


@asynccontextmanager
async def databases():
    opened.engine = create_async_engine(URL.replace("postgresql:", "postgresql+asyncpg:"), pool_size=1, max_overflow=0)
    async with asyncpg.create_pool(URL, min_size=1, max_size=2) as opened.pool:
        await note("opened")
        yield opened
        await note("closed")
    await opened.engine.dispose()


@tool
async def query(context: ToolContext):
    async with context.resources.engine.connect() as connection:
        return [await context.resources.pool.fetchval("SELECT 1"), await connection.scalar(text("SELECT 2"))]


@tool
async def standard_library():
    async with asyncio.TaskGroup() as tasks:
        threaded = tasks.create_task(asyncio.to_thread(str, "thread"))
        slept = tasks.create_task(asyncio.sleep(0.01, "sleep"))
    child = await asyncio.create_subprocess_exec("echo", "child", stdout=asyncio.subprocess.PIPE)
    output, _ = await child.communicate()
    try:
        async with asyncio.timeout(0.01):
            await asyncio.Event().wait()
    except TimeoutError:
        return [threaded.result(), slept.result(), output.decode().strip(), "timeout"]


@tool
async def transaction(context: ToolContext):
    try:
        async with context.resources.engine.begin() as connection:
            await connection.execute(text("INSERT INTO notes VALUES ('uncommitted')"))
            await note("began")
            await connection.execute(text("SELECT pg_sleep(600)"))
    finally:
        await note("cleaned up")


@tool
async def delegate():
    return (await Agent("inner", model=ScriptedModel("From within.")).generate("Hi")).text


@tool
async def exits():
    async def script():
        sys.exit(2)

    await asyncio.create_task(script())


@tool
async def spins():
    await note("spinning")
    while True:
        await asyncio.sleep(0)


@tool
def blocks():
    threading.Event().wait()


@tool
async def on_trio():
    async with trio.open_nursery() as nursery:
        nursery.start_soon(trio.sleep, 0.001)
    return "slept"


@tool
async def whose():
    await asyncio.sleep(0.01)
    return tenant.get()


async def authorize(access):
    return await access.resources.pool.fetchval("SELECT 'ada'")


async def on_turn_end(result):
    await note(f"{result.conversation} {result.outcome} for {result.caller}")


async def producer(turn):
    tenant.set(await turn.resources.pool.fetchval("SELECT $1::text", turn.text))
    yield await turn.run_tool(whose)


class Model:
    continuation = "restart"

    async def stream(self, request):
        yield await opened.pool.fetchval("SELECT 'From the database.'")
        yield Finish("stop")


async def look_up() -> int:
    return await opened.pool.fetchval("SELECT 7")


def calls_the_named_tool(request):
    return "Done." if request.reply else Call(request.user_text)


def looks_up(seen):
    return [f"It is {seen.results[0][1]}."] if seen.results else [Call("look_up", {})]


tools = [query, standard_library, transaction, delegate, exits, spins, blocks, on_trio]
hooks = {"lifespan": databases, "authorize": authorize, "on_turn_end": on_turn_end}
agents = [
    Agent("tools", model=ScriptedModel(calls_the_named_tool), tools=tools, **hooks),
    Agent("producer", producer=producer, **hooks),
    Agent("model", model=Model(), **hooks),
]
trio_agent = Agent("tools", model=ScriptedModel(calls_the_named_tool), tools=tools)
if os.environ.get("TEST_FRAMEWORKS"):
    agents += [
        Agent(each.__name__, producer=each(looks_up, [look_up])) for each in (scripted.pydantic_ai, scripted.langgraph)
    ]


@asynccontextmanager
async def hangs():
    print("opening", flush=True)
    await asyncio.Event().wait()
    yield


hanging = Agent("hanging", model=Model(), lifespan=hangs)
