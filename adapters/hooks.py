"""What an agent's producer and hooks are given, and what they give back."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

from attrs import Factory, frozen
from msgspec import UNSET, UnsetType

from perdure.adapters.mcp.server import Mcp
from perdure.adapters.models.model import Model, ModelError
from perdure.adapters.tools import Tool
from perdure.core.codecs import Codec, Partial
from perdure.core.codecs.codec import Outcome
from perdure.core.codecs.draft import parsed
from perdure.core.commands import StartAttempt
from perdure.core.model import Finish, ProviderDetail
from perdure.core.prompt import outputs_by_call, text_of
from perdure.core.state.ledger import Entry
from perdure.core.state.records import Account, Cause, Metered, Purpose, RequestOutcome
from perdure.core.text import Json, loads

if TYPE_CHECKING:
    from starlette.requests import HTTPConnection

T = TypeVar("T")
R = TypeVar("R")
Hook: TypeAlias = Callable[[T], R | Awaitable[R]]
"""Sync or async. A sync hook runs on the event loop, so it must not block."""
Action: TypeAlias = Literal["connect", "read", "send", "stop", "update", "delete", "list", "usage", "erase", "metrics"]


async def call_hook(hook: Callable[..., R | Awaitable[R]], /, *args: Any, **kwargs: Any) -> R:
    result = hook(*args, **kwargs)
    return await result if inspect.isawaitable(result) else result


def _parsed(bodies: Iterable[bytes]) -> list[Json]:
    messages: list[Json] = loads(b"[%b]" % b",".join(bodies))
    return messages


class Turn:
    """The turn that a producer or `prepare_call` is called for, as this attempt finds it."""

    def __init__(
        self,
        agent: str,
        conversation: str,
        codec: Codec,
        attempt: StartAttempt,
        run_tool: Callable[[Tool, Mapping[str, Any], str], Awaitable[Any]],
        begin_request: Callable[[str], Awaitable[Callable[[Finish], None]]],
        resources: Any = None,
        *,
        save: Callable[[Any, bool], Awaitable[None]],
        keep_alive: Callable[[], None],
        stall_timeout: float,
    ) -> None:
        self.agent = agent
        self.conversation = conversation
        self.codec = codec
        """Writes chunks of the agent's vocabulary."""
        self.id = attempt.turn.turn
        """Also the id of the reply."""
        self.attempt = attempt.number
        """1 at first. It rises with each recovery, and after each wait for a person."""
        self.step = attempt.step
        self.partial: Partial = attempt.partial
        """What stands of the reply. Whatever is yielded now comes after it."""
        self.reply: Json = attempt.reply
        """The same, as an assistant message."""
        self.prefix = attempt.prefix
        """The cut text to go on from. Always empty under `restart`."""
        self.anchor = attempt.anchor
        """Under `anchor`, the end of `prefix`, which the output must begin with."""
        self.caller: Any = attempt.turn.caller
        self.fields: Mapping[str, Any] = attempt.turn.fields
        """The app's fields, or AG-UI's `state`, `context` and `forwardedProps`. The client wrote them."""
        self.client_tools: Sequence[Json] = attempt.turn.client_tools
        self.resources = resources
        """What the agent's `lifespan` yielded."""
        self.saved: Sequence[Any] = attempt.saved
        """All that earlier attempts gave to `save`, oldest first. Do not change it."""
        self.keep_alive = keep_alive
        """Call it more often than every `stall_timeout` seconds during silent work, which may then take 30 minutes."""
        self.stall_timeout = stall_timeout
        self.first_message_id = attempt.first_message
        """For a producer, the id of the history's first message."""
        self.taken_call_ids = attempt.taken_call_ids
        """A new call's id must be neither in this nor in `reply`."""
        self._save = save
        self._history = attempt.history
        assert attempt.view
        self._view = attempt.view
        self._run_tool = run_tool
        self._begin_request = begin_request

    @cached_property
    def messages(self) -> list[Json]:
        """The stored history before the reply, as AI SDK UI messages."""
        if self._history is None:
            raise ModelError("prepare_step is not given turn.messages, the whole history. Read step.messages instead.")
        return _parsed(self._history)

    @cached_property
    def model_messages(self) -> list[Json]:
        """`messages` as a model should be sent them: summarised, shortened or left out as its provider needs."""
        return self._view.history()

    @property
    def is_shown_whole(self) -> bool:
        """Whether `model_messages` is all of the stored history, unchanged."""
        return not self._view.summary and self.model_messages == _parsed(self._shown_bodies())

    def _shown_bodies(self) -> list[bytes]:
        """The messages after the summary, as they are stored."""
        return [message.body for message in self._view.messages]

    @cached_property
    def model_reply(self) -> Json:
        """`reply` in the same way."""
        return self._view.shown_reply()

    async def save(self, state: Any, *, ends_step: bool = True) -> None:
        """Commit a JSON value, which the turn's later attempts find in `saved`. No client sees it.

        With `ends_step`, no recovery withdraws what has been yielded so far.
        """
        await self._save(state, ends_step)

    async def begin_request(self, model: str) -> Callable[[Finish], None]:
        """Put a model request of the producer's own on record, just before it is sent.

        Call what this returns with the response's `Finish`. A request that never gets one is recorded as cut.
        """
        return await self._begin_request(model)

    @cached_property
    def text(self) -> str:
        """The text of the user's last message."""
        bodies = self._shown_bodies() if self._history is None else self._history
        asked = (message for message in map(loads, reversed(bodies)) if message["role"] == "user")
        return next(map(text_of, asked), "")

    async def run_tool(self, tool: Tool, arguments: Mapping[str, Any] | None = None, *, call_id: str = "") -> Any:
        """Run a side effect through the ledger and return its output, as JSON.

        Asked again after a crash, it returns the recorded output. Raises `ToolError` if the tool failed or was refused,
        and `OutcomeUnknown` if it was cut midway. Give the `call_id` under which the producer shows the call, and a
        result that a crash kept from the reply is filled in.
        """
        return await self._run_tool(tool, arguments or {}, call_id)


