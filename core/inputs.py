"""What clients and server code ask of a conversation.

Only the owner acts on an input, so each can travel through the store's inbox. Its `id` makes a repeat harmless.

The owner may be of an older version than the sender. It refuses an input with a tag or a field that it does not know,
since acting on the rest could do something that was not asked. A stop and a late result are taken all the same.
"""

from typing import Any, Literal, TypeAlias

import msgspec
from msgspec import UNSET, Struct, UnsetType

from perdure.core.state.records import Call, CallKey, Metered, Parent, Result, Stored
from perdure.core.text import Json


class _OnBehalf(Stored, kw_only=True):
    user: str | None = None
    """Who asks, if conversations belong to people. It makes a new one theirs, and is refused in anyone else's."""


class _Input(_OnBehalf, forbid_unknown_fields=True):
    id: str


class Answer(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """A person's decision on a call, or a client tool's output. `to` is the call's id or the approval's."""

    to: str
    approved: bool | None = None
    reason: str | None = None
    output: Any = None
    error: str | None = None


class Report(Struct, omit_defaults=True):
    """What became of running a tool.

    `missing`: its `reconcile` function found no result. `refused`: it was not called, for the reason in `error`.
    """

    kind: Literal["ok", "error", "unknown", "timeout", "cancelled", "missing", "refused"]
    output: Any = None
    error: str = ""
    detail: str = ""

    @property
    def is_definite(self) -> bool:
        """Whether the tool ran to its end."""
        return self.kind in ("ok", "error")


class Submit(_Input, tag="submit"):
    """Start a turn, whose id and whose reply's id are `id`."""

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
    vocabulary: str = ""
    """The vocabulary that the asker reads. The node that takes the input fills it in."""
    after: str | None = None
    """The message that comes before this one in the client's copy."""
    at: float | None = None
    """If set, the conversation sends this to itself at that Unix time."""
    parent: Parent | None = None
    trace: str = ""


class Respond(_Input, tag="respond"):
    """Answer pending calls. With `request`, the run that follows goes by that id."""

    answers: list[Answer]
    resume: bool = True
    request: str | None = None
    caller: Any = None
    insist: bool = False
    """Refuse the input if it answers nothing. Clients repeat their answers, so theirs are passed over."""


class Stop(_Input, tag="stop", forbid_unknown_fields=False):
    """Stop one request, or else the turn in progress."""

    request: str | None = None


class Clear(_Input, tag="clear"):
    """Stop every turn, and erase the conversation."""

    disown: bool = False
    """Forget its owner too."""


class Update(_Input, tag="update"):
    """Change the details that are given."""

    owner: str | UnsetType = UNSET
    title: str | UnsetType | None = UNSET
    metadata: Json | UnsetType = UNSET


class Switch(_Input, tag="switch"):
    """Make the newest branch through a message the transcript."""

    message: str
    version: int | None = None
    """Take this version of the message, counted from 1. An edit may keep the id, so an id cannot always say which."""


class Fork(_Input, tag="fork"):
    """Fill an empty conversation with what was copied from another."""

    messages: list[Json]
    times: list[float]
    title: str | None = None
    metadata: Json = {}


class SetMessages(_Input, tag="setmessages"):
    """A client's list. A string is a stored message's id; only a user's message can be given whole."""

    messages: list[str | Json]
    is_partial: bool = False
    """Whether the client holds only the end of the history. What comes before the messages that it lists stays."""


class Import(_Input, tag="import"):
    """Server code's messages, of any role, added to the transcript."""

    messages: list[Json]


class LateResult(_Input, tag="lateresult", forbid_unknown_fields=False):
    """From a process that started a call and then lost the conversation."""

    key: CallKey
    report: Report


class Resolve(_Input, tag="resolve"):
    """Server code's result for a call that its tool has deferred. No client can send this."""

    call: str
    report: Report


class Expire(_Input, tag="expire"):
    """A call's wait has reached its time limit."""

    key: CallKey


class Borrow(_Input, tag="borrow"):
    """A node asks that one of its tabs alone be given a run's client calls, for so many seconds from now."""

    request: str
    tab: str
    seconds: float
    is_stream: bool = False


class ChildNews(_Input, tag="childnews", forbid_unknown_fields=False):
    """From a child: that it waits for `asks` or for the outside, or with `report` that it has ended."""

    key: CallKey
    number: int
    asks: list[Call] = []
    results: dict[str, Result] = {}
    report: Report | None = None
    requests: list[Metered] = []


class Dismiss(_Input, tag="dismiss", forbid_unknown_fields=False):
    """From a parent: stop, or `erase`. It holds even if the `task` comes later."""

    task: str
    erase: bool = False


ClientInput: TypeAlias = Submit | Respond | Stop | Clear | Update | Switch | Fork | SetMessages | Import
Input: TypeAlias = ClientInput | LateResult | Resolve | Expire | Borrow | ChildNews | Dismiss


class Unreadable(Struct):
    """A posted input that a newer version wrote."""

    id: str


def parse_input(body: bytes) -> Input | Unreadable:
    try:
        input: Input = msgspec.json.decode(body, type=Input)
    except msgspec.ValidationError:
        return msgspec.json.decode(body, type=Unreadable)
    return input
