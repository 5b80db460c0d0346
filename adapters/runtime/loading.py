"""Reads conversations from the store and claims them, many in each call."""

from collections.abc import Collection, Mapping
from itertools import islice
from typing import NamedTuple, NoReturn

import anyio

from perdure.adapters.runtime.batching import Batching
from perdure.adapters.runtime.process import Process, persistently
from perdure.adapters.runtime.room import UNLOADABLE, Room
from perdure.core.events import Recalled
from perdure.core.inputs import Input, Submit
from perdure.core.log import Recall, Row
from perdure.storage import Claim, Found, Key, StoreUnavailable

CLAIMS_AT_ONCE = 200


class _Read(NamedTuple):
    """How a room stood when a read for it began."""

    generation: int
    committed: int
    doubted: Row | None
    """After an outage its last known row is read again, since a replica that lags may have taken over."""

    @property
    def after(self) -> int:
        return self.doubted.seq - 1 if self.doubted else self.committed


class Loading:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._store = process.store
        self._claims: dict[Room, anyio.Event] = {}
        self._claims_wanted = anyio.Event()
        self._read_one = Batching[Room, None](self.read)
        self._release_one = Batching[Key, int](self._store.release)

    # Reading

    async def catch_up(self, room: Room) -> None:
        faults = room.faults
        may_claim = not room.core.owned and self._process.now() >= room.shunned_until
        if may_claim and not self._store.shared:
            # On a single-process store, claim at load, so that a send needs no second store call.
            await self.claim(room).wait()
        # Among other nodes even an owner must look: it may have been frozen, and have lost the conversation.
        is_current = room.core.owned and not self._store.shared
        while not is_current and room.faults == faults:
            generation = room.generation
            await self._read_one(room, None)
            is_current = room.generation == generation
        if room.faults != faults:
            raise StoreUnavailable(UNLOADABLE)

    async def read(self, rooms: Collection[Room]) -> None:
        outages = self._store.outages
        reads = {room: _read_for(room, outages) for room in rooms}
        found = await self._store.read({room.key: read.after for room, read in reads.items()})
        overtaken = [room for room, read in reads.items() if _is_overtaken(room, read)]
        for room, read in reads.items():
            if room.generation != read.generation or room in overtaken:
                continue
            rows = found.get(room.key, [])
            room.note_checked(outages)
            is_polling = room.core.busy and read.after > 0  # a read from 0 is a load, which may skip any rows
            if read.doubted and not _still_holds(rows, read.doubted, polling=is_polling):
                room.rewound()
            else:
                room.learn(rows)
        if overtaken:
            await self.read(overtaken)

    async def recall(self, room: Room, recall: Recall) -> None:
        generation = room.generation
        if recall.spans is None:
            found = Found(marks=[], rows=await self._store.read_kept(room.key))
        else:
            found = await self._store.find(room.key, recall.spans)
        past_is_there = bool(found.rows) and found.rows[0].seq <= recall.base
        if self._store.shared and not (room.core.owned and past_is_there):
            await self.catch_up(room)  # what is missing may have been cleared by another node
        if room.generation == generation:
            room.handle(Recalled(self._process.now(), recall, found.rows, found.marks))

    # Claiming

    async def claim_for(self, room: Room, input: Input) -> None:
        """A first message saves a trip by presuming that the conversation is new. If it is not, we are fenced."""
        seems_new = isinstance(input, Submit) and room.core.head == 0 and room.generation == 0
        claim = self._store.presume(room.key) if seems_new and room not in self._claims else None
        if claim:
            room.acquire(claim)
        else:
            await self.claim(room).wait()

    def claim(self, room: Room) -> anyio.Event:
        if room not in self._claims:
            room.pin()
            self._claims[room] = anyio.Event()
            self._claims_wanted.set()
        tried = self._claims[room]
        if self._process.closed:
            tried.set()
        return tried

    async def claim_forever(self) -> NoReturn:
        try:
            while True:
                await self._claim_next()
        finally:
            for tried in self._claims.values():
                tried.set()

    async def _claim_next(self) -> None:
        if not self._claims:
            self._claims_wanted = anyio.Event()
            await self._claims_wanted.wait()
        rooms = list(islice(self._claims, CLAIMS_AT_ONCE))
        unowned = [room for room in rooms if not room.core.owned]
        if unowned and not self._process.closing:
            await self._claim(unowned)
        for room in rooms:
            self._claims.pop(room).set()
            room.unpin()

    async def _claim(self, rooms: list[Room]) -> None:
        try:
            generations, claims = await persistently(lambda: self._try_to_claim(rooms))
        except Exception as error:  # such as one corrupt page, which must not stop the others from loading
            if len(rooms) == 1:
                rooms[0].abandon(error)
                return
            for room in rooms:
                await self._claim([room])
            return
        for room, generation in zip(rooms, generations, strict=True):
            claim = claims.get(room.key)
            if claim and (self._process.closing or room.generation != generation):
                self.release({room.key: claim.epoch})
            elif claim:
                room.acquire(claim)

    async def _try_to_claim(self, rooms: list[Room]) -> tuple[list[int], dict[Key, Claim]]:
        doubted = [room for room in rooms if room.checked != self._store.outages]
        if doubted:
            await self.read(doubted)
        reads = {room: _Read(room.generation, room.core.committed, doubted=None) for room in rooms}
        claims = await self._store.claim({room.key: read.after for room, read in reads.items()})
        if any(_is_overtaken(room, read) for room, read in reads.items()):
            return await self._try_to_claim(rooms)
        return [read.generation for read in reads.values()], claims

    async def give_up(self, key: Key, epoch: int) -> None:
        await persistently(lambda: self._release_one(key, epoch))

    def release(self, epochs: Mapping[Key, int]) -> None:
        self._process.spawn("release", persistently, lambda: self._store.release(epochs))


def _read_for(room: Room, outages: int) -> _Read:
    doubted = room.last if room.checked != outages else None
    return _Read(room.generation, room.core.committed, doubted)


def _is_overtaken(room: Room, read: _Read) -> bool:
    """A load leaves rows out, so it does not follow on from another load that the room has taken meanwhile."""
    return read.after == 0 and room.core.committed > read.committed


def _still_holds(rows: list[Row], known: Row, *, polling: bool) -> bool:
    """Whether rows that were read from `known` on continue the log that ended with it."""
    if not rows:
        return False
    # Packing may have deleted our last known row. That is safe only if we were polling; otherwise a failover may have
    # lost rows, so reload.
    return rows[0] == known or (polling and rows[0].seq > known.seq)
