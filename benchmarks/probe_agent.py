"""The agent that the probe drives. Like the peer's, its model reads a script from the user's message."""

import json
from functools import cache
from urllib.parse import urlencode, urlsplit

import anyio

from perdure.adapters import Agent, tool
from perdure.adapters.models import Call, ModelRequest, Pause, ScriptedModel
from perdure.core.codecs.draft import is_call

RETRIES = 2


@cache
def tokens(count: int) -> str:
    return "".join(f"w{i} " for i in range(count))


async def tell(report: str, **query: object) -> None:
    """A GET to the probe's ledger. Loading an HTTP client would count toward the time that recovery takes."""
    url = urlsplit(report)
    async with await anyio.connect_tcp(url.hostname, url.port) as stream:
        await stream.send(f"GET {url.path}?{urlencode(query)} HTTP/1.0\r\n\r\n".encode())
        await stream.receive()


@tool
async def effect(report: str) -> str:
    """Have a side effect."""
    await tell(report, event="effect")
    return "ok"


async def follow_script(request: ModelRequest) -> list[str | Pause] | Call:
    script = json.loads(request.user_text)
    report = script.get("report")
    if report:
        await tell(report, event="model", **{"from": len(request.prefix.split())})
    if "tool" in script:
        states = [part["state"] for message in request.reply for part in message["parts"] if is_call(part)]
        tries_again = script["tool"].get("retry") and "output-available" not in states and len(states) <= RETRIES
        if not states or tries_again:
            return Call("effect", {"report": report})
    return [tokens(script["tokens"]), *([Pause(script["holdMs"] / 1000)] if "holdMs" in script else [])]


class ProbeModel:
    continuation = "prefill"

    def stream(self, request: ModelRequest):
        return ScriptedModel(follow_script, rate=json.loads(request.user_text).get("rate") or None).stream(request)


agent = Agent("chat", model=ProbeModel(), tools=[effect])