@frozen(kw_only=True)
class CallSettings:
    """What `prepare_call` changes for one turn. What is left out stays as the agent has it."""

    model: Model | UnsetType = UNSET
    instructions: str | UnsetType | None = UNSET
    tools: Sequence[Tool | Mcp] | UnsetType = UNSET
    tool_call_concurrency: int | UnsetType | None = UNSET


@frozen(kw_only=True)
class Step:
    """For `prepare_step`: the model request that is about to be made."""

    turn: Turn
    number: int
    """Counts the turn's steps from 1. A step that is tried again keeps its number."""
    messages: list[Json]
    """What the model would be sent, as UI messages. From the second step on, the last is the reply so far."""
    model: Model
    instructions: str | None
    tools: Sequence[Tool]


@frozen(kw_only=True)
class StepSettings:
    """What `prepare_step` changes for one request. Nothing of it is stored, or carried to the next step."""

    messages: Sequence[Json] | UnsetType = UNSET
    model: Model | UnsetType = UNSET
    instructions: str | UnsetType | None = UNSET
    tools: Sequence[Tool] | UnsetType = UNSET


@frozen(kw_only=True)
class SummaryRequest:
    """For a `summariser` that is a function. It returns one text that stands for both `summary` and `text`."""

    agent: str
    conversation: str
    turn: str
    caller: Any
    summary: str
    """The summary so far. Empty at first."""
    text: str
    """The turns that follow it."""
    max_chars: int


@frozen(kw_only=True)
class RequestRecord:
    """One model request. Times are Unix seconds."""

    purpose: Purpose
    model: str
    outcome: RequestOutcome
    started_at: float
    ended_at: float
    usage: dict[str, int]
    estimated: bool
    """Whether `usage` is our estimate, as the request was cut or its provider reported none."""


@frozen(kw_only=True)
class Interruption:
    """For `on_recovery`."""

    agent: str
    conversation: str
    turn: str
    cause: Cause
    count: int
    """How many interruptions the turn has been charged for."""
    partial: Partial
    persist: bool
    """The policy that was stored with the turn."""
    caller: Any
    fields: Mapping[str, Any]


@frozen(kw_only=True)
class Recovery:
    """What `on_recovery` decides."""

    persist: bool | None = None
    """False drops the partial, unless it has a settled tool. None keeps the turn's policy."""
    resume: bool = True
    """False ends the turn as failed."""


