"""Calls the model or the producer, and reports what it yields and how it ends."""

from collections.abc import AsyncIterable, Mapping
from contextlib import AsyncExitStack, aclosing
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio
from attrs import frozen
from msgspec import UNSET

from perdure.adapters.agent import by_name, check_model
from perdure.adapters.hooks import CallSettings, Turn, call_hook
from perdure.adapters.models.model import ContinuationRefused, Model, ModelError, ModelRequest, ToolSchema
from perdure.adapters.runtime.committer import Feed
from perdure.adapters.runtime.tool_runs import NEEDS_ASYNCIO, ToolRuns, is_fault, needs_asyncio
from perdure.adapters.telemetry import log_exception, root_of
from perdure.adapters.tools import Tool, ToolError
from perdure.core import commands as c
from perdure.core import events as e
from perdure.core.model import Finish, ToolCall
from perdure.core.prompt import repair
from perdure.core.scheduler import check_concurrency
from perdure.core.state.records import Submitted
from perdure.core.text import Json, mend
from perdure.core.turn.merge import anchor_note
from perdure.core.wire.checks import text_message

if TYPE_CHECKING:
    from perdure.adapters.runtime.room import Room


@frozen
class Settings:
    """The agent's settings, with `prepare_call` and the call's own options applied."""

    model: Model | None
    instructions: str | None
    tools: Mapping[str, Tool]
    limit: int | None


