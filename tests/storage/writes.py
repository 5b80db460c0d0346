"""Short ways to say what the storage tests write and wait for."""

import anyio

from perdure.core.log import Append, Row
from perdure.storage import StoreUnavailable, Write

A, B, C = ("agent", "a"), ("agent", "b"), ("agent", "c")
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


async def hear(store, kind, key=A):
    """The first news that lists `key` under `kind`."""
    with anyio.fail_after(PATIENCE):
        while key not in getattr(news := await store.news(["agent"]), kind):
            pass
    return news


async def eventually(attempt):
    """Repeat a call until it neither fails nor gives something false."""
    with anyio.fail_after(PATIENCE):
        while True:
            try:
                if result := await attempt():
                    return result
            except StoreUnavailable:
                pass
            await anyio.sleep(0.02)
