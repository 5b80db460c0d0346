"""What a conversation asks an adapter to do, in order. By the time a command is given, what it rests on is stored."""

from collections.abc import Container, Sequence
from typing import Literal, TypeAlias

from msgspec import Struct

from perdure.core.codecs import Partial
from perdure.core.context.squeeze import SummaryTask
from perdure.core.context.view import View
from perdure.core.inputs import Input
from perdure.core.log import Append, Recall
from perdure.core.model import Strategy
from perdure.core.state.ledger import Entry
from perdure.core.state.records import Account, Action, Address, Call, CallKey, Cause, Receipt, Result, Submitted
from perdure.core.state.turn import Turn
from perdure.core.text import Json


class Route(Struct):
    """This process is not the owner. Claim the conversation and ask again, or post the input to its inbox."""

    input: Input


class Acknowledge(Struct):
    receipt: Receipt


class Release(Struct):
    """The conversation is handed over: give up its lease."""

    leave_for: float = 0.0
    """For this many seconds, claim it again only for an input, so that another node has its chance."""


class WakeAt(Struct):
    """Report a `Tick` at this time. It replaces any earlier request."""

    time: float


class Send(Struct):
    """Each frame is one WebSocket text message, or the next bytes of a stream."""

    viewers: Sequence[int]
    frames: Sequence[bytes]


class Close(Struct):
    """`done` is a clean end. After `restart` the client must see a broken link, so that it comes back."""

    viewer: int
    how: Literal["done", "restart"]


class StartAttempt(Struct):
    """Call the model or producer. Report `Produced` any number of times, then `Finished` or `Failed`."""

    attempt: str
    turn: Submitted
    number: int
    """Counts the turn's attempts from 1, across steps and restarts."""
    action: Action
    history: Sequence[bytes] | None
    """The transcript, each message as JSON, if the policy `reads_history`. A model should be sent `view` instead."""
    reply: Json
    """What stands of the reply, as a message."""
    partial: Partial
    strategy: Strategy | None = None
    """How to continue the cut step, if it is continued."""
    prefix: str = ""
    """The cut step's text."""
    anchor: str = ""
    cursor: Json | None = None
    view: View | None = None
    """The history and the reply as the provider will take them: summarised, shortened or left out as need be."""
    step: int = 1
    saved: Sequence[object] = ()
    """What the producer saved on earlier attempts."""
    first_message: str | None = None
    """For a producer, the id of the transcript's first message."""
    taken_call_ids: Container[str] = ()
    """The ids that a new call may not have, besides those in `reply`."""


class Summarise(Struct):
    """Ask for a summary, and report `Summarised` or `Failed`. `CancelAttempt` stops it."""

    attempt: str
    turn: Submitted
    task: SummaryTask


class CancelAttempt(Struct):
    attempt: str
    abandon: Json | None = None
    """If the provider still works on a response that nobody will read: its cursor."""
    stalled: bool = False


class AskRecovery(Struct):
    """Run the `on_recovery` hook and report `RecoveryChosen`."""

    question: str
    turn: Submitted
    cause: Cause
    interruptions: int
    partial: Partial


class RunTool(Struct):
    """Run the call, or with `reconcile` only look for its result. `ticket` is set for a producer's side effect."""

    key: CallKey
    call: Call
    idempotency_key: str
    turn: Submitted
    reconcile: bool = False
    ticket: int | None = None
    inherited: bool = False
    """Whether another process planned the call. The tool may have changed since: see `terms.objection`."""
    started_before: bool = False


class CancelTool(Struct):
    key: CallKey


class SettleEffect(Struct):
    ticket: int
    result: Result


class Deliver(Struct):
    """Tell the app that a turn has ended, and report `Delivered`. After a failure or a crash this comes again."""

    debt: str
    account: Account
    calls: Sequence[Entry]
    message: bytes | None
    """The reply as JSON. None if it is empty, or if the conversation has been cleared since."""


class Forward(Struct):
    """Have a conversation take an input, and report `Delivered` once it has. With no address, it is this one."""

    debt: str
    input: Input
    to: Address | None


class Erase(Struct):
    """Have the agent erase what it keeps of the conversation, and report `Delivered`."""

    debt: str


class Watch(Struct):
    """Report a child's progress as `ToolYielded`, for as long as `Conversation.watches` this key."""

    key: CallKey
    child: Address


class DeliveryGivenUp(Struct):
    """For logs and metrics."""

    turn: str
    tries: int
    kind: str


class TurnRecovering(Struct):
    """For logs and metrics."""

    turn: str
    cause: Cause


class OutcomeUnknown(Struct):
    """For logs and metrics."""

    key: CallKey
    name: str


class TurnEnded(Struct):
    """For logs and metrics. A crash can lose it, so what must be heard comes as `Deliver`."""

    turn: Turn
    message: bytes | None


Command: TypeAlias = (
    Append
    | Recall
    | Route
    | Acknowledge
    | Release
    | WakeAt
    | Send
    | Close
    | StartAttempt
    | Summarise
    | CancelAttempt
    | AskRecovery
    | RunTool
    | CancelTool
    | SettleEffect
    | Deliver
    | Forward
    | Erase
    | Watch
    | DeliveryGivenUp
    | TurnRecovering
    | OutcomeUnknown
    | TurnEnded
)
