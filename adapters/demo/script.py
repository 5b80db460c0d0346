"""What the demo's agents say when there is no real model."""

from perdure.adapters.models import Call, ModelRequest
from perdure.core.text import Json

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

CODE = """\
### A refund that runs at most once

```python
@tool(needs_approval=True)
async def refund(order: int, cents: int) -> dict:
    return await payments.refund(order, cents)

agent = Agent("shop", model=model, tools=[refund])
```

What follows a crash depends on **what was cut off**:

| Cut off | After the restart |
|---|---|
| Text | It goes on from the last stored word |
| A tool with `idempotent=True` | It runs again |
| Any other tool | It is *not* run again, and the model is told |

1. Save the agent in `app.py`.
2. Run `perdure serve app:agent`.
"""

REVIEWS = {
    "Harbour": "Owners praise the brass cage and the thick glass. It is heavy, and none of them reports a breakage.",
    "Fell": "Owners like how little it weighs, but one in five says that the glass cracked within the first month.",
}


def shop_script(request: ModelRequest) -> list[str | Call]:
    asked = request.user_text.lower()
    if "refund" in asked or "order" in asked:
        return _about_an_order(asked, _calls(request))
    if "lantern" in asked:
        return _about_lanterns(_calls(request))
    return [CODE if "code" in asked else STORY]


def researcher_script(request: ModelRequest) -> list[str | Call]:
    product = next(name for name in REVIEWS if name in request.user_text)
    if _calls(request):
        return [REVIEWS[product]]
    return [Call("read_reviews", {"product": product})]


def _calls(request: ModelRequest) -> list[Json]:
    return [part for message in request.reply for part in message["parts"] if "toolCallId" in part]


def _about_lanterns(calls: list[Json]) -> list[str | Call]:
    if calls:
        return ["Take the **Harbour**. It is heavier than the Fell, but its glass does not break."]
    return [
        "I will ask a researcher about each. They have logs of their own, so they survive a kill too.",
        *(Call("researcher", {"task": f"How sturdy is the {name} lantern?"}) for name in REVIEWS),
    ]


def _about_an_order(asked: str, calls: list[Json]) -> list[str | Call]:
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
