"""Messages to send, and ways to look at what a model streams."""

from contextlib import asynccontextmanager

from perdure.adapters import Agent, Budget, Runtime
from perdure.adapters.models import (
    Checkpoint,
    KeepAlive,
    ModelError,
    ModelRequest,
    Reasoning,
    ReasoningEnd,
    TextEnd,
    ToolCall,
)
from perdure.core.prompt import repair

STEP = {"type": "step-start"}


def message(role, *parts):
    return {"id": "m", "role": role, "parts": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}


def user(*parts):
    return message("user", *parts)


def assistant(*parts):
    return message("assistant", *parts)


def tool(id, state="output-available", **fields):
    output = {"output": f"result of {id}"} if state == "output-available" else {}
    return {"type": "tool-look", "toolCallId": id, "state": state, "input": {"q": 1}, **output, **fields}


def ask(*messages, **options):
    return ModelRequest(repair(messages or [user("Hi")]), **options)


async def collect(model, request=None):
    return [event async for event in model.stream(request or ask()) if event != KeepAlive()]


async def until_failure(model, request=None):
    events = []
    try:
        async for event in model.stream(request or ask()):
            if event != KeepAlive():
                events.append(event)
    except ModelError as error:
        return events, error
    raise AssertionError(f"no failure in {events}")


def flat(events):
    return [inner for event in events for inner in (event.events if isinstance(event, Checkpoint) else [event])]


def only(kind, events):
    return [event for event in flat(events) if isinstance(event, kind)]


def text(events):
    return "".join(only(str, events))


def calls(events):
    return [(call.name, call.arguments) for call in only(ToolCall, events)]


def reasoning_part(events):
    """The part that the core stores for a response's one reasoning block."""
    [end] = only(ReasoningEnd, events)
    thought = "".join(piece.text for piece in only(Reasoning, events))
    return {"type": "reasoning", "state": "done", "text": thought, "providerMetadata": end.data}


def text_part(events):
    """The part that the core stores for a response's one text."""
    data = next((end.data for end in only(TextEnd, events)), None)
    return {"type": "text", "text": text(events), "providerMetadata": data}


def provider_part(call):
    """The part that the core stores for a `ProviderToolCall`."""
    return tool(call.id, input=call.input, output=call.output, providerExecuted=True, callProviderMetadata=call.data)


def agent_of(model, **settings):
    return Agent("test", model=model, **{"budget": Budget(backoff=0.001)} | settings)


@asynccontextmanager
async def talking(model, store="sqlite://", **settings):
    """A function that sends a message in one conversation, and gives the turn's result."""
    agent = agent_of(model, **settings)
    async with Runtime(agent, store) as runtime:
        chat = runtime.chat(agent, "chat")

        async def say(words):
            await chat.send(words)
            return await chat.result()

        yield say


def parts_of(result, *kinds):
    return [part for part in result.message["parts"] if part["type"].startswith(kinds)]
