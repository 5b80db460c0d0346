"""Turns a burst of store calls, each about one conversation, into a few calls about many.

A thousand children that start together would otherwise queue for a few connections until their calls time out.
"""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Generic, TypeVar

import anyio

K = TypeVar("K")
V = TypeVar("V")

ALONE = 4
"""With fewer calls than this under way, a call is made at once and by itself."""
LARGEST = 200


class _Batch(Generic[K, V]):
    def __init__(self) -> None:
        self.items: dict[K, V] = {}
        self.over = anyio.Event()
        self.succeeded = False


class Batching(Generic[K, V]):
    """`call` must be safe to repeat. An item goes into a call that begins after it was given."""

    def __init__(self, call: Callable[[Mapping[K, V]], Awaitable[None]]) -> None:
        self._call = call
        self._under_way = 0
        self._gathering: _Batch[K, V] | None = None

    async def __call__(self, key: K, value: V) -> None:
        if self._under_way >= ALONE and await self._in_a_batch(key, value):
            return
        self._under_way += 1
        try:
            await self._call({key: value})  # also after a batch has failed, so that each gets only its own error
        finally:
            self._under_way -= 1

    async def _in_a_batch(self, key: K, value: V) -> bool:
        batch = self._gathering
        if batch and len(batch.items) < LARGEST:
            batch.items[key] = value
            await batch.over.wait()
            return batch.succeeded
        batch = _Batch()
        batch.items[key] = value
        try:
            await self._gather(batch)
            with suppress(Exception):
                await self._call(batch.items)
                batch.succeeded = True
        finally:
            batch.over.set()
        return batch.succeeded

    async def _gather(self, batch: _Batch[K, V]) -> None:
        """Let the other tasks that are ready join."""
        self._gathering = batch
        try:
            await anyio.lowlevel.checkpoint()
        finally:
            if self._gathering is batch:
                self._gathering = None
