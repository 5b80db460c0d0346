"""The agent that the probe drives. Like the peer's, its model reads a script from the user's message."""

import json
import re
from functools import cache

import httpx2

from perdure.adapters import Agent, tool
from perdure.adapters.models import Call, ModelRequest, Pause, ScriptedModel


@cache
def tokens(count: int) -> str:
    return "".join(f"w{i} " for i in range(count))


@cache
def client() -> httpx2.AsyncClient:
    return httpx2.AsyncClient(trust_env=False, verify=False, timeout=60)  # the probe's ledger is plain HTTP


@tool
async def effect(report: str) -> str:
    """Tell the probe that the side effect happened."""
    return (await client().get(report, params={"event": "effect"})).text


async def follow_script(request: ModelRequest) -> list[str | Pause] | Call:
    script = json.loads(request.user_text)
    if report := script.get("report"):
        await client().get(report, params={"event": "model", "from": len(re.findall(r"w\d+", request.prefix))})
    results = [part["state"] for message in request.reply for part in message["parts"] if "toolCallId" in part]
    if (
        "tool" in script
        and not any(not script["tool"].get("retry") or state == "output-available" for state in results)
        and len(results) < 3
    ):
        return Call("effect", {"report": report})
    return [tokens(script["tokens"]), Pause(script.get("holdMs", 0) / 1000)]


class ProbeModel:
    continuation = "prefill"

    def stream(self, request: ModelRequest):
        return ScriptedModel(follow_script, rate=json.loads(request.user_text).get("rate") or None).stream(request)


agent = Agent("chat", model=ProbeModel(), tools=[effect])