class Attempts:
    def __init__(self, room: "Room") -> None:
        self._room = room
        self._running: dict[str, tuple[anyio.CancelScope, Feed]] = {}
        self._settings: dict[str, Settings] = {}
        self._preparing = anyio.Lock(fast_acquire=True)
        self.tools = ToolRuns(room, self)

    def start(self, command: c.StartAttempt) -> None:
        room = self._room
        scope, feed = anyio.CancelScope(), Feed(room.node.committer, room, command.attempt)
        self._running[command.attempt] = scope, feed
        room.node.spawn("attempt", self._run, command, scope, feed)

    def cancel(self, command: c.CancelAttempt) -> None:
        if running := self._running.pop(command.attempt, None):
            running[0].cancel()
            running[1].items.clear()
        model = next((settings.model for settings in self._settings.values()), self._room.agent.model)
        if command.abandon and (cancel := getattr(model, "cancel", None)):
            self._room.chore("cancelling a response", cancel, command.abandon)

    def cancel_all(self) -> None:
        for attempt in list(self._running):
            self.cancel(c.CancelAttempt(attempt))

    def flush(self) -> None:
        """Report what has been produced, so that the next event comes after it."""
        for _, feed in list(self._running.values()):
            feed.drain(self._room.node.now())

    def forget(self, turn: str) -> None:
        self._settings.pop(turn, None)

    async def settings(self, submitted: Submitted, turn: Turn | None = None) -> Settings:
        """A turn's settings. `prepare_call` runs once for it in each process."""
        if known := self._settings.get(submitted.turn):
            return known
        async with self._preparing:  # recovered calls all ask at once
            if submitted.turn not in self._settings:
                self._settings = {submitted.turn: await self._prepare(submitted, turn)}
            return self._settings[submitted.turn]

    async def _prepare(self, submitted: Submitted, turn: Turn | None) -> Settings:
        agent, chosen = self._room.agent, None
        if agent.prepare_call:
            chosen = await call_hook(agent.prepare_call, turn or self._turn(self._room.core.standing(submitted)))
            if not isinstance(chosen, CallSettings | None):
                raise ModelError("prepare_call must return a CallSettings or None.")
        chosen = chosen or CallSettings()
        limits = (submitted.concurrency, chosen.tool_call_concurrency, agent.tool_call_concurrency)
        limit = next(limit for limit in limits if limit is not UNSET)
        model = agent.model if chosen.model is UNSET else chosen.model
        try:
            check_model(model)
            check_concurrency(limit)
            tools = agent.tools if chosen.tools is UNSET else by_name(chosen.tools)
        except (TypeError, ValueError) as error:
            raise ModelError(f"prepare_call chose invalid settings: {error}") from None
        instructions = agent.instructions if chosen.instructions is UNSET else chosen.instructions
        return Settings(model, instructions, tools, limit)

    def _turn(self, command: c.StartAttempt) -> Turn:
        room = self._room
        return Turn(*room.key, room.agent.policy.codec, command, partial(self.tools.effect, command.attempt))

    async def _run(self, command: c.StartAttempt, scope: anyio.CancelScope, feed: Feed) -> None:
        room, id, now = self._room, command.attempt, self._room.node.now
        end: e.Finished | e.Failed
        with scope:
            try:
                turn = self._turn(command)
                settings = await self.settings(command.turn, turn)
                if room.agent.producer:
                    room.handle(e.Prepared(now(), id, room.agent.policy.continuation, settings.limit))
                    await self._produce(room.agent.producer(turn), feed)
                    end = e.Finished(now(), id)
                else:
                    end = await self._generate(command, turn, settings, feed)
            except BaseException as error:
                if not is_fault(error):
                    raise
                end = self._failure(command, root_of(error))
            if scope.cancel_called:
                return
            feed.drain(now())
            self._running.pop(id, None)
            end.now = now()
            room.handle(end)

    async def _produce(self, chunks: AsyncIterable[Any], feed: Feed) -> None:
        encode, add = self._room.agent.policy.codec.encode, feed.add
        async with AsyncExitStack() as stack:
            if not isinstance(chunks, AsyncIterable):
                getattr(chunks, "close", lambda: None)()
                raise ModelError("A producer must be an async generator: `async def`, with `yield`.")
            if close := getattr(chunks, "aclose", None):
                stack.push_async_callback(close)
            async for chunk in chunks:
                if isinstance(chunk, dict):
                    try:
                        chunk = encode(chunk)  # now, since the producer may change the dict once it goes on
                    except UnicodeEncodeError:
                        chunk = dict(chunk)  # the core rejoins the halves
                    except TypeError as error:
                        raise ModelError(f"The producer yielded a chunk that is not JSON: {error}") from None
                elif not isinstance(chunk, str):
                    raise ModelError(f"A producer yields dicts or text, not {type(chunk).__name__}.")
                if chunk != "" and add(chunk, len(chunk)):  # empty text is no sign of life
                    await feed.wait()

    async def _generate(
        self, command: c.StartAttempt, turn: Turn, settings: Settings, feed: Feed
    ) -> e.Finished | e.Failed:
        model, room, id, add = settings.model, self._room, command.attempt, feed.add
        assert model
        room.handle(e.Prepared(room.node.now(), id, model.continuation, settings.limit))
        if command.strategy not in (None, model.continuation):
            raise ContinuationRefused("the turn's model has changed")
        finish: Finish | None = None
        calls: list[ToolCall] = []
        async with aclosing(model.stream(_request(command, turn, settings))) as events:
            async for event in events:
                if type(event) is str:
                    full = bool(event) and add(event, len(event))
                else:
                    for inner in getattr(event, "events", None) or (event,):
                        if isinstance(inner, Finish):
                            finish = inner
                        elif isinstance(inner, ToolCall):
                            calls.append(inner)
                    full = add(event, 0)
                if full:
                    await feed.wait()
        if finish is None:
            return e.Failed(0, id, "the model's stream ended with no finish reason.")
        return e.Finished(0, id, finish, [(call, await self.tools.terms(call, command.turn)) for call in calls])

    def _failure(self, command: c.StartAttempt, error: BaseException) -> e.Failed:
        id = command.attempt
        if isinstance(error, ToolError):  # another attempt would get the same answer from the ledger
            return e.Failed(0, id, mend(str(error)), "permanent")
        if isinstance(error, ContinuationRefused):
            return e.Failed(0, id, error.cause, "misfit")
        if isinstance(error, ModelError):
            return e.Failed(0, id, error.cause, "transient" if error.transient else "permanent", error.retry_after)
        log_exception("attempt failed", error, **self._room.named(command.turn.turn))
        if needs_asyncio(error):
            return e.Failed(0, id, NEEDS_ASYNCIO.format(what="The agent"), "permanent")
        return e.Failed(0, id, f"the agent raised {type(error).__name__}.")


def _request(command: c.StartAttempt, turn: Turn, settings: Settings) -> ModelRequest:
    reply: Json = command.reply
    if command.prefix:  # strict providers refuse trailing whitespace, and the seam swallows it when it comes again
        parts = list(reply["parts"])
        last = max(at for at, part in enumerate(parts) if part["type"] == "text" and part["text"].strip())
        parts[last:] = [parts[last] | {"text": parts[last]["text"].rstrip()}]
        reply = reply | {"parts": parts}
    messages = repair([*turn.messages, reply])
    if command.anchor:
        messages.append(text_message(f"{command.attempt}-note", anchor_note(command.anchor)))
    schemas = [tool.schema for tool in settings.tools.values()]
    schemas += [ToolSchema(**given) for given in turn.client_tools if given["name"] not in settings.tools]
    return ModelRequest(
        messages,
        settings.instructions,
        schemas,
        command.strategy,
        command.prefix.rstrip(),
        command.anchor,
        command.cursor,
    )
