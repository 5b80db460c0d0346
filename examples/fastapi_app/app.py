"""A FastAPI app whose Pydantic AI agent survives a kill. `uv run examples/fastapi_app/app.py` starts it."""

import asyncio
import os
from collections.abc import AsyncIterator

import pydantic_ai
import uvicorn
from fastapi import FastAPI, HTTPException
from pydantic import BaseModel
from pydantic_ai.messages import ModelMessage, ToolReturnPart
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, DeltaToolCalls, FunctionModel

from perdure.adapters import Agent, App
from perdure.adapters.frameworks import tool_context
from perdure.adapters.frameworks.pydantic_ai import pydantic_ai_producer


async def stand_in(messages: list[ModelMessage], _: AgentInfo) -> AsyncIterator[str | DeltaToolCalls]:
    """Takes the place of a model, so that the example needs no key."""
    last = messages[-1].parts[-1]
    if not isinstance(last, ToolReturnPart):
        yield {0: DeltaToolCall("look_up_order", '{"order": 1042}')}
    elif last.tool_name == "look_up_order":
        yield {0: DeltaToolCall("refund", '{"order": 1042, "cents": 4900}')}
    else:
        done = "Your lantern arrived broken, so I have refunded $49.00 to your card. It takes three days to show."
        for word in (done if last.outcome == "success" else "The refund did not go through.").split():
            await asyncio.sleep(0.1)
            yield f"{word} "


support = pydantic_ai.Agent(
    os.environ.get("MODEL") or FunctionModel(stream_function=stand_in), instructions="You are a shop's assistant."
)


@support.tool_plain
def look_up_order(order: int) -> dict[str, object]:
    """Read an order."""
    return {"order": order, "item": "Storm lantern", "cents": 4900, "status": "arrived broken"}


@support.tool_plain
def refund(order: int, cents: int) -> str:
    """Pay an order back to the customer's card."""
    print(f"Refunding {cents} cents of order {order} with key {tool_context().idempotency_key}", flush=True)
    return "refunded"


agent = Agent("support", producer=pydantic_ai_producer(support, idempotent=["look_up_order"]))
chat = App(agent, os.environ.get("PERDURE_STORE", "sqlite:///support.db"))
app = FastAPI(lifespan=chat.lifespan)


class Ticket(BaseModel):
    text: str


@app.post("/tickets/{name}")
async def open_ticket(name: str, ticket: Ticket) -> dict[str, str]:
    """Start a turn that needs no client."""
    return {"request": await chat.runtime.chat(agent, name).send(ticket.text)}


@app.get("/tickets/{name}")
async def read_ticket(name: str) -> dict[str, str]:
    """Wait for the latest turn."""
    try:
        result = await chat.runtime.chat(agent, name).result()
    except LookupError:
        raise HTTPException(404, "There is no such ticket.") from None
    return {"outcome": result.outcome, "text": result.text}


app.mount("/chat", chat)

if __name__ == "__main__":
    uvicorn.run(app, port=int(os.environ.get("PORT", "8000")))
