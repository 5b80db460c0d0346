"""The stored history, in the state in which a framework can take it."""

from collections.abc import Container

from perdure.adapters.hooks import Turn
from perdure.adapters.models.model import ContinuationRefused
from perdure.core.prompt import is_our_call, repair, steps
from perdure.core.text import Json
from perdure.core.turn.merge import anchor_note
from perdure.core.wire.checks import text_message


def history(turn: Turn, unanswered: Container[str] = ()) -> list[Json]:
    """UI messages that end in the user's words or in tool results, with one message for each model response.

    Every call has a result but those in `unanswered`. A framework would run any other again, or send it on as it is.
    """
    if turn.prefix and not turn.anchor:
        raise ContinuationRefused("a framework cannot be given a prefill")
    messages: list[Json] = []
    for message in repair([*turn.messages, turn.reply]):
        if message["role"] != "assistant":
            messages.append(message)
            continue
        for index, step in enumerate(steps(message)):
            calls = [part for part in step if is_our_call(part)]
            calls = [_unanswered(c) if c["toolCallId"] in unanswered else c for c in calls]
            # A provider needs reasoning back only where it led to a call, and may refuse it elsewhere.
            prose = [part for part in step if part["type"] == "text" or (calls and part["type"] == "reasoning")]
            if prose or calls:
                messages.append({"id": f"{message['id']}-{index}", "role": "assistant", "parts": prose + calls})
    if turn.anchor:
        return [*messages, text_message(f"{turn.id}-note", anchor_note(turn.anchor))]
    while messages and messages[-1]["role"] == "assistant" and not is_our_call(messages[-1]["parts"][-1]):
        messages.pop()  # Pydantic AI would take it for the answer, and LangGraph would send it as a prefill
    return messages


def _unanswered(call: Json) -> Json:
    return {name: value for name, value in call.items() if name != "errorText"} | {"state": "input-available"}


def denial(part: Json) -> str:
    reason = part.get("approval", {}).get("reason")
    return f"The user denied this call: {reason}" if reason else "The user denied this call."
