"""The storage format: the facts that a conversation's log is made of.

A row is one record as JSON. An `Output` row goes on with its chunks, one a line. Times are Unix seconds.

Nodes of neighbouring versions share a store, so the format changes by these rules:

- A tag, a field's name and a field's meaning never change.
- A new field has a default, and an older node may ignore it. A fact that it must not ignore gets a new tag.
- A version that adds to `Checkpointed` raises `CHECKPOINT_VERSION`. That record and `Cleared` must always load, so
  nothing in them has a closed set of values.
- A record that brings messages has them under `message` or `tail`, where an older node finds them whatever its tag.
- What a new kind of debt needs goes into `Owed.payload`, which an older node carries along untouched.
"""

from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from perdure.core.codecs.codec import Outcome
from perdure.core.model import ProviderDetail, Strategy
from perdure.core.text import Json

CHECKPOINT_VERSION = 1

Cause: TypeAlias = Literal["crash", "handover", "error", "stall", "misfit", "refusal"]
"""Why an attempt was cut.

`misfit`: its text did not join the prefix, or the provider refused to continue. `refusal`: the provider did not take
the messages, and may take leaner ones.
"""

Purpose: TypeAlias = Literal["step", "summary", "child"]
RequestOutcome: TypeAlias = Literal["completed", "failed", "refused", "stopped", "cut", "unsent"]

TurnOutcome: TypeAlias = Literal["completed", "stopped", "failed"]

Action: TypeAlias = Literal["step", "continue", "retry"]
"""`step` starts a step for the first time. The others recover one."""


class CallKey(NamedTuple):
    """A call's place in the ledger. Step 0 holds side effects that were asked for, and step -1 relayed calls."""

    turn: str
    step: int
    position: int


Address: TypeAlias = tuple[str, str]
"""An agent's name and a conversation's."""


class Parent(NamedTuple):
    """The call that a sub-agent's turn answers."""

    address: Address
    key: CallKey
    depth: int


class Relay(NamedTuple):
    """The call that a child waits on, and the parent's call of that child."""

    via: CallKey
    id: str


class Stored(Struct, tag_field="is", omit_defaults=True, gc=False):
    """Each kind spells out its tag. Stores hold the tags, so a class can be renamed and its tag never can."""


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
    runner: Literal["server", "client", "producer", "child"] = "server"
    idempotent: bool = False
    reconcilable: bool = False
    has_effect: bool = False
    """For an idempotent call: whether a new call, with another key, would repeat a side effect."""
    approval: str = ""
    """The id of the approval that it needs, if any."""
    invalid: str = ""
    """Why it cannot run, in words that the model can act on."""
    occurrence: int = 0
    """For a producer's side effect: how many with this name and these arguments its attempt had asked for."""
    within: str = ""
    """For an inner step of a tool: that tool's idempotency key."""
    wait_timeout: float | None = None
    relay: Relay | None = None
    inherits: int | None = None
    """If it repeats a call of an earlier answer to the same message: which of the turn's `inherited`."""


class Inherited(NamedTuple):
    name: str
    arguments: str
    result: Result


class Trim(Struct, omit_defaults=True):
    """The messages with numbers from `first` to `last` are sent leaner. `context/trims.py` has the kinds."""

    kind: str
    first: int
    last: int
    limit: int = 0
    """For `shorten`, in characters."""
    parts: int | None = None
    """If set, it covers only so many parts of the last message."""


class Summary(Struct, omit_defaults=True):
    """Stands for a message and all before it, on any branch that has that message."""

    through: int
    text: str
    instructions: list[int] = []
    """The system messages among them, which are still sent."""
    has_gaps: bool = False
    """Whether some of them were left out unsummarised."""
    is_stopgap: bool = False
    """Whether this one lost something that the summary before it had, or could have had."""


class Context(Struct, omit_defaults=True):
    """What the conversation's requests to one model are built with."""

    summaries: list[Summary] = []
    trims: list[Trim] = []
    suspects: list[Trim] = []
    """Trims that may take away more than they must, and so are tried without. See `context.py`."""
    accepted: int = -1
    """The number of the last message in a request that a provider took."""
    measured_size: int = 0
    measured_tokens: int = 0
    """The last request that a provider counted: its size in characters, and its tokens."""
    windows: dict[str, int] = {}
    """For each model whose provider has named it, the size of its context in tokens."""
    model: str = ""
    """Whose it is. Empty for the agent's own model, whatever that is called."""
    others: "list[Context]" = []
    """Those of the other models that the conversation has had, the latest last."""


class Metered(Stored, tag="metered"):
    """A model request is over."""

    number: int
    purpose: Purpose
    model: str
    started_at: float
    at: float
    outcome: RequestOutcome
    usage: dict[str, int] = {}
    estimated: bool = False

    @property
    def is_exact(self) -> bool:
        """Whether it completed with counts that are not our estimate. Only those add up to a turn's `usage`."""
        return self.outcome == "completed" and not self.estimated


