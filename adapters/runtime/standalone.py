"""`agent.stream` and `agent.generate`: one turn on a runtime of its own, with its log in memory."""

import asyncio
import contextvars
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import Any

import anyio
from msgspec import UNSET, UnsetType

from perdure.adapters.agent import Agent
from perdure.adapters.chat import Chat
from perdure.adapters.hooks import TurnResult
from perdure.adapters.runtime.runtime import Runtime
from perdure.core.scheduler import check_concurrency
from perdure.core.text import Json


class TurnFailed(Exception):
    def __init__(self, result: TurnResult) -> None:
        super().__init__(result.error)
        self.result = result


class Standalone:
    def __init__(
        self,
        agent: Agent,
        prompt: str | Sequence[Json],
        concurrency: int | UnsetType | None,
        caller: Any,
        fields: Mapping[str, Any] | None,
    ) -> None:
        if concurrency is not UNSET:
            check_concurrency(concurrency)
        if not isinstance(prompt, str) and not (isinstance(prompt, Sequence) and prompt):
            raise ValueError("The prompt must be text, or a list of messages that ends in the user's.")
        self._agent = agent
        self._history: Sequence[Json] = [] if isinstance(prompt, str) else prompt[:-1]
        self._message: str | Json = prompt if isinstance(prompt, str) else prompt[-1]
        self._options = {"tool_call_concurrency": concurrency, "caller": caller, "fields": fields}

    async def generate(self) -> TurnResult:
        async with self._turn() as (chat, request):
            result = await chat.result(request)
        if result.outcome == "failed":
            raise TurnFailed(result)
        return result

    async def stream(self) -> AsyncGenerator[Json, None]:
        async with self._turn() as (chat, request), aclosing(chat.follow(request)) as chunks:
            async for chunk in chunks:
                yield chunk

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[tuple[Chat, str]]:
        """The runtime lives in a detached task, since a generator must not yield from inside a task group."""
        runtime = Runtime(self._agent, "sqlite://")
        ready, finished, gone = anyio.Event(), anyio.Event(), anyio.Event()
        unfinished = True

        async def host() -> None:
            try:
                async with runtime:
                    ready.set()
                    await finished.wait()
                    if unfinished:
                        await runtime.chat(self._agent, "standalone").stop()
            finally:
                ready.set()
                gone.set()

        task = _detach(host)
        try:
            await ready.wait()
            chat = runtime.chat(self._agent, "standalone")
            if self._history:
                await chat.import_messages(self._history)
            yield chat, await chat.send(self._message, **self._options)
            unfinished = False
        finally:
            finished.set()
            with anyio.CancelScope(shield=True):
                await gone.wait()
            del task


def _detach(job: Callable[[], Coroutine[Any, Any, None]]) -> object:
    if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
        return asyncio.create_task(job())
    import trio

    return trio.lowlevel.spawn_system_task(job, context=contextvars.copy_context())
