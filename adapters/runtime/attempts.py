"""Calls the model or the producer, and reports what it yields and how it ends."""

import itertools
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, Callable
from contextlib import AsyncExitStack, aclosing
from functools import partial
from typing import Any, Literal

import anyio
from msgspec import Struct
from msgspec.structs import replace

from perdure.adapters.hooks import Turn
from perdure.adapters.models.fallback import announced_stream
from perdure.adapters.models.model import ContinuationRefused, ModelError, name_of, no_finish_reason, provider_of
from perdure.adapters.models.stream import Stream
from perdure.adapters.runtime.cancellation import cancelled_once
from perdure.adapters.runtime.committer import Committer, Feed
from perdure.adapters.runtime.faults import is_fault, wrong_loop
from perdure.adapters.runtime.host import Host, named
from perdure.adapters.runtime.settings import TurnSettings
from perdure.adapters.runtime.summaries import put_on_record, summarise
from perdure.adapters.runtime.tool_runs import ToolRuns
from perdure.adapters.telemetry import log_exception, root_of
from perdure.adapters.tools import ToolError
from perdure.adapters.tracing.spans import Work
from perdure.core import commands as c
from perdure.core import events as e
from perdure.core.model import Finish, KeepAlive, ModelEvent, ToolCall
from perdure.core.request import model_request
from perdure.core.text import Json, dumps, loads, mend

KEEP_ALIVE_SECONDS = 1.0
"""The core hears of a provider's signs of life at most this often."""


class _Running(Struct):
    scope: anyio.CancelScope
    feed: Feed
    on_stall: Callable[[], object] | None = None
    requests: list[Work] = []
    """A producer's own."""


