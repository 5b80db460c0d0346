import anyio
import pytest

from perdure.adapters.runtime.batching import ALONE, LARGEST, Batching
from tests.adapters.frameworks.scripted import on_asyncio


class Store:
    def __init__(self, faulty=None):
        self.calls = []
        self.done = []
        self._faulty = faulty

    async def call(self, items):
        keys = list(items)
        self.calls.append(keys)
        await anyio.sleep(0.01)
        if self._faulty in keys:
            raise LookupError(self._faulty)
        self.done += keys


@on_asyncio
async def test_a_burst_shares_calls_and_nobody_returns_before_its_own_is_done():
    store = Store()
    batching = Batching(store.call)

    async def ask(key):
        await batching(key, None)
        assert key in store.done

    async with anyio.create_task_group() as tasks:
        for key in range(ALONE + LARGEST + 2):
            tasks.start_soon(ask, key)
    assert [len(call) for call in store.calls] == [*[1] * ALONE, LARGEST, 2]


@on_asyncio
async def test_a_fault_or_a_cancellation_reaches_only_its_own_caller():
    faulty = ALONE + 2
    store = Store(faulty)
    batching = Batching(store.call)

    async def fail():
        with pytest.raises(LookupError):
            await batching(faulty, None)

    async def give_up(key):
        with anyio.move_on_after(0.001):
            await batching(key, None)

    for first_of_the_batch in (batching, lambda key, _: give_up(key)):
        store.done.clear()
        async with anyio.create_task_group() as tasks:
            for key in range(ALONE):
                tasks.start_soon(batching, key, None)
            tasks.start_soon(first_of_the_batch, ALONE, None)
            tasks.start_soon(batching, ALONE + 1, None)
            tasks.start_soon(fail)
        assert ALONE + 1 in store.done
