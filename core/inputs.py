"""What clients and server code ask of a conversation.

Only the owner acts on an input, so each can travel through the store's inbox. Its `id` makes a repeat harmless.
"""

from typing import Any, Literal, TypeAlias

from msgspec import UNSET, Struct, UnsetType

from perdure.core.state.records import CallKey, Stored
from perdure.core.text import Json


class Answer(Struct, omit_defaults=True):
    """A person's decision on a call, or a client tool's output. `to` is the call's id or the approval's."""

    to: str
    approved: bool | None = None
    reason: str | None = None
    output: Any = None
    error: str | None = None


class Report(Struct, omit_defaults=True):
    """What became of running a tool. `missing`: its `reconcile` function found no result."""

    kind: Literal["ok", "error", "unknown", "timeout", "cancelled", "missing"]
    output: Any = None
    error: str = ""
    detail: str = ""


class Submit(Stored, tag="submit"):
    """Start a turn, whose id and whose reply's id are `id`."""

    id: str
    request: str
    message: Json | None = None
    """The user's message. A known id with new content is an edit."""
    regenerate_after: str | None = None
    """Answer again from this message on, if the transcript has it."""
    rerun: bool = False
    """For clients with no word for regenerate: a known message is answered again, unless that is under way."""
    answers: list[Answer] = []
    fields: Json = {}
    caller: Any = None
    client_tools: list[Json] = []
    persist: bool | None = None
    concurrency: int | UnsetType | None = UNSET


class Respond(Stored, tag="respond"):
    """Answer pending calls. With `request`, the run that follows goes by that id."""

    id: str
    answers: list[Answer]
    resume: bool = True
    request: str | None = None
    caller: Any = None
    insist: bool = False
    """Refuse the input if it answers nothing. Clients repeat their answers, so theirs are passed over."""


class Stop(Stored, tag="stop"):
    """Stop one request, or else the turn in progress."""

    id: str
    request: str | None = None


class Clear(Stored, tag="clear"):
    id: str


class SetMessages(Stored, tag="setmessages"):
    """A client's list. A string is a stored message's id; only a user's message can be given whole."""

    id: str
    messages: list[str | Json]


class Import(Stored, tag="import"):
    """Server code's messages, of any role, added to the transcript."""

    id: str
    messages: list[Json]


class LateResult(Stored, tag="lateresult"):
    """From a process that started a call and then lost the conversation."""

    id: str
    key: CallKey
    report: Report


Input: TypeAlias = Submit | Respond | Stop | Clear | SetMessages | Import | LateResult
