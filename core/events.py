"""What an adapter reports to a conversation. `now` is in Unix seconds and must not run backwards."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from msgspec import Struct, field

from perdure.core.inputs import Input, Report
from perdure.core.log import Mark, Recall, Row
from perdure.core.model import Finish, ProviderDetail, Refusal, Strategy, ToolCall
from perdure.core.state.records import Call, CallKey
from perdure.core.text import Json

Dialect: TypeAlias = Literal["ai-sdk", "ag-ui", "chunks"]
"""How a stream frames its chunks: as one of the two kinds of server-sent events, or not at all."""

Holds: TypeAlias = Literal["request", "message", "unknown"]
"""What a client has of a reply: nothing, as it has just asked; what came before this run; or who knows."""

# The store


class Learned(Struct):
    """Rows that were read from the store. Those already known are passed over."""

    now: float
    rows: Sequence[Row]


class Acquired(Struct):
    """This process is now the conversation's only writer. `rows` completes the log."""

    now: float
    rows: Sequence[Row] = ()
    inbox: Sequence[bytes] = ()


class Posted(Struct):
    """Inputs that other nodes left in the inbox."""

    now: float
    inbox: Sequence[bytes]


class Recalled(Struct):
    """What the store had for a `Recall`."""

    now: float
    recall: Recall
    rows: Sequence[Row]
    marks: Sequence[Mark] = ()


class Committed(Struct):
    now: float
    seq: int


class Fenced(Struct):
    """Another process has the conversation. It forgets all it knew, and must learn the log again from the start."""

    now: float


# The process


class Tick(Struct):
    now: float


class Drain(Struct):
    """Hand the conversation over once its running tools have ended, or with `force` at once."""

    now: float
    force: bool = False
    until: float | None = None
    """If set, the response under way may finish first. This is the time at which `force` will follow."""


class Asked(Struct):
    now: float
    input: Input


# Viewers. The adapter numbers them.


class SocketOpened(Struct):
    now: float
    viewer: int
    caller: Any = None
    vocabulary: str | None = None
    """The vocabulary that the client reads, if it is known."""
    user: str | None = None
    """As on an input. The viewer is closed once the conversation does not admit them."""
    tab: str | None = None
    """The client's own name for itself, if it has one that outlasts a reconnect."""
    limit: int | None = None
    """If set, its lists have only so many of the last messages."""


class FrameReceived(Struct):
    now: float
    viewer: int
    data: str | bytes
    id: str
    """A fresh unique id, for the input that the frame may hold."""


class StreamOpened(Struct):
    """A viewer that follows one run to its end, and sends nothing."""

    now: float
    viewer: int
    dialect: Dialect
    request: str | None
    """The run to follow. With None there is nothing to say, and the stream just ends."""
    holds: Holds = "unknown"
    cursor: str | None = None
    """The id of the last event that it got."""
    alias: str | None = None
    """The client's own name for the run."""
    user: str | None = None
    tab: str | None = None
    """As for a socket. The client that asked for the run goes by its request."""
    may_answer: bool = True
    """If not, it is never given a client tool to run."""


class ViewerLeft(Struct):
    now: float
    viewer: int
    for_good: bool = False
    """Whether the client closed the link itself, and so is no longer at work on a client tool."""


# Attempts


class Prepared(Struct):
    """The attempt's settings are known."""

    now: float
    attempt: str
    continuation: Strategy
    limit: int | None
    model: str = ""


class SaveWanted(Struct):
    """A producer's `Turn.save`."""

    now: float
    attempt: str
    state: object
    ends_step: bool


class KeptAlive(Struct):
    """The provider is still there, though it has nothing to show."""

    now: float
    attempt: str


class RequestBegan(Struct):
    """A producer is about to call a model. It tells its requests apart by `ticket`."""

    now: float
    attempt: str
    ticket: int
    model: str


class RequestEnded(Struct):
    now: float
    attempt: str
    ticket: int
    finish: Finish


class Produced(Struct):
    """Model events, or a producer's chunks: each a dict, a line from `Codec.encode`, or a `str` of plain text."""

    now: float
    attempt: str
    items: Sequence[Any]


class Finished(Struct):
    """The attempt ended well. Each of a model's calls comes with the terms on which it may run."""

    now: float
    attempt: str
    finish: Finish = field(default_factory=Finish)
    calls: Sequence[tuple[ToolCall, Call]] = ()


class Failed(Struct):
    """The attempt ended badly. Clients may be shown `reason`."""

    now: float
    attempt: str
    reason: str
    kind: Literal["transient", "permanent", "misfit"] | Refusal = "transient"
    retry_after: float | None = None
    window: int | None = None
    """The model's context in tokens, if the provider named it."""
    detail: ProviderDetail | None = None


class Summarised(Struct):
    """The answer to `Summarise`."""

    now: float
    attempt: str
    text: str
    finish: Finish = field(default_factory=Finish)


class RecoveryChosen(Struct):
    """The answer to `AskRecovery`. None keeps the turn's own policy."""

    now: float
    question: str
    persist: bool | None = None
    resume: bool = True


# Tools


class EffectWanted(Struct):
    """A producer asks to run a side effect. `call.arguments` is canonical JSON."""

    now: float
    attempt: str
    ticket: int
    call: Call


class InnerCallWanted(Struct):
    """The running call `key` asks to run a step of its own. `call.occurrence` counts its likes in this run."""

    now: float
    key: CallKey
    ticket: int
    call: Call


class ToolEmitted(Struct):
    """A running call adds a source, a file or a data part to the reply."""

    now: float
    key: CallKey
    part: Json


class ToolDeferred(Struct):
    """In place of `ToolEnded`: the result will come as a `Resolve`, or from a `child` that is given `task`."""

    now: float
    key: CallKey
    timeout: float | None = None
    child: str = ""
    task: str = ""
    harmless: bool = False
    trace: str = ""


class Traced(Struct):
    """A turn that had no trace has been given one, by its `traceparent`."""

    now: float
    turn: str
    trace: str


class ToolYielded(Struct):
    now: float
    key: CallKey
    output: Any


class ToolEnded(Struct):
    """Each `RunTool` gets exactly one that is `final`. Before it may come one for a thread that timed out."""

    now: float
    key: CallKey
    report: Report
    final: bool = True


# The outbox


class Delivered(Struct):
    """The answer to `Deliver`. Without `ok`, it is tried again later."""

    now: float
    debt: str
    ok: bool = True


StoreEvent: TypeAlias = Learned | Acquired | Posted | Recalled
ViewerEvent: TypeAlias = SocketOpened | FrameReceived | StreamOpened | ViewerLeft
AttemptEvent: TypeAlias = (
    Prepared
    | Produced
    | KeptAlive
    | Finished
    | Failed
    | Summarised
    | EffectWanted
    | RequestBegan
    | RequestEnded
    | SaveWanted
)
WorkEvent: TypeAlias = (
    RecoveryChosen | InnerCallWanted | ToolEmitted | ToolDeferred | ToolYielded | ToolEnded | Delivered
)
Event: TypeAlias = (
    StoreEvent | Committed | Fenced | Tick | Drain | Asked | Traced | ViewerEvent | AttemptEvent | WorkEvent
)
