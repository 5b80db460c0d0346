"""The agent for long turns. A message is `KIND/NAME`, and each kind of errand uses another mechanism."""

import asyncio
import gc
import math
import os
import time
from contextlib import asynccontextmanager, suppress
from functools import cache

import asyncpg

from perdure.adapters import Agent, Refused, Runtime, StoreUnavailable, ToolContext, exactly_once, tool
from perdure.adapters.models import Call, Pause, ScriptedModel
from tests.chaos.agent import RATE, charge
from tests.chaos.errands import DELIVERED, DONE, FOLLOW_UP

TALK = "I am at work on it. "


@cache
def runtime():
    """`perdure serve` has no server code of the app's, so the tools here stand in for it."""
    gc.unfreeze()  # or what was made at start-up is not listed
    return next(found for found in gc.get_objects() if type(found) is Runtime)


async def write_row(connection, context: ToolContext) -> str:
    await connection.execute("INSERT INTO written VALUES ($1, $2)", context.turn, context.call_id)
    await asyncio.sleep(0.3)
    return "written"


write = exactly_once(name="write")(write_row)
write_if_approved = exactly_once(name="write_if_approved", needs_approval=True)(write_row)


@tool(idempotent=True)
async def await_webhook(context: ToolContext):
    with open(os.environ["CHAOS_JOBS"], "a") as jobs:
        jobs.write(f"{context.conversation}\t{context.call_id}\n")
    return context.wait()


@tool(idempotent=True)
async def await_nothing(context: ToolContext):
    return context.wait(timeout=1)


@tool(idempotent=True)
async def remind(text: str, context: ToolContext) -> str:
    chat = runtime().chat(context.agent, context.conversation)
    while True:
        with suppress(StoreUnavailable):
            await chat.send(text, request=context.idempotency_key, at=time.time() + 1.5)
            break
        await asyncio.sleep(0.1)
    await asyncio.sleep(0.3)
    return "set"


async def deliver_webhooks():
    """Every node delivers each of the latest jobs, so most deliveries are repeats."""
    delivered = set()
    while True:
        await asyncio.sleep(1)
        with open(os.environ["CHAOS_JOBS"]) as jobs:
            *whole_lines, _ = jobs.read().split("\n")
        for conversation, call in dict(line.split("\t") for line in whole_lines).items():
            if (conversation, call) not in delivered:
                with suppress(Exception):  # the node or its store is not up, so the next round tries again
                    await _deliver(conversation, call)
                    delivered.add((conversation, call))


async def _deliver(conversation, call):
    with suppress(Refused):
        await runtime().chat("errands", conversation).resolve(call, DELIVERED)


@asynccontextmanager
async def lifespan():
    async with asyncpg.create_pool(os.environ["CHAOS_DATABASE"], min_size=0) as pool:
        webhooks = asyncio.create_task(deliver_webhooks())
        yield pool
        webhooks.cancel()


def has_called(request):
    return any("toolCallId" in part for message in request.reply for part in message["parts"])


def work(request):
    task = request.user_text
    if task.startswith("stop/"):
        return Call("idler", {"task": task})
    if has_called(request):
        return TALK + DONE
    writer = "write_if_approved" if task.endswith("/asks") else "write"
    return [TALK, Call("charge", {"order": task}), Call(writer)]


def manage(request):
    text = request.user_text
    kind, _, _ = text.partition("/")
    if kind == "steering" and not text.endswith(FOLLOW_UP):
        return [TALK, Call("write")]  # until it is steered
    if has_called(request):
        return TALK + DONE
    if text.endswith(FOLLOW_UP):
        return [TALK, Call("charge", {"order": text})]
    calls = {
        "children": [Call("worker", {"task": f"{text}/{role}"}) for role in ("first", "second", "asks")],
        "stop": [Call("worker", {"task": text})],
        "webhook": [Call("await_webhook"), Call("write")],
        "expiry": [Call("await_nothing"), Call("write")],
        "timer": [Call("remind", {"text": text + FOLLOW_UP}), Call("write")],
    }
    return [TALK, *calls[kind]]


idler = Agent("idler", model=ScriptedModel(Pause(math.inf)), stall_timeout=3600)
worker = Agent(
    "worker",
    model=ScriptedModel(work, rate=RATE),
    tools=[charge, write, write_if_approved, idler.as_tool("Never ends.")],
    on_tool_error="continue",
    lifespan=lifespan,
)
agent = Agent(
    "errands",
    model=ScriptedModel(manage, rate=RATE),
    tools=[worker.as_tool("Does a task."), charge, write, await_webhook, await_nothing, remind],
    on_tool_error="continue",
    overlap="steer",
    max_steps=1000,
    lifespan=lifespan,
)
