"""The agents that the npm clients talk to. A user's message names the reply that it wants.

A reply stops after each word in `HOLDS` until the scenario creates a file, so that no scenario depends on timing.
"""

import math
import os
from pathlib import Path

import anyio

from perdure.adapters import Agent, ToolContext, tool
from perdure.adapters.hooks import CallSettings
from perdure.adapters.models import Call, ModelError, Pause, ScriptedModel
from perdure.core.model import Reasoning
from perdure.core.policy import Budget

HOLDS = ("first.", "second.", "third.")
FILLER = "after more words than a continuation holds back while it looks for a fresh start of the answer"
THOUGHT = Reasoning("Let me think.")
STORY = [THOUGHT, f"Here is the first. And then, {FILLER}, the second. The end."]
OLD = [Reasoning("An old thought."), "An old first. Never shown."]
NEW = [THOUGHT, "A new second. The end."]


@tool(idempotent=True)
async def weather(city: str) -> dict[str, int]:
    """Read the temperature."""
    return {"degrees": 21}


@tool(needs_approval=True)
async def pay(cents: int) -> dict[str, int]:
    """Pay."""
    return {"paid": cents}


@tool
async def linger() -> None:
    """Never return."""
    await anyio.sleep_forever()


@tool
async def scrape() -> list[dict]:
    """Return keys that JavaScript treats specially."""
    return [{"__proto__": {"page": "one"}}, {"constructor": {"prototype": "two"}}]


@tool
async def note(context: ToolContext) -> None:
    """Add a data part."""
    context.emit({"type": "data-note", "data": "noted"})


WEATHER, PAY, LOCATE = Call("weather", {"city": "Oslo"}), Call("pay", {"cents": 5}), Call("locate", {})


def script(name, turn, again):
    return {
        "hello": ["Hello there."],
        "count": [f"Reply {turn.id}."],
        "next": ["Now the third. Done."],
        "story": [STORY],
        "tool": [[THOUGHT, "Checking. ", WEATHER], STORY],
        "every-part": [[Reasoning("Hm, so."), "Look. ", WEATHER], "Mild."],
        "every-point": [[Reasoning("Hm, so."), "Look here. ", WEATHER], "Mild."],
        "linger": [["Waiting. ", Call("linger", {})]],
        "scrape": [["Scraped. ", Call("scrape", {})], "Done."],
        "note": [["Noting. ", Call("note", {})], ["Locating. ", LOCATE], STORY],
        "mute": [["Checking. ", WEATHER], ""],
        "pay": [["Paying. ", PAY], STORY],
        "locate": [["Locating. ", LOCATE], STORY],
        "pay-and-locate": [["Both. ", PAY, LOCATE], STORY],
        "fail": [["Here is the first. ", ModelError("the provider said no")]],
        "replace": [NEW if again else OLD],
        "stall": [["Checking. ", WEATHER], NEW if again else [OLD[0], "An old start.", Pause(math.inf)]],
    }[name]


class Held:
    """Continues by prefill, except for the replies that are to be replaced."""

    def __init__(self, turn=None):
        self._turn = turn
        self._stalled = False
        self._points = 0
        self.continuation = "prefill"
        if turn and turn.text in ("replace", "stall"):
            self.continuation = "restart"

    async def stream(self, request):
        if self._stalled:
            await self._gate("retry")
        again = self._stalled or self._turn.attempt > 1
        async for event in ScriptedModel(script(request.user_text, self._turn, again)).stream(request):
            self._stalled |= event == "start."
            yield event
            if isinstance(event, str) and event.strip() in HOLDS:
                await self._gate(event.strip(". "))
            elif request.user_text == "every-point" and self._points < 9:
                self._points += 1
                self._file(f"{self._points}.reached").touch()
                await self._gate(self._points)

    def _file(self, name):
        return Path(os.environ["GATES"], f"{self._turn.conversation}.{name}")

    async def _gate(self, name):
        while not self._file(name).exists():
            await anyio.sleep(0.05)


def _agent(name, vocabulary, **settings):
    return Agent(
        name,
        model=Held(),
        tools=[weather, pay, linger, scrape, note],
        vocabulary=vocabulary,
        prepare_call=lambda turn: CallSettings(model=Held(turn)),
        **settings,
    )


IMPATIENT = {"stall_timeout": 2, "budget": Budget(errors=50)}
agents = [
    *(_agent(vocabulary, vocabulary) for vocabulary in ("ai-sdk", "ag-ui")),
    *(_agent(f"impatient-{vocabulary}", vocabulary, **IMPATIENT) for vocabulary in ("ai-sdk", "ag-ui")),
]


def _has_token(access):
    return access.request.headers.get("authorization") == "Bearer token"


guarded = [_agent("guarded", "ai-sdk", authorize=_has_token), _agent("ai-sdk", "ai-sdk")]
