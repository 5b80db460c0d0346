"""The storage format: the facts that a conversation's log is made of.

A row is one record as JSON. An `Output` row goes on with its chunks, one a line. Times are Unix seconds.
"""

from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from perdure.core.model import Strategy
from perdure.core.text import Json

Cause: TypeAlias = Literal["crash", "handover", "error", "stall", "misfit"]
"""Why an attempt was cut. `misfit`: its text did not join the prefix, or the provider refused to continue."""

TurnOutcome: TypeAlias = Literal["completed", "stopped", "failed"]

Action: TypeAlias = Literal["step", "continue", "retry"]
"""`step` starts a step for the first time. The others recover one."""


class CallKey(NamedTuple):
    """A call's place in the ledger. Step 0 holds the side effects that a producer asked for."""

    turn: str
    step: int
    position: int


class Stored(Struct, tag_field="is", tag=str.lower, omit_defaults=True, gc=False):
    pass


class Result(Struct, omit_defaults=True):
    """How a call ended. `error` is for the model and the clients; `detail` is for the operator alone."""

    kind: Literal["ok", "error", "unknown", "denied", "not-run"]
    output: Any = None
    error: str = ""
    detail: str = ""


class Call(Struct, omit_defaults=True):
    id: str
    name: str
    arguments: str
    runner: Literal["server", "client", "producer"] = "server"
    idempotent: bool = False
    reconcilable: bool = False
    approval: str = ""
    """The id of the approval that it needs, if any."""
    invalid: str = ""
    """Why it cannot run, in words that the model can act on."""
    occurrence: int = 0
    """For a producer's side effect: how many with this name and these arguments its attempt had asked for."""


class Receipt(Stored):
    """An input was dealt with. `request` names the run that answers it."""

    input: str
    request: str | None = None
    refusal: Literal["busy", "full", "invalid"] | None = None
    reason: str = ""
    alias: str | None = None
    """The client's own name for that run, if it attached to one that was there already."""


class Submitted(Stored):
    turn: str
    request: str
    at: float
    message: Json | None = None
    fields: Json = {}
    caller: Any = None
    client_tools: list[Json] = []
    persist: bool = True
    concurrency: int | UnsetType | None = UNSET
    """The turn's own `tool_call_concurrency`, if server code gave it one."""


class Passed(Stored):
    """A queued turn will not run. Its message still joins the transcript, in order."""

    turn: str
    at: float
    outcome: Literal["skipped", "stopped"]


class Began(Stored):
    turn: str
    at: float


class Chose(Stored):
    """The turn's model continues in another way than the agent's own."""

    continuation: Strategy


class Attempted(Stored):
    """The model or producer is about to be called."""

    at: float
    action: Action
    strategy: Strategy | None = None
    kept_chars: int = 0
    """The length of the text that the attempt builds on."""
    had_settled_tool: bool = False


class Output(Stored):
    """Chunks from `offset` on. A row that packs earlier ones starts before the reply's end."""

    offset: int
    cursor: Json | None = None


class Withdrawn(Stored):
    """The reply is cut back to `offset`."""

    offset: int


class Progressed(Stored):
    pass


class Interrupted(Stored):
    at: float
    cause: Cause
    reason: str = ""


class Planned(Stored):
    """A step ended in these calls."""

    at: float
    calls: list[Call]
    limit: int | None = None
    usage: dict[str, int] = {}


class EffectRequested(Stored):
    at: float
    call: Call


class CallStarted(Stored):
    key: CallKey
    at: float
    reconciling: bool = False


class CallSettled(Stored):
    """A second one for the same call is its late result: it corrects the ledger and leaves the message alone."""

    key: CallKey
    at: float
    result: Result


class Decided(Stored):
    key: CallKey
    at: float
    approved: bool
    caller: Any = None


class Paused(Stored):
    """The run ends, and the turn waits for a person."""

    at: float
    length: int
    """As in `Ended`."""


class ResumeWanted(Stored):
    """An answer asked that the turn go on once every call has one."""


class Resumed(Stored):
    request: str
    at: float


class Ended(Stored):
    at: float
    outcome: TurnOutcome
    length: int
    """The reply's last offset, which tells whether all its chunks are at hand."""
    message: Raw
    """The reply as a message, or `null` if it is empty."""
    reason: str = ""
    usage: dict[str, int] = {}
    unplanned: list[str] = []
    """The ids of calls in the message that no `Planned` names, such as one that was cut. They too are taken."""


class Rewritten(Stored):
    """The transcript becomes its first `keep` messages and then `tail`. What it loses stays in the log."""

    at: float
    keep: int
    tail: list[Json] = []


class Cleared(Stored):
    """Every earlier row is deleted. Its receipts live on here, for inputs that are awaited or will be repeated."""

    at: float
    receipts: list[Receipt] = []


TurnRecord: TypeAlias = (
    Chose
    | Attempted
    | Output
    | Withdrawn
    | Progressed
    | Interrupted
    | Planned
    | EffectRequested
    | CallStarted
    | Decided
    | Paused
    | ResumeWanted
    | Resumed
    | Ended
)
"""These are about the turn that began last."""

Record: TypeAlias = Receipt | Submitted | Passed | Began | CallSettled | Rewritten | Cleared | TurnRecord

_decode = msgspec.json.Decoder(Record).decode


def parse_row(body: bytes) -> tuple[Record, bytes]:
    """A row's record, and the lines of chunks that follow it."""
    record, _, lines = body.partition(b"\n")
    return _decode(record), lines
