"""Calls the model or the producer, and reports what it yields and how it ends."""

from collections.abc import AsyncIterable
from contextlib import AsyncExitStack, aclosing
from functools import partial
from typing import Any, NamedTuple

import anyio

from perdure.adapters.hooks import Turn
from perdure.adapters.models.model import ContinuationRefused, ModelError
from perdure.adapters.runtime.cancellation import cancelled_once
from perdure.adapters.runtime.committer import Committer, Feed
from perdure.adapters.runtime.faults import is_fault, wrong_loop
from perdure.adapters.runtime.host import Host, named
from perdure.adapters.runtime.settings import Settings, TurnSettings
from perdure.adapters.runtime.tool_runs import ToolRuns
from perdure.adapters.telemetry import log_exception, root_of
from perdure.adapters.tools import ToolError
from perdure.core import commands as c
from perdure.core import events as e
from perdure.core.model import Finish, ToolCall
from perdure.core.request import model_request
from perdure.core.text import mend


class _Running(NamedTuple):
    scope: anyio.CancelScope
    feed: Feed


class Attempts:
    def __init__(self, host: Host, committer: Committer) -> None:
        self._host = host
        self._now = host.process.now
        self._committer = committer
        self._running: dict[str, _Running] = {}
        self.settings = TurnSettings(host.agent, lambda submitted: self._turn(host.core.standing(submitted)))
        self.tools = ToolRuns(host, self.settings, self.flush)

    def start(self, command: c.StartAttempt) -> None:
        running = _Running(anyio.CancelScope(), Feed(self._committer, command.attempt, self._host.handle))
        self._running[command.attempt] = running
        self._host.process.spawn("attempt", self._run, command, running)

    def cancel(self, command: c.CancelAttempt) -> None:
        running = self._running.pop(command.attempt, None)
        if running:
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
        return Turn(*host.key, host.agent.policy.codec, command, partial(self.tools.effect, command.attempt))

    async def _run(self, command: c.StartAttempt, running: _Running) -> None:
        with running.scope:
            try:
                end = await cancelled_once(self._attempt, command, running.feed)
            except BaseException as error:
                if not is_fault(error):
                    raise
                end = self._failure(command, root_of(error))
            if running.scope.cancel_called:
                return
            running.feed.drain(end.now)
            self._running.pop(command.attempt, None)
            self._host.handle(end)

    async def _attempt(self, command: c.StartAttempt, feed: Feed) -> e.Finished | e.Failed:
        agent = self._host.agent
        turn = self._turn(command)
        settings = await self.settings.of(command.turn, turn)
        if agent.producer is None:
            return await self._generate(command, turn, settings, feed)
        self._host.handle(e.Prepared(self._now(), command.attempt, agent.policy.continuation, settings.limit))
        await self._produce(agent.producer(turn), feed)
        return e.Finished(self._now(), command.attempt)

    async def _produce(self, chunks: AsyncIterable[Any], feed: Feed) -> None:
        if not isinstance(chunks, AsyncIterable):
            getattr(chunks, "close", lambda: None)()
            raise ModelError("A producer must be an async generator: `async def`, with `yield`.")
        encode = self._host.agent.policy.codec.encode
        add = feed.add
        async with AsyncExitStack() as stack:
            if hasattr(chunks, "aclose"):
                stack.push_async_callback(chunks.aclose)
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
        model = settings.model
        assert model
        self._host.handle(e.Prepared(self._now(), command.attempt, model.continuation, settings.limit))
        if command.strategy not in (None, model.continuation):
            raise ContinuationRefused("the turn's model has changed")
        schemas = [tool.schema for tool in settings.tools.values()]
        request = model_request(command, turn.messages, settings.instructions, schemas)
        finish: Finish | None = None
        calls: list[ToolCall] = []
        add = feed.add
        async with aclosing(model.stream(request)) as events:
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
            return e.Failed(self._now(), command.attempt, "the model's stream ended with no finish reason.")
        planned = [(call, await self.tools.planned(call, command.turn)) for call in calls]
        return e.Finished(self._now(), command.attempt, finish, planned)

    def _failure(self, command: c.StartAttempt, error: BaseException) -> e.Failed:
        failed = partial(e.Failed, self._now(), command.attempt)
        if isinstance(error, ToolError):  # another attempt would get the same answer from the ledger
            return failed(mend(str(error)), "permanent")
        if isinstance(error, ContinuationRefused):
            return failed(error.cause, "misfit")
        if isinstance(error, ModelError):
            return failed(error.cause, "transient" if error.transient else "permanent", error.retry_after)
        log_exception("attempt failed", error, **named(self._host, command.turn.turn))
        advice = wrong_loop(error, "The agent")
        if advice:
            return failed(advice, "permanent")
        return failed(f"the agent raised {type(error).__name__}.")
