"""One conversation, for server code."""

import math
import os
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from perdure.adapters.hooks import CallRecord, HistoryEntry, TurnResult, call_records, turn_result
from perdure.adapters.runtime.node import Node
from perdure.adapters.runtime.outlet import Outlet
from perdure.adapters.runtime.room import Room
from perdure.adapters.tracing import otel
from perdure.core import Conversation, needs
from perdure.core import inputs as i
from perdure.core.events import StreamOpened
from perdure.core.log import Recall
from perdure.core.policy import check_count, check_flag
from perdure.core.scheduler import check_concurrency
from perdure.core.state import relatives
from perdure.core.state.fold import State
from perdure.core.state.pages import Listed, Page, listed
from perdure.core.state.records import Details, Receipt
from perdure.core.state.turn import Run
from perdure.core.text import Json, dumps, loads
from perdure.core.turn.admission import NOT_YOURS
from perdure.core.wire.checks import check_id, checked_message, checked_user_message, shallow, text_message
from perdure.core.wire.details import check_owner, checked_update
from perdure.storage import Key

T = TypeVar("T")


class Refused(Exception):
    """The conversation did not take an input. Nothing was changed."""

    def __init__(self, receipt: Receipt) -> None:
        super().__init__(receipt.reason)
        self.kind = receipt.refusal


class StreamBroken(Exception):
    """The chunks so far no longer hold, or this process is shutting down. Follow the turn again from its start."""


def new_id() -> str:
    return os.urandom(12).hex()


def stored_form(value: object, what: str) -> Any:
    """A value as it will come back from the log, so that a hook sees the same before and after a crash."""
    try:
        return shallow(loads(dumps(value)), what)
    except TypeError as error:
        raise TypeError(f"The {what} is stored with the turn, so it must be JSON: {error}") from None


def check_admitted(state: State, user: str | None) -> None:
    if not state.admits(user):
        raise Refused(Receipt("", refusal="forbidden", reason=NOT_YOURS))


async def read_as(user: str | None, room: Room, look: Callable[[Conversation], T], need: needs.Need | None = None) -> T:
    """`Room.read`, with the user checked against the very state that is read."""

    def checked_need(state: State) -> Recall | None:
        check_admitted(state, user)
        return need(state) if need else None

    return await room.read(look, checked_need)


async def ask_as(user: str | None, room: Room, input: i.Input) -> Receipt:
    """`Room.ask`. The core decides who is admitted; the check here only keeps a stranger's receipts out of the log."""
    check_admitted(room.core.state, user)
    # What the core shows may not be stored yet, so the second look waits until it is.
    if room.core.ignores(input) and await room.read(lambda core: core.ignores(input)):
        return Receipt(input.id)
    receipt = await room.ask(replace(input, user=user) if user else input)
    if receipt.refusal:
        raise Refused(receipt)
    return receipt


