"""Short ways to say what the storage tests write and wait for."""

import anyio
import pytest

from perdure.core.log import Append, Row
from perdure.storage import StoreError, StoreUnavailable, Write, open_store

A = ("agent", "a")
B = ("agent", "b")
C = ("agent", "c")
PATIENCE = 20


def kept(*seqs):
    return [Row(seq, True, b"kept %d" % seq) for seq in seqs]


def chunks(*seqs):
    return [Row(seq, False, b"chunk %d" % seq) for seq in seqs]


async def own(store, key=A):
    return (await store.claim({key: 0}))[key].epoch


async def write(store, key, epoch, rows, **changes):
    """Whether the write was accepted."""
    return not await store.commit([Write(key, epoch, Append(rows, **changes))])


async def begin(store, key=A):
    """Claim a conversation and leave it running, with row 1. Returns the epoch."""
    epoch = await own(store, key)
    assert await write(store, key, epoch, kept(1), status="running")
    return epoch


async def log(store, key=A, after=0):
    return (await store.read({key: after})).get(key, [])


async def refusal(url, **options):
    """Why the store does not open."""
    with pytest.raises(StoreError) as raised:
        async with open_store(url, **options):
            pass
    return str(raised.value)


async def hear(store, kind, key=A):
    """The first news that lists `key` under `kind`."""
    with anyio.fail_after(PATIENCE):
        while True:
            news = await store.news(["agent"])
            if key in getattr(news, kind):
                return news


async def eventually(attempt):
    """Repeat a call until it neither fails nor gives something false."""
    with anyio.fail_after(PATIENCE):
        while True:
            try:
                result = await attempt()
                if result:
                    return result
            except StoreUnavailable:
                pass
            await anyio.sleep(0.02)