class Attempts:
    def __init__(self, host: Host, committer: Committer) -> None:
        self._host = host
        self._now = host.process.now
        self._committer = committer
        self._running: dict[str, _Running] = {}
        self._tickets = itertools.count(1)
        this: Attempts = weakref.proxy(self)  # as in `Room`, there must be no cycle
        self.settings = TurnSettings(
            host.agent, host.process.mcp, lambda submitted: this._turn(host.core.standing(submitted))
        )
        self.tools = ToolRuns(host, self.settings, lambda: this.flush())

    def start(self, command: c.StartAttempt | c.Summarise) -> None:
        running = _Running(anyio.CancelScope(), Feed(self._committer, command.attempt, self._host.handle))
        self._running[command.attempt] = running
        self._host.spawn("attempt", self._run, command, running)

    def cancel(self, command: c.CancelAttempt) -> None:
        running = self._running.pop(command.attempt, None)
        if running:
            if command.stalled and running.on_stall:
                running.on_stall()
            running.scope.cancel()
            running.feed.discard()
        cancel_response = getattr(self.settings.model, "cancel", None)
        if command.abandon and cancel_response:
            self._host.chore("cancelling a response", cancel_response, command.abandon)

    def cancel_all(self) -> None:
        for attempt in list(self._running):
            self.cancel(c.CancelAttempt(attempt))

    def flush(self) -> None:
        """Report what has been produced, so that the next event comes after it."""
        for running in list(self._running.values()):
            running.feed.drain(self._now())

    def _turn(self, command: c.StartAttempt) -> Turn:
        host = self._host
        handle = host.handle  # this holds the room itself, since the app may keep a `Turn` after the room is dropped
        run_tool = partial(self.tools.effect, command.attempt)
        begin_request = partial(self._request, command)
        resources = host.process.resources.get(host.agent.name)
        return Turn(
            *host.key,
            host.agent.policy.codec,
            command,
            run_tool,
            begin_request,
            resources,
            save=partial(self._save, command.attempt),
            keep_alive=lambda: handle(e.KeptAlive(self._now(), command.attempt)),
            stall_timeout=host.agent.policy.stall_timeout,
        )

    async def _save(self, attempt: str, state: object, ends_step: bool) -> None:
        """`Turn.save`."""
        copy = loads(dumps(state))
        self.flush()
        self._host.handle(e.SaveWanted(self._now(), attempt, copy, ends_step))
        await self._host.settled()

    async def _request(self, command: c.StartAttempt, model: str) -> Callable[[Finish], None]:
        """`Turn.begin_request`."""
        attempt = command.attempt
        ticket = next(self._tickets)
        handle = self._host.handle  # as in `_turn`
        work = self._host.spans.request(command.turn.turn, str(model))
        if attempt in self._running:
            self._running[attempt].requests.append(work)

        def ended(finish: Finish) -> None:
            work.finished(finish)
            work.end()
            self.flush()
            handle(e.RequestEnded(self._now(), attempt, ticket, finish))

        self.flush()
        self._host.handle(e.RequestBegan(self._now(), attempt, ticket, mend(str(model))))
        await self._host.settled()
        await anyio.lowlevel.checkpoint()  # the turn may have been ended instead
        return ended

    async def _run(self, command: c.StartAttempt | c.Summarise, running: _Running) -> None:
        with running.scope:
            try:
                end = await cancelled_once(self._attempt, command, running)
            except BaseException as error:
                if not is_fault(error):
                    raise
                end = self._failure(command, root_of(error))
            finally:
                for work in running.requests:
                    work.end("cut")
            if running.scope.cancel_called:
                return
            running.feed.drain(end.now)
            self._running.pop(command.attempt, None)
            self._host.handle(end)

    async def _attempt(
        self, command: c.StartAttempt | c.Summarise, running: _Running
    ) -> e.Finished | e.Failed | e.Summarised:
        agent = self._host.agent
        if isinstance(command, c.Summarise):
            return await summarise(self._host, self.settings, command)
        turn = self._turn(command)
        if agent.producer is None:
            return await self._generate(command, turn, running)
        settings = await self.settings.of(command.turn, turn)
        self._host.handle(e.Prepared(self._now(), command.attempt, agent.policy.continuation, settings.limit))
        with self._host.spans.turn(turn.id):
            await self._produce(agent.producer(turn), running.feed)
        return e.Finished(self._now(), command.attempt)

    async def _produce(self, chunks: AsyncIterable[Any], feed: Feed) -> None:
        if not isinstance(chunks, AsyncIterable):
            getattr(chunks, "close", lambda: None)()
            raise ModelError("A producer must be an async generator: `async def`, with `yield`.")
        encode = self._host.agent.policy.codec.encode
        add = feed.add

        def add_if_there_is_room(more: list[Json]) -> bool:
            if feed.is_full:
                return False
            for chunk in more:
                item = _item_of(chunk, encode)
                add(item, len(item))
            return True

        if isinstance(chunks, Stream):
            chunks.divert(add_if_there_is_room)
        async with AsyncExitStack() as stack:
            if hasattr(chunks, "aclose"):
                stack.push_async_callback(chunks.aclose)
            async for chunk in chunks:
                item = chunk if isinstance(chunk, str) else _item_of(chunk, encode)
                if item != "" and add(item, len(item)):  # empty text is no sign of life
                    await feed.wait()

    async def _generate(self, command: c.StartAttempt, turn: Turn, running: _Running) -> e.Finished | e.Failed:
        with self._host.spans.turn(turn.id):
            step = await self.settings.for_step(command.turn, turn)
        settings = step.settings
        model = settings.model
        assert model

        async def announce(name: str) -> None:
            await put_on_record(
                self._host, e.Prepared(self._now(), command.attempt, model.continuation, settings.limit, name)
            )

        if command.strategy not in (None, model.continuation):
            await announce(name_of(model))
            raise ContinuationRefused("the turn's model has changed")
        schemas = [tool.schema for tool in settings.tools.values()]
        request = model_request(replace(command, reply=step.reply), step.history, settings.instructions, schemas)
        if hasattr(model, "stalled"):
            running.on_stall = partial(model.stalled, request)
        stream = await announced_stream(model, request, announce)
        with self._host.spans.request(turn.id, name_of(model), provider_of(model)).current() as work:
            work.sent(request)
            finish, calls = await self._stream(command.attempt, stream, running.feed)
            if finish is None:
                raise no_finish_reason()
            work.finished(finish)
        planned = [(call, await self.tools.planned(call, command.turn)) for call in calls]
        return e.Finished(self._now(), command.attempt, finish, planned)

    async def _stream(
        self, attempt: str, stream: AsyncGenerator[ModelEvent, None], feed: Feed
    ) -> tuple[Finish | None, list[ToolCall]]:
        kept_alive = 0.0
        finish: Finish | None = None
        calls: list[ToolCall] = []
        add = feed.add
        async with aclosing(stream) as events:
            if isinstance(events, Stream):
                events.divert(feed.add_deltas)
            async for event in events:
                if type(event) is str:
                    if event and add(event, len(event)):
                        await feed.wait()
                elif type(event) is KeepAlive:
                    if self._now() >= kept_alive + min(KEEP_ALIVE_SECONDS, self._host.agent.policy.stall_timeout / 4):
                        kept_alive = self._now()
                        self._host.handle(e.KeptAlive(kept_alive, attempt))
                else:
                    for inner in getattr(event, "events", None) or (event,):
                        if isinstance(inner, Finish):
                            finish = inner
                        elif isinstance(inner, ToolCall):
                            calls.append(inner)
                    if add(event, 0):
                        await feed.wait()
        return finish, calls

    def _failure(self, command: c.StartAttempt | c.Summarise, error: BaseException) -> e.Failed:
        failed = partial(e.Failed, self._now(), command.attempt)
        if isinstance(error, ToolError):  # another attempt would get the same answer from the ledger
            return failed(mend(str(error)), "permanent")
        if isinstance(error, ContinuationRefused):
            return failed(error.cause, "misfit", detail=error.detail)
        if isinstance(error, ModelError):
            kind: Literal["transient", "permanent"] = "transient" if error.transient else "permanent"
            return failed(error.cause, error.refusal or kind, error.retry_after, error.window, error.detail)
        log_exception("attempt failed", error, **named(self._host, command.turn.turn))
        advice = wrong_loop(error, "The agent")
        if advice:
            return failed(advice, "permanent")
        return failed(f"the agent raised {type(error).__name__}.")


def _item_of(chunk: object, encode: Callable[[Json], bytes]) -> bytes | Json:
    """A producer's chunk is encoded at once, since the producer may change the dict when it goes on."""
    if not isinstance(chunk, dict):
        raise ModelError(f"A producer yields dicts or text, not {type(chunk).__name__}.")
    try:
        return encode(chunk)
    except UnicodeEncodeError:
        return dict(chunk)  # the core rejoins the halves
    except TypeError as error:
        raise ModelError(f"The producer yielded a chunk that is not JSON: {error}") from None
