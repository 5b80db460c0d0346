"""The agent behind the demo page: a shop's assistant with a safe tool, one that must not run twice, and a sub-agent."""

import anyio

from perdure.adapters.agent import Agent
from perdure.adapters.demo.script import REVIEWS, researcher_script, shop_script
from perdure.adapters.models import Model, ScriptedModel
from perdure.adapters.tools import tool
from perdure.core.policy import Budget

NAME = "demo"
STALL_TIMEOUT = 20.0
BUDGET = Budget(errors=3)
"""Someone is watching, and a wrong `--base-url` is likelier than an outage. So a silent model fails in a minute."""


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


@tool(idempotent=True)
async def read_reviews(product: str) -> str:
    """Read what owners say of a lantern. The shop sells the Harbour and the Fell."""
    await anyio.sleep(2)
    found = [review for name, review in REVIEWS.items() if name.lower() in product.lower()]
    return " ".join(found) or "It has no reviews."


def demo_agent(model: Model | None) -> Agent:
    researcher = Agent(
        "researcher",
        model=model or ScriptedModel(researcher_script, rate=6),
        instructions="You research a shop's products. Answer in two sentences.",
        tools=[read_reviews],
        stall_timeout=STALL_TIMEOUT,
        budget=BUDGET,
    )
    return Agent(
        NAME,
        model=model or ScriptedModel(shop_script, rate=12),
        instructions="You are a shop's assistant.",
        tools=[look_up_order, refund, researcher.as_tool("Have a researcher look into one product.")],
        tool_call_concurrency=2,
        stall_timeout=STALL_TIMEOUT,
        budget=BUDGET,
    )
