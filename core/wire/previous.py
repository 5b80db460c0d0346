"""Which stored message a client's history ends in, before the one that it sends. That tells which branch it shows."""

import re
from typing import Any

from msgspec import Raw

from perdure.core.policy import MAX_ID_LENGTH
from perdure.core.text import Json
from perdure.core.wire.checks import parse

_PART_OF_A_REPLY = re.compile("([0-9a-f]{24})-")


def id_of(message: Json) -> str | None:
    id = message.get("id")
    return id if isinstance(id, str) and len(id) <= MAX_ID_LENGTH else None


def last_in_ag_ui(messages: list[Raw]) -> str | None:
    """One reply is many AG-UI messages, whose ids begin with its own."""
    for raw in reversed(messages):
        message = parse(raw, dict[str, Any], "message")
        id = id_of(message)
        if message.get("role") == "user":
            return id
        if message.get("role") == "assistant":
            part = _PART_OF_A_REPLY.match(id or "")
            return part[1] if part else id
    return None
