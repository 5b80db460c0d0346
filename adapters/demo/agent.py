"""The agent behind the demo page: a shop's assistant with one safe tool and one that must never run twice."""

import anyio

from perdure.adapters.agent import Agent
from perdure.adapters.models import Call, Model, ModelRequest, ScriptedModel
from perdure.adapters.tools import tool

STORY = (
    "Every word you are reading was stored before it was sent to you. That is why the button above can do no harm: "
    "press it now, in the middle of this sentence, and the process that is writing to you will be killed outright, "
    "with no chance to save or tidy anything. A new process will open the same log, find a reply that stops halfway, "
    "and ask the model to go on from the last stored word. This page will reconnect, be offered the stream, and get "
    "a replay followed by the live tail, with nothing missing and nothing said twice.\n\n"
    "You can also reload the page, or open it in a second tab, or close it and come back later. The reply does not "
    "need you to be watching. Kill the server as often as you like, and then try a refund, which shows what happens "
    "to a tool that is cut off while it is moving money."
)


@tool(idempotent=True)
async def look_up_order(order: int) -> dict[str, object]:
    """Read an order."""
    await anyio.sleep(3)
    return {"order": order, "item": "Storm lantern", "cents": 4900, "status": "arrived broken"}


@tool(needs_approval=True)
async def refund(order: int, cents: int) -> dict[str, object]:
    """Pay an order back to the customer's card."""
    await anyio.sleep(5)
    return {"order": order, "refunded_cents": cents}


def _script(request: ModelRequest) -> list[str | Call]:
    asked = request.user_text.lower()
    if "refund" not in asked and "order" not in asked:
        return [STORY]
    calls = [part for message in request.reply for part in message["parts"] if "toolCallId" in part]
    if not calls:
        return [
            "Let me look at that order. Reading is safe to repeat, so a kill now only runs it again.",
            Call("look_up_order", {"order": 1042}),
        ]
    if "refund" not in asked:
        return ["Order 1042 is a storm lantern for $49.00, and it arrived broken. Ask me for a refund if you want one."]
    if len(calls) == 1:
        said = "It arrived broken, so I can refund $49.00. Approve it, then kill the server while the refund runs."
        return [said, Call("refund", {"order": 1042, "cents": 4900})]
    match calls[-1]["state"]:
        case "output-available":
            return ["Done: $49.00 is on its way back to your card, once."]
        case "output-denied":
            return ["Understood. I have not refunded anything."]
        case _:
            return [
                "The server died while the refund was running, so nobody knows whether the money moved. "
                "It has not been run again, and it will not be until you say so. Please check your statement first."
            ]


def demo_agent(model: Model | None) -> Agent:
    if model is None:
        return Agent("demo", model=ScriptedModel(_script, rate=12), tools=[look_up_order, refund])
    return Agent("demo", model=model, instructions="You are a shop's assistant.", tools=[look_up_order, refund])
