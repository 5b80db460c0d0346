"""Erases a conversation from the app's checkpointer."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeAlias

from langgraph.checkpoint.base import BaseCheckpointSaver

CONVERSATION = "perdure_conversation"
"""In the metadata of each checkpoint."""
WIND_UP_SECONDS = 5.0

_Work: TypeAlias = defaultdict[str, set[asyncio.Future[None]]]


class Threads:
    """A run that was stopped may still be writing, and a new one must not write to what is being erased."""

    def __init__(self) -> None:
        self._runs: _Work = defaultdict(set)
        self._erasures: _Work = defaultdict(set)

    @asynccontextmanager
    async def running(self, conversation: str) -> AsyncIterator[None]:
        while conversation in self._erasures:
            await asyncio.wait(self._erasures[conversation])
        with _under_way(self._runs, conversation):
            yield

    async def erase(self, app: BaseCheckpointSaver[Any], conversation: str) -> None:
        """Delete each thread that a turn of the conversation has written to."""
        with _under_way(self._erasures, conversation):
            if conversation in self._runs:
                await asyncio.wait(self._runs[conversation], timeout=WIND_UP_SECONDS)
            checkpoints = app.alist(None, filter={CONVERSATION: conversation})
            for thread in {found.config["configurable"]["thread_id"] async for found in checkpoints}:
                await app.adelete_thread(thread)


@contextmanager
def _under_way(work: _Work, conversation: str) -> Iterator[None]:
    done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    work[conversation].add(done)
    try:
        yield
    finally:
        done.set_result(None)
        work[conversation].remove(done)
        if not work[conversation]:
            del work[conversation]
