"""One conversation, for server code."""

import os
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar

from msgspec import UNSET, UnsetType

from perdure.adapters.hooks import CallRecord, TurnResult, call_record, turn_result
from perdure.adapters.runtime.node import Node
from perdure.adapters.runtime.outlet import Outlet
from perdure.core import Conversation, needs
from perdure.core import inputs as i
from perdure.core.events import StreamOpened
from perdure.core.policy import check_count, check_flag
from perdure.core.scheduler import check_concurrency
from perdure.core.state.fold import State
from perdure.core.state.pages import Page
from perdure.core.state.records import Receipt
from perdure.core.state.turn import Run
from perdure.core.text import Json, dumps, loads
from perdure.core.wire.checks import check_id, checked_message, checked_user_message, shallow, text_message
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


class Chat:
    def __init__(self, node: Node, key: Key) -> None:
        self._node = node
        self._key = key

    async def send(
        self,
        message: str | Json,
        *,
        request: str | None = None,
        caller: Any = None,
        fields: Mapping[str, Any] | None = None,
        persist: bool | None = None,
        tool_call_concurrency: int | UnsetType | None = UNSET,
    ) -> str:
        """Start a turn, and return its request's id once it is stored. A `request` that is known starts nothing."""
        if tool_call_concurrency is not UNSET:
            check_concurrency(tool_call_concurrency)
        if persist is not None:
            check_flag("persist", persist)
        if not isinstance(message, str | dict):
            raise TypeError(f"A message is text, or a UI message as a dict, not {type(message).__name__}.")
        id = new_id()
        given = text_message(new_id(), message) if isinstance(message, str) else {"id": new_id()} | message
        submit = i.Submit(
            id,
            check_id(request or id, "request id"),
            checked_user_message(stored_form(given, "message")),
            fields=stored_form(dict(fields or {}), "`fields`"),
            caller=stored_form(caller, "caller"),
            persist=persist,
            concurrency=tool_call_concurrency,
        )
        return (await self._ask(submit)).request or submit.request

    async def approve(
        self, call_id: str, approved: bool = True, *, reason: str | None = None, caller: Any = None
    ) -> str | None:
        """Decide on a call that awaits approval. Returns the request to follow."""
        check_flag("approved", approved)
        answer = i.Answer(call_id, approved, reason)
        respond = i.Respond(new_id(), [answer], caller=stored_form(caller, "caller"), insist=True)
        return (await self._ask(respond)).request

    async def answer(self, call_id: str, output: Any = None, *, error: str | None = None) -> str | None:
        """Give a client tool's output. Returns the request to follow."""
        answer = i.Answer(call_id, output=stored_form(output, "output"), error=error)
        return (await self._ask(i.Respond(new_id(), [answer], insist=True))).request

    async def stop(self, request: str | None = None) -> None:
        """Stop one request, or the turn in progress."""
        await self._ask(i.Stop(new_id(), request))

    async def follow(self, request: str | None = None) -> AsyncGenerator[Json, None]:
        """A run's chunks from its start to its end: those of `request`, or of the turn in progress, or the last."""
        async with self._node.room(self._key) as room:
            followed = await room.read(partial(_to_follow, request), partial(needs.run, request=request))
            outlet = Outlet()
            with room.viewer(outlet) as viewer:
                room.handle(StreamOpened(room.process.now(), viewer, "chunks", followed, "request"))
                lines = await outlet.take()
                while lines:
                    for line in lines:
                        yield loads(line)
                    lines = await outlet.take()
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
        if limit is not None:
            check_count("limit", limit)
        page = Page(before, limit)
        bodies = await self._read(lambda core: page.read(core.state), partial(needs.page, wanted=page))
        return [loads(body) for body in bodies]

    async def archived(self) -> list[Json]:
        """The messages that a regenerate, an edit or `setMessages` removed."""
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
        """Stop any turn, and erase the messages, the archive and the ledger."""
        await self._ask(i.Clear(new_id()))

    async def _read(self, look: Callable[[Conversation], T], need: needs.Need) -> T:
        async with self._node.room(self._key) as room:
            return await room.read(look, need)

    async def _ask(self, input: i.Input) -> Receipt:
        async with self._node.room(self._key) as room:
            receipt = await room.ask(input)
        if receipt.refusal:
            raise Refused(receipt)
        return receipt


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
    return [call_record(entry) for turn in core.state.turns.values() for entry in turn.ledger.entries.values()]