class Chat:
    def __init__(self, node: Node, key: Key, user: str | None = None) -> None:
        self._node = node
        self._key = key
        self._user = user

    def as_user(self, user: str) -> "Chat":
        """The conversation as a user meets it: a new one becomes theirs, and anyone else's raises `Refused`."""
        return Chat(self._node, self._key, check_owner(user))

    async def send(
        self,
        message: str | Json,
        *,
        request: str | None = None,
        caller: Any = None,
        fields: Mapping[str, Any] | None = None,
        persist: bool | None = None,
        tool_call_concurrency: int | UnsetType | None = UNSET,
        at: float | datetime | None = None,
    ) -> str:
        """Start a turn, now or `at` a time, and return its request's id once that is stored.

        A `request` that is known starts nothing.
        """
        if tool_call_concurrency is not UNSET:
            check_concurrency(tool_call_concurrency)
        if persist is not None:
            check_flag("persist", persist)
        if not isinstance(message, str | dict):
            raise TypeError(f"A message is text, or a UI message as a dict, not {type(message).__name__}.")
        _check_text("request", request)
        id = new_id()
        given = text_message(new_id(), message) if isinstance(message, str) else {"id": new_id()} | message
        submit = i.Submit(
            id,
            check_id(request or id, "request id"),
            checked_user_message(stored_form(given, "message")),
            fields=stored_form(dict(fields or {}), "`fields`"),
            caller=self._caller(caller),
            persist=persist,
            concurrency=tool_call_concurrency,
            trace=otel.current(),
            at=None if at is None else _unix_time(at),
        )
        return (await self._ask(submit)).request or submit.request

    async def approve(
        self, call_id: str, approved: bool = True, *, reason: str | None = None, caller: Any = None
    ) -> str | None:
        """Decide on a call that awaits approval. Returns the request to follow."""
        check_flag("approved", approved)
        _check_text("reason", reason)
        answer = i.Answer(call_id, approved, reason)
        respond = i.Respond(new_id(), [answer], caller=self._caller(caller), insist=True)
        return (await self._ask(respond)).request

    async def answer(self, call_id: str, output: Any = None, *, error: str | None = None) -> str | None:
        """Give a client tool's output. Returns the request to follow."""
        _check_text("error", error)
        answer = i.Answer(call_id, output=stored_form(output, "output"), error=error)
        return (await self._ask(i.Respond(new_id(), [answer], insist=True))).request

    async def resolve(self, call_id: str, output: Any = None, *, error: str | None = None) -> None:
        """Give a result to a call whose tool returned `context.wait()`. Raises `Refused` if no such call waits."""
        _check_text("error", error)
        report = i.Report("ok", stored_form(output, "output")) if error is None else i.Report("error", error=error)
        await self._ask(i.Resolve(new_id(), call_id, report))

    async def stop(self, request: str | None = None) -> None:
        """Stop one request, or the turn in progress."""
        _check_text("request", request)
        await self._ask(i.Stop(new_id(), request))

    async def follow(self, request: str | None = None) -> AsyncGenerator[Json, None]:
        """A run's chunks from its start to its end: those of `request`, or of the turn in progress, or the last."""
        async with self._node.room(self._key) as room:
            need = partial(needs.run, request=request)
            followed = await read_as(self._user, room, partial(_to_follow, request), need)
            outlet = Outlet()
            with room.viewer(outlet) as viewer:
                room.handle(StreamOpened(room.process.now(), viewer, "chunks", followed, "request", user=self._user))
                async for lines in outlet:
                    for line in lines:
                        yield loads(line)
            if outlet.closed != "done":
                raise StreamBroken(StreamBroken.__doc__)

    async def result(self, request: str | None = None) -> TurnResult:
        """Wait until the turn of `request`, or the latest, has ended or waits for a person."""
        while True:
            seen = await self._read(partial(_result_or_request, request), partial(needs.run, request=request))
            if isinstance(seen, TurnResult):
                return seen
            try:
                async with aclosing(self.follow(seen)) as chunks:
                    async for _ in chunks:
                        pass
            except StreamBroken:
                if self._node.process.closing:
                    raise

    async def messages(self, *, before: str | None = None, limit: int | None = None) -> list[Json]:
        """The stored history, as AI SDK UI messages. A reply that is still streaming is not in it.

        `limit` gives only the last so many, and `before` only those before the message with that id.
        """
        page = _page(before, limit)
        bodies = await self._read(lambda core: page.read(core.state), partial(needs.page, wanted=page))
        return [loads(body) for body in bodies]

    async def history(self, *, before: str | None = None, limit: int | None = None) -> list[HistoryEntry]:
        """As `messages`, each with its time and how many versions it has."""
        page = _page(before, limit)
        found = await self._read(lambda core: page.listed(core.state), partial(needs.page, wanted=page))
        return [_entry(message) for message in found]

    async def versions(self, message_id: str) -> list[HistoryEntry]:
        """A message and the others that a regenerate or an edit put in its place, oldest first."""
        pick = partial(relatives.versions, message_id)
        need = partial(needs.relatives, id=message_id, pick=pick)
        return [_entry(message) for message in await self._read(partial(_picked, pick), need)]

    async def switch(self, message_id: str, *, version: int | None = None) -> None:
        """Make the newest branch through a message the history, or through that `version` of the message."""
        if version is not None:
            check_count("version", version)
        await self._ask(i.Switch(new_id(), check_id(message_id, "message id"), version))

    async def fork(self, name: str, *, at: str | None = None) -> "Chat":
        """Copy the messages up to the one with the id `at`, or all, and the details into a new conversation."""
        agent, _ = self._key
        key = (agent, check_id(name, "conversation name"))
        pick = partial(relatives.up_to, at)
        need = partial(needs.relatives, id=at, pick=pick)
        found, details = await self._read(lambda core: (_picked(pick, core), core.state.details), need)
        if not found:
            raise LookupError("This conversation has no finished message to fork at.")
        messages = [loads(message.body) for message in found]
        times = [message.at for message in found]
        fork = i.Fork(new_id(), messages, times, details.title, details.metadata)
        await Chat(self._node, key, details.owner)._ask(fork)
        return Chat(self._node, key, self._user)

    async def details(self) -> Details:
        """Its `owner`, `title` and `metadata`."""
        details: Details = loads(await self._read(lambda core: dumps(core.state.details)), Details)
        return details

    async def update(
        self,
        *,
        owner: str | UnsetType = UNSET,
        title: str | UnsetType | None = UNSET,
        metadata: Json | UnsetType = UNSET,
    ) -> None:
        """Replace the details that are given. This creates the conversation if it is new."""
        stored = UNSET if metadata is UNSET else stored_form(metadata, "metadata")
        await self._ask(checked_update(new_id(), owner, title, stored))

    async def archived(self) -> list[Json]:
        """The messages of the branches that were left by a regenerate, an edit, a switch or `setMessages`."""
        bodies = await self._read(lambda core: core.state.transcript.archive(), needs.everything)
        return [loads(body) for body in bodies]

    async def calls(self) -> list[CallRecord]:
        """The ledger: every tool call of every turn."""
        return await self._read(_all_calls, needs.everything)

    async def import_messages(self, messages: Sequence[Json]) -> None:
        """Add UI messages of any role to the history. One with no `id` is given one."""
        if not all(isinstance(message, dict) for message in messages):
            raise TypeError("import_messages takes a list of UI messages, each a dict.")
        checked = [checked_message(stored_form({"id": new_id()} | message, "message")) for message in messages]
        if len({message["id"] for message in checked}) < len(checked):
            raise ValueError("Two of the messages have the same id.")
        await self._ask(i.Import(new_id(), checked))

    async def delete(self) -> None:
        """Stop any turn, and erase every branch, the ledger, the title and the metadata. The owner and usage stay."""
        await self._ask(i.Clear(new_id()))

    def _caller(self, given: Any) -> Any:
        """As over HTTP, the user is the caller unless the app names another."""
        return self._user if given is None else stored_form(given, "caller")

    async def _read(self, look: Callable[[Conversation], T], need: needs.Need | None = None) -> T:
        async with self._node.room(self._key) as room:
            return await read_as(self._user, room, look, need)

    async def _ask(self, input: i.Input) -> Receipt:
        async with self._node.room(self._key) as room:
            return await ask_as(self._user, room, input)