class Account(Struct, omit_defaults=True):
    """How a turn ended and for whom, without anything that it said or did."""

    turn: str
    outcome: Outcome
    reason: str = ""
    usage: dict[str, int] = {}
    caller: Any = None
    fields: Json = {}
    requests: list[Metered] = []
    detail: ProviderDetail | None = None


class Details(Struct, omit_defaults=True, frozen=True):
    """Whose conversation it is, and how a list shows it."""

    owner: str | None = None
    title: str | None = None
    metadata: Json = {}


class Receipt(Stored, tag="receipt"):
    """An input was dealt with. `request` names the run that answers it."""

    input: str
    request: str | None = None
    refusal: str | None = None
    """Why it was not taken: `busy`, `full`, `invalid` or `forbidden`."""
    reason: str = ""
    alias: str | None = None
    """The client's own name for that run, if it attached to one that was there already."""


class Submitted(Stored, tag="submitted"):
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
    vocabulary: str = ""
    """The vocabulary that its chunks are in, whatever the agent speaks later. Format 1 did not record it."""
    trace: str = ""
    """The `traceparent` of what asked for it."""
    parent: Parent | None = None
    inherited: list[Inherited] = []
    """For a regenerate: the side effects of the earlier answers."""


class Passed(Stored, tag="passed"):
    """A queued turn will not run. Its message still joins the transcript, in order."""

    turn: str
    at: float
    outcome: Literal["skipped", "stopped"]


class Began(Stored, tag="began"):
    turn: str
    at: float


class Chose(Stored, tag="chose"):
    """The turn's model continues cut text in another way than the agent's own."""

    continuation: Strategy


class Traced(Stored, tag="traced"):
    """The span that the turn's later spans hang under, if nothing that asked for it had one."""

    trace: str


class Requesting(Stored, tag="requesting"):
    """A model request is about to be sent. `number` counts the turn's from 0. A repeat corrects the `model`."""

    number: int
    at: float
    purpose: Purpose
    model: str
    size: int
    """Of its messages, in characters."""
    offset: int
    """Where in the reply its output begins."""


class Switched(Stored, tag="switched"):
    """Requests are now built with this model's `Context`."""

    model: str


class Squeezed(Stored, tag="squeezed"):
    """The step's request must be smaller: all but the current message, within `target` characters."""

    target: int
    windows: dict[str, int] = {}
    is_crowded: bool = False
    """Whether the target is small only because the current message is so large."""


class Trimmed(Stored, tag="trimmed"):
    """With `rung`, these replace the trims of the rung before. Without, they add to those that shorten."""

    trims: list[Trim]
    rung: int = 0
    again: bool = False
    """If set, they are suspects that the request went without, and it was refused."""


class Summarised(Stored, tag="summarised"):
    summary: Summary


class Attempted(Stored, tag="attempted"):
    """The model or producer is about to be called."""

    at: float
    action: Action
    strategy: Strategy | None = None
    kept_chars: int = 0
    """The length of the text that the attempt builds on."""


class Output(Stored, tag="output"):
    """Chunks from `offset` on. A row that packs earlier ones starts before the reply's end."""

    offset: int
    cursor: Json | None = None


class Withdrawn(Stored, tag="withdrawn"):
    """The reply is cut back to `offset`."""

    offset: int


class Saved(Stored, tag="saved"):
    """What a producer wants back on its later attempts. With an `offset`, the reply stands up to there."""

    state: Any
    offset: int | None = None


class Progressed(Stored, tag="progressed"):
    pass


class Interrupted(Stored, tag="interrupted"):
    at: float
    cause: Cause
    reason: str = ""
    retry_after: float | None = None
    """How many seconds the provider asked us to wait."""
    detail: ProviderDetail | None = None


class Planned(Stored, tag="planned"):
    """A step ended in these calls."""

    at: float
    calls: list[Call]
    limit: int | None = None
    usage: dict[str, int] = {}
    """What no `Metered` has. The same holds in `Ended`."""


class EffectRequested(Stored, tag="effectrequested"):
    at: float
    call: Call


class CallStarted(Stored, tag="callstarted"):
    key: CallKey
    at: float
    reconciling: bool = False


class Deferred(Stored, tag="deferred"):
    """The tool has returned with no result. That will come from the outside, or from a `child` of this agent's."""

    key: CallKey
    at: float
    child: str = ""
    harmless: bool = False
    """Whether the child has no side effects, so that its call may be made again."""


class ChildHeard(Stored, tag="childheard"):
    """A child `waits`, or has ended and made these requests. `number` rises with each piece of news from it."""

    key: CallKey
    at: float
    number: int
    waits: bool
    requests: list[Metered] = []


