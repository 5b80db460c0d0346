"""Which stored message a client's history ends in, before the one that it sends. That tells which branch it shows."""

import re
from typing import TypeAlias

from msgspec import Raw, Struct

from perdure.core.policy import MAX_ID_LENGTH
from perdure.core.wire.checks import parse

_Scalar: TypeAlias = str | float | bool | None
_PART_OF_A_REPLY = re.compile("([0-9a-f]{24})-")


class Glance(Struct):
    """What is read of a message in the history, however large the rest is."""

    id: _Scalar = None
    role: _Scalar = None
    parts: Raw = Raw(b"null")


def glance(message: Raw) -> Glance:
    return parse(message, Glance, "message")


def id_of(message: Glance) -> str | None:
    return message.id if isinstance(message.id, str) and len(message.id) <= MAX_ID_LENGTH else None


def last_in_ag_ui(messages: list[Raw]) -> str | None:
    """One reply is many AG-UI messages, whose ids begin with its own."""
    for message in map(glance, reversed(messages)):
        id = id_of(message)
        if message.role == "user":
            return id
        if message.role == "assistant":
            part = _PART_OF_A_REPLY.match(id or "")
            return part[1] if part else id
    return None