def _check_text(name: str, value: object) -> None:
    if not isinstance(value, str | None):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}.")


def _unix_time(at: float | datetime) -> float:
    if isinstance(at, datetime):
        return at.timestamp()
    if isinstance(at, bool) or not isinstance(at, int | float) or not math.isfinite(at):
        raise TypeError(f"at= takes a datetime or Unix seconds, not {at!r}.")
    return float(at)


def _page(before: str | None, limit: int | None) -> Page:
    if limit is not None:
        check_count("limit", limit)
    return Page(before, limit)


def _picked(pick: Callable[[State], list[int]], core: Conversation) -> list[Listed]:
    state = core.state
    return [listed(state, state.transcript.in_memory[number]) for number in pick(state)]


def _entry(found: Listed) -> HistoryEntry:
    return HistoryEntry(message=loads(found.body), created_at=found.at, version=found.version, versions=found.versions)


def _run_named(state: State, request: str) -> Run:
    if request not in state.runs:
        raise LookupError(f"This conversation has no request {request!r}.")
    return state.runs[request]


def _to_follow(request: str | None, core: Conversation) -> str | None:
    if request is not None:
        return _run_named(core.state, request).request
    turn = core.state.active or core.state.newest
    return turn.run.request if turn else None


def _result_or_request(request: str | None, core: Conversation) -> TurnResult | str:
    """A turn's result, or the request to follow until it has one."""
    state = core.state
    turn = _run_named(state, request).turn if request else state.newest
    if turn is None:
        raise LookupError("This conversation has no turn.")
    if turn.run.ending is None:
        return turn.run.request
    return turn_result(core.agent, core.name, turn.account(), turn.ledger.entries.values(), state.reply_of(turn))


def _all_calls(core: Conversation) -> list[CallRecord]:
    state = core.state
    records = []
    for turn in state.turns.values():
        if turn.ledger.entries:
            stored = state.replies.get(turn.id)
            records += call_records(turn.ledger.entries.values(), loads(stored.body) if stored else turn.message())
    return records
