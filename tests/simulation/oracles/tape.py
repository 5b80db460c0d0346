"""The oracles' own reading of a reply: its text, and which calls have a result.

A tape has one mark for each offset. The store's rows and each client's frames are read into tapes separately, so
neither the core's `Reply` nor its fold is trusted.
"""

import re

from perdure.core.codecs.codec import Chunk, Codec, Role
from perdure.core.text import Json

Tape = list[str]
Shown = tuple[str, tuple[str, ...]]
"""A reply's text, and the ids of its settled calls."""

_STEP = "<>"
_TAG = re.compile(r"<([^>]*)>")
_DELTAS = (Role.DELTA, Role.RICH_DELTA)
_SETTLED = ("output-available", "output-error", "output-denied")


class Violation(AssertionError):
    """A guarantee was broken. Its number is 0 for a rule that they rest on."""

    def __init__(self, guarantee: int, what: str) -> None:
        super().__init__(f"guarantee {guarantee}: {what}" if guarantee else what)
        self.guarantee = guarantee


def record(tape: Tape, codec: Codec, chunk: Chunk) -> None:
    role, (kind, id), text = codec.sense(chunk)
    if role in _DELTAS:
        tape += text if kind == "text" else [""] * len(text)
    else:
        tape.append(f"<{id}>" if role is Role.RESULT else _STEP if role is Role.STEP_START else "")


def play(tape: Tape, codec: Codec, chunk: Chunk, turn: str) -> None:
    """Apply a chunk as a client does, including those that take something back."""
    if chunk["type"] == "reset-step":
        while tape and tape[-1] != _STEP:
            tape.pop()
    elif chunk["type"] == "MESSAGES_SNAPSHOT":
        own = [m for m in chunk["messages"] if m["role"] == "assistant" and f"{m['id']}-".startswith(f"{turn}-")]
        calls = {call["id"] for message in own for call in message.get("toolCalls", ())}
        tape[:] = [message.get("content") or "" for message in own]
        tape += [f"<{m['toolCallId']}>" for m in chunk["messages"] if m["role"] == "tool" and m["toolCallId"] in calls]
    else:
        record(tape, codec, chunk)


def shown(tape: Tape) -> Shown:
    pieces = _TAG.split("".join(tape))
    return "".join(pieces[::2]), tuple(sorted(filter(None, pieces[1::2])))


def is_settled(part: Json) -> bool:
    return part.get("state") in _SETTLED and not part.get("preliminary")


def shown_by(message: Json) -> Shown:
    text = "".join([part["text"] for part in message["parts"] if part["type"] == "text"])
    return text, tuple(sorted([part["toolCallId"] for part in message["parts"] if is_settled(part)]))
