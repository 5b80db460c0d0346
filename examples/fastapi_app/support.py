"""The shop's assistant. With `MODEL` and `OPENAI_API_KEY` set it uses a real model, and otherwise a script."""

import os
import re

from perdure.adapters import Agent, ToolContext, tool
from perdure.adapters.models import Call, ModelRequest, OpenAIResponses, ScriptedModel
from perdure.adapters.models.scripted import Step


@tool(idempotent=True)
def look_up_order(order: int) -> dict[str, object]:
    """Read one of the customer's orders."""
    return {"order": order, "item": "Storm lantern", "cents": 4900, "status": "arrived broken"}


@tool
def refund(order: int, cents: int, context: ToolContext) -> str:
    """Pay an order back to the customer's card."""
    # `caller` is the logged-in user's id, also after a crash. A real shop would check that the order is theirs.
    print(f"Refunding {cents} cents of order {order} to {context.caller}, key {context.idempotency_key}", flush=True)
    return "refunded"


def script(request: ModelRequest) -> Step:
    number = re.search(r"\d{1,9}", request.user_text)
    if number is None:
        return "I am a script that stands in for a model. Tell me the number of an order, and I will look into it."
    calls = [part for message in request.reply for part in message["parts"] if "toolCallId" in part]
    if not calls:
        return Call("look_up_order", {"order": int(number[0])})
    if len(calls) == 1:
        return Call("refund", {"order": int(number[0]), "cents": 4900})
    if calls[-1]["state"] != "output-available":
        return "I could not confirm the refund. Please check your card before you ask again."
    return "Your lantern arrived broken, so I have refunded $49.00 to your card. It takes three days to show."


name = os.environ.get("MODEL")
agent = Agent(
    "support",
    model=OpenAIResponses(name) if name else ScriptedModel(script, rate=12),
    instructions="You are a shop's assistant.",
    tools=[look_up_order, refund],
)