class Relayed(Stored, tag="relayed"):
    at: float
    call: Call


class CallSettled(Stored, tag="callsettled"):
    """A second one for the same call is its late result: it corrects the ledger and leaves the message alone."""

    key: CallKey
    at: float
    result: Result


class Decided(Stored, tag="decided"):
    key: CallKey
    at: float
    approved: bool
    caller: Any = None


class Lent(Stored, tag="lent"):
    """One tab alone is given the run's client calls. No other can borrow them before `until`."""

    tab: str
    since: float
    until: float
    is_stream: bool = False
    """Whether the tab reads a stream, which ends before it runs the calls."""


class Paused(Stored, tag="paused"):
    """The run ends, and the turn waits for a person."""

    at: float
    length: int
    """As in `Ended`."""


class ResumeWanted(Stored, tag="resumewanted"):
    """An answer asked that the turn go on once every call has one."""


class Resumed(Stored, tag="resumed"):
    request: str
    at: float


class Ended(Stored, tag="ended"):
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
    detail: ProviderDetail | None = None


class Rewritten(Stored, tag="rewritten"):
    """The transcript becomes its first `keep` messages, `rejoined` and `tail`. What it loses stays in the tree."""

    at: float
    keep: int
    tail: list[Json] = []
    rejoined: list[tuple[int, int]] = []
    """Messages of a branch that was left, as ranges of their numbers."""
    times: list[float] = []
    """For a `tail` that was copied from another conversation: the time of each message."""

    def time_of(self, slot: int) -> float:
        return self.times[slot] if self.times else self.at


class Described(Stored, tag="described"):
    """These replace the conversation's details."""

    at: float
    details: Details


class Cleared(Stored, tag="cleared"):
    """Every earlier row is deleted. Its receipts live on here, for inputs that are awaited or will be repeated."""

    at: float
    receipts: list[Receipt] = []
    owner: str | None = None
    """The name stays theirs, so that nobody else can take the place of a conversation that their tabs still show."""


class Owed(Stored, tag="owed"):
    """Something must be delivered from the time `due` on, and is tried until a `Done` names it."""

    id: str
    kind: str
    """`turn/outbox.py` has the kinds. A node leaves a kind that it does not know to others."""
    turn: str
    due: float
    tries: int = 0
    account: Account | None = None
    """Set once the turn has been erased: all that is left to deliver."""
    payload: Any = None


class Tried(Stored, tag="tried"):
    """A delivery is about to be tried. Unless it is done by then, the next try is at `due`."""

    id: str
    at: float
    due: float


class Done(Stored, tag="done"):
    id: str
    at: float
    given_up: bool = False


class Checkpointed(Stored, tag="checkpointed"):
    """All that later rows need of earlier ones, so that a load can start here. It stands between two turns."""

    at: float
    version: int
    messages: int
    """How many messages the tree has."""
    branch: list[tuple[int, int]]
    """The transcript, as ranges of message numbers. Each includes its start and not its end."""
    barred: dict[str, int] = {}
    queue: list[tuple[int, Submitted]] = []
    """The turns that have not begun, each with the `seq` of its own row."""
    offshoots: list[tuple[int, int]] = []
    """Each message that does not follow the one before it, with its parent."""
    details: Details = Details()
    context: Context | None = None
    has_children: bool = False
    debts: list[Owed] = []
    receipts: list[Receipt] = []


class Foreign(Struct):
    """Stands for a record that a newer version wrote and this one cannot read. It is never stored."""


TurnRecord: TypeAlias = (
    Chose
    | Traced
    | Requesting
    | Metered
    | Switched
    | Squeezed
    | Trimmed
    | Summarised
    | Attempted
    | Output
    | Withdrawn
    | Progressed
    | Saved
    | Interrupted
    | Planned
    | EffectRequested
    | CallStarted
    | Deferred
    | Relayed
    | Decided
    | Lent
    | Paused
    | ResumeWanted
    | Resumed
    | Ended
)
"""These are about the turn that began last."""

OutboxRecord: TypeAlias = Owed | Tried | Done

Record: TypeAlias = (
    Receipt
    | ChildHeard
    | Submitted
    | Passed
    | Began
    | CallSettled
    | Rewritten
    | Described
    | Cleared
    | Checkpointed
    | TurnRecord
    | OutboxRecord
)

_decode = msgspec.json.Decoder(Record).decode


def parse_row(body: bytes) -> tuple[Record | Foreign, bytes]:
    """A row's record, and the lines of chunks that follow it."""
    record, _, lines = body.partition(b"\n")
    try:
        return _decode(record), lines
    except msgspec.ValidationError:  # sound JSON, with a tag or a value that this version does not have
        return Foreign(), b""
