"""`agent.stream` and `agent.generate`: one turn on a runtime of its own, with its log in memory."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from typing import Any

import anyio
from msgspec import UNSET, UnsetType

from perdure.adapters.chat import Chat
from perdure.adapters.definition import Definition
from perdure.adapters.hooks import TurnResult
from perdure.adapters.runtime.detached import detached
from perdure.adapters.runtime.runtime import Runtime
from perdure.core.scheduler import check_concurrency
from perdure.core.text import Json

CONVERSATION = "standalone"


class TurnFailed(Exception):
    def __init__(self, result: TurnResult) -> None:
        super().__init__(result.error)
        self.result = result


class Standalone:
    def __init__(
        self,
        agent: Definition,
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
        """However the block is left, the turn is stopped and the runtime closes in good order."""
        runtime = Runtime(self._agent, "sqlite://")
        running = AsyncExitStack()
        await running.enter_async_context(detached(runtime))
        chat = runtime.chat(self._agent, CONVERSATION)
        finished = False
        try:
            if self._history:
                await chat.import_messages(self._history)
            yield chat, await chat.send(self._message, **self._options)
            finished = True
        finally:
            with anyio.CancelScope(shield=True):
                async with running:
                    if not finished:
                        await chat.stop()
