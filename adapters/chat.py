"""One conversation, for server code."""

import os
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any

from msgspec import UNSET, UnsetType

from perdure.adapters.hooks import CallRecord, TurnResult, call_records, turn_result
from perdure.adapters.runtime.node import Node
from perdure.adapters.runtime.outlet import Outlet
from perdure.core import Conversation
from perdure.core import inputs as i
from perdure.core.events import StreamOpened
from perdure.core.policy import check_flag
from perdure.core.scheduler import check_concurrency
from perdure.core.state.records import Receipt
from perdure.core.text import Json, dumps, loads
from perdure.core.wire.checks import check_id, checked_message, checked_user_message, shallow, text_message
from perdure.storage import Key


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
        answers, by = [i.Answer(call_id, approved, reason)], stored_form(caller, "caller")
        return (await self._ask(i.Respond(new_id(), answers, caller=by, insist=True))).request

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
            if request is not None and request not in room.core.state.runs:
                raise LookupError(f"This conversation has no request {request!r}.")
            outlet, now, turn = Outlet(), self._node.now(), room.core.state.active or room.core.state.newest
            request = request or (turn.run.request if turn else None)
            with room.viewer(outlet) as viewer:
                room.handle(StreamOpened(now, viewer, "chunks", request, "request"))
                while lines := await outlet.take():
                    for line in lines:
                        yield loads(line)
            if outlet.closed != "done":
                raise StreamBroken(StreamBroken.__doc__)

    async def result(self, request: str | None = None) -> TurnResult:
        """Wait until the turn of `request`, or the latest, has ended or waits for a person."""

        def look(core: Conversation) -> TurnResult | str:
            state = core.state
            turn = state.runs[request].turn if request in state.runs else None if request else state.newest
            if turn is None:
                raise LookupError(f"This conversation has no {f'request {request!r}' if request else 'turn'}.")
            return turn.run.request if turn.run.ending is None else turn_result(*self._key, turn, state.reply_of(turn))

        while True:
            async with self._node.room(self._key) as room:
                if not isinstance(seen := await room.read(look), str):
                    return seen
            try:
                async with aclosing(self.follow(seen)) as chunks:
                    async for _ in chunks:
                        pass
            except StreamBroken:
                if self._node.closing:
                    raise

    async def messages(self) -> list[Json]:
        """The stored history, as AI SDK UI messages. A reply that is still streaming is not in it."""
        async with self._node.room(self._key) as room:
            return [loads(body) for body in await room.read(Conversation.messages)]

    async def archived(self) -> list[Json]:
        """The messages that a regenerate, an edit or `setMessages` removed."""
        async with self._node.room(self._key) as room:
            return [loads(body) for body in await room.read(lambda core: core.state.archive.copy())]

    async def calls(self) -> list[CallRecord]:
        """The ledger: every tool call of every turn."""
        async with self._node.room(self._key) as room:
            return await room.read(lambda core: [c for turn in core.state.turns.values() for c in call_records(turn)])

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

    async def _ask(self, input: i.Input) -> Receipt:
        async with self._node.room(self._key) as room:
            receipt = await room.ask(input)
        if receipt.refusal:
            raise Refused(receipt)
        return receipt
