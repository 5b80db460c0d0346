"""The agents of `long_turns.mjs`, which can be steered and have sub-agents. Scenarios let them go on with files."""

import os
from pathlib import Path

import anyio

from perdure.adapters import Agent, ToolContext, tool
from perdure.adapters.models import Call, ScriptedModel
from perdure.core.prompt import text_of


async def gate(conversation, name):
    while not Path(os.environ["GATES"], f"{conversation}.{name}").exists():
        await anyio.sleep(0.05)


@tool(idempotent=True)
async def search(context: ToolContext) -> str:
    """Return once the scenario says so."""
    await gate(context.conversation, "search")
    return "found"


@tool(needs_approval=True)
async def pay(chat: str) -> str:
    """Leave a line in a file for each payment."""
    with Path(os.environ["GATES"], f"{chat}.payments").open("a") as payments:
        payments.write("paid\n")
    return "paid"


class Reader:
    """Its task is the name of the conversation at the top."""

    continuation = "prefill"

    async def stream(self, request):
        async for event in ScriptedModel("Owls hunt first. Bats hunt second. Both fly.").stream(request):
            yield event
            if isinstance(event, str) and event.strip() in ("first.", "second."):
                await gate(request.user_text, event.strip(". "))


def calls_in(request):
    return [part for message in request.reply for part in message["parts"] if "toolCallId" in part]


def paying(request):
    calls = calls_in(request)
    return f"It is {calls[0].get('output', 'refused')}." if calls else Call("pay", {"chat": request.user_text})


def managing(request):
    calls = calls_in(request)
    return calls[0]["output"] if calls else Call("payer", {"task": request.user_text})


def chatting(request):
    """A message is "search", the name of a child and its task, or anything else, which gets a list of the dialogue."""
    name, _, task = request.user_text.partition(" ")
    calls = calls_in(request)
    if name == "search":
        return "Not steered." if calls else ["Searching. ", Call("search")]
    if task:
        return f"Told: {[call['output'] for call in calls]}" if calls else ["Asking. ", Call(name, {"task": task})]
    return f"Read: {'|'.join(text_of(message).strip() for message in request.messages)}"


reader = Agent("reader", model=Reader())
payer = Agent("payer", model=ScriptedModel(paying), tools=[pay])
manager = Agent("manager", model=ScriptedModel(managing), tools=[payer.as_tool("Pay.")])
TOOLS = [search, *(child.as_tool("Help.") for child in (reader, payer, manager))]
agents = [
    Agent(vocabulary, model=ScriptedModel(chatting), tools=TOOLS, vocabulary=vocabulary, overlap="steer")
    for vocabulary in ("ai-sdk", "ag-ui")
]