@frozen(kw_only=True)
class Access:
    """For `authorize`."""

    agent: str
    conversation: str
    """Empty for `list`, `usage`, `erase` and `metrics`."""
    action: Action
    """A WebSocket that may `connect` may read, send, stop and clear."""
    request: "HTTPConnection"
    """Starlette's view of it: `headers`, `cookies`, `query_params`, `client`."""
    user: str | None = None
    """What the `user` hook returned, if there is one."""
    resources: Any = None
    """What the agent's `lifespan` yielded."""


@frozen(kw_only=True)
class HistoryEntry:
    """A message, with what its own form has no place for."""

    message: Json
    created_at: float
    """In Unix seconds: when a user's message was taken, or a reply ended."""
    version: int
    """Which of the `versions` it is, counted from 1 and oldest first."""
    versions: int
    """How many messages a regenerate or an edit has put in this place, with the first."""


@frozen(kw_only=True)
class CallRecord:
    """One line of the ledger. Times are Unix seconds."""

    turn: str
    id: str
    name: str
    arguments: Any
    state: Literal["pending", "running", "ok", "error", "unknown", "denied", "not-run"]
    output: Any = None
    approved: bool | None
    decided_by: Any
    """The caller who approved or denied it."""
    started_at: float | None
    ended_at: float | None
    error: str
    """With the exception's own text, which clients and the model never see."""
    late: Literal["ok", "error", "unknown", "denied", "not-run"] | None
    """How a call that was settled without its result really ended."""
    late_output: Any


@frozen(kw_only=True)
class TurnResult:
    """How a turn ended, or that it waits for a person."""

    agent: str
    conversation: str
    turn: str
    outcome: Outcome
    error: str | None
    finish_reason: str | None
    """Why the model ended a completed turn. "length" and "content-filter" mean that the reply is cut short."""
    message: Json | None
    calls: list[CallRecord]
    usage: dict[str, int]
    caller: Any
    fields: Mapping[str, Any]
    requests: list[RequestRecord] = Factory(list)
    provider_error: ProviderDetail | None = None
    """What a provider said of the turn's last error. It can quote a prompt, so never pass it on to a client."""

    @property
    def text(self) -> str:
        return text_of(self.message) if self.message else ""

    @property
    def idempotency_key(self) -> str:
        """The same each time that `on_turn_end` is called for this turn, and for no other turn."""
        return f"{self.turn}-end"


def call_records(entries: Iterable[Entry], reply: Json | None) -> list[CallRecord]:
    """A planned call's output is stored in the reply."""
    outputs = outputs_by_call(reply)
    return [_call_record(entry, outputs.get(entry.call.id)) for entry in entries]


def _call_record(entry: Entry, shown_output: Any) -> CallRecord:
    result = entry.result
    output = result.output if result and entry.is_effect else shown_output
    unsettled: Literal["pending", "running"] = "running" if entry.starts else "pending"
    return CallRecord(
        turn=entry.key.turn,
        id=entry.call.id,
        name=entry.call.name,
        arguments=parsed(entry.call.arguments),
        state=result.kind if result else unsettled,
        output=output if result and result.kind == "ok" else None,
        approved=entry.approved,
        decided_by=entry.decided_by,
        started_at=entry.started_at,
        ended_at=entry.ended_at,
        error=(result.detail or result.error) if result else "",
        late=entry.late.kind if entry.late else None,
        late_output=entry.late.output if entry.late else None,
    )


def _request_record(metered: Metered) -> RequestRecord:
    return RequestRecord(
        purpose=metered.purpose,
        model=metered.model,
        outcome=metered.outcome,
        started_at=metered.started_at,
        ended_at=metered.at,
        usage=dict(metered.usage),
        estimated=metered.estimated,
    )


def turn_result(
    agent: str, conversation: str, account: Account, calls: Iterable[Entry], message: Json | None
) -> TurnResult:
    return TurnResult(
        agent=agent,
        conversation=conversation,
        turn=account.turn,
        outcome=account.outcome,
        error=account.reason if account.outcome == "failed" else None,
        finish_reason=(account.reason or "stop") if account.outcome == "completed" else None,
        message=message,
        calls=call_records(calls, message),
        usage=dict(account.usage),
        caller=account.caller,
        fields=account.fields,
        requests=[_request_record(metered) for metered in account.requests],
        provider_error=account.detail,
    )
