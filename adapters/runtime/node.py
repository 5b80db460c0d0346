"""One process's conversations: loading, claiming, following other nodes, timers, and handing over."""

import heapq
import logging
import time
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Mapping
from contextlib import asynccontextmanager, suppress
from itertools import islice
from typing import Any, NoReturn

import anyio
from anyio.abc import TaskGroup

from perdure.adapters.agent import Agent
from perdure.adapters.runtime.committer import Committer, persistently
from perdure.adapters.runtime.room import UNLOADABLE, Room
from perdure.adapters.telemetry import Metrics, log, log_exception
from perdure.core import events as e
from perdure.core.log import Row
from perdure.storage import Claim, Key, Store, StoreUnavailable

RECHECK_SECONDS = 1.0
"""Notices are only hints, so conversations with viewers are read again this often."""
STORE_WATCH_SECONDS = 0.25
CLAIMS_AT_ONCE = 200
HANDOVER_SECONDS = 5.0
"""How long a shutdown waits for its last commit, once tools have had their grace."""
TOOL_THREADS = 1024
COLD_DELAY = 0.25
"""A node that is still importing leaves orphans to the others for this long, since they can go on at once."""


class Node:
    def __init__(self, agents: Mapping[str, Agent], store: Store, tasks: TaskGroup, metrics: Metrics) -> None:
        self.agents = agents
        self.store = store
        self.metrics = metrics
        self.rooms: dict[Key, Room] = {}
        self.closing = False
        self._handed_over = False
        self._warming: anyio.Event | None = None
        self._tasks = tasks
        # Wall time for the log, on a clock that cannot step backwards for the timers.
        self._epoch = time.time() - anyio.current_time()
        self.committer = Committer(store, metrics, self.now)
        self.threads = anyio.CapacityLimiter(TOOL_THREADS)
        self._alarms: list[tuple[float, Key]] = []
        self._earlier_alarm = anyio.Event()
        self._claims: dict[Room, anyio.Event] = {}
        self._claims_wanted = anyio.Event()

    def now(self) -> float:
        return self._epoch + anyio.current_time()

    @property
    def store_up(self) -> bool:
        """False while the store has been out of reach for longer than the lease."""
        return self.store.reachable

    def start(self, *, idle: float, retention: float) -> None:
        self.metrics.store_up.set(1)
        for loop in (self.committer.run, self._claim_forever, self._follow_news, self._ring_alarms):
            self._tasks.start_soon(self._vital, loop)
        self._tasks.start_soon(self._vital, self._tidy, idle, retention)
        if self.store.shared:
            self._tasks.start_soon(self._vital, self._recheck)
            self._tasks.start_soon(self._vital, self._watch_store)

    async def _vital(self, loop: Callable[..., Coroutine[Any, Any, NoReturn]], *args: Any) -> None:
        """The node cannot go on without this loop. A host may outlive the node, so say why and free the viewers."""
        try:
            await loop(*args)
        except Exception as error:
            log_exception("node failed", error)
            self.closing = True
            for room in self.rooms.values():
                room.dismiss()
            raise

    def warm_up(self, jobs: Collection[Callable[[], object]]) -> None:
        async def run() -> None:
            try:
                for job in jobs:
                    await anyio.to_thread.run_sync(job, abandon_on_cancel=True)
            finally:
                self._warming = None
                warmed.set()

        warmed = self._warming = anyio.Event()
        self.spawn("warming up", run)

    async def warmed(self) -> None:
        if self._warming:
            await self._warming.wait()

    def spawn(self, what: str, job: Callable[..., Coroutine[Any, Any, object]], *args: Any) -> None:
        """Run a job whose failure must harm nothing else."""

        async def contained() -> None:
            try:
                await job(*args)
            except Exception as error:
                log_exception(f"{what} failed", error)

        self._tasks.start_soon(contained, name=what)

    # Rooms

    @property
    def watched(self) -> bool:
        return any(room.outlets for room in self.rooms.values())

    @asynccontextmanager
    async def room(self, key: Key) -> AsyncIterator[Room]:
        """A conversation, caught up with the store and kept in memory for the block."""
        room = self._room(key)
        room.pins += 1
        try:
            faults = room.faults
            if not (self.store.shared or room.core.owned) and self.now() >= room.shunned_until:
                await self.claim(room).wait()  # alone, owning costs no more than reading, and saves a send the trip
                if room.faults != faults:
                    raise StoreUnavailable(UNLOADABLE)
            # Among other nodes even an owner must look: it may have been frozen, and have lost the conversation.
            while self.store.shared or not room.core.owned:
                generation = room.generation
                await self._read([room])
                if room.faults != faults:
                    raise StoreUnavailable(UNLOADABLE)
                if generation == room.generation:
                    break
            yield room
        finally:
            room.unpin()

    def _room(self, key: Key) -> Room:
        if key not in self.rooms:
            self.rooms[key] = Room(self, self.agents[key[0]], key)
            self.metrics.rooms.inc()
        return self.rooms[key]

    async def _read(self, rooms: Collection[Room]) -> None:
        outages = self.store.outages
        # After an outage the last known row is read again, since a replica that lags may have taken over.
        began = {room: (room.generation, room.last if room.checked != outages else None) for room in rooms}
        found = await self.store.read(
            {room.key: doubted.seq - 1 if doubted else room.core.committed for room, (_, doubted) in began.items()}
        )
        for room, (generation, doubted) in began.items():
            rows = found.get(room.key, [])
            if room.generation != generation:
                continue
            room.checked = outages
            if doubted and not _still_holds(rows, doubted, following=room.core.busy):
                if room.epoch:
                    self.release({room.key: room.epoch})
                room.fenced("the store has lost rows of a conversation")
                continue
            if not rows or rows[-1].seq <= room.core.head:
                continue
            if room.core.owned or room.core.committed < room.core.head:
                room.fenced()
            else:
                room.last = rows[-1]
                room.handle(e.Learned(self.now(), rows))

    # Ownership

    def claim(self, room: Room) -> anyio.Event:
        """Try to become the owner. The event is set once that has been tried."""
        if room not in self._claims:
            room.pins += 1
            self._claims[room] = anyio.Event()
            self._claims_wanted.set()
        return self._claims[room]

    async def _claim_forever(self) -> NoReturn:
        while True:
            if not self._claims:
                self._claims_wanted = anyio.Event()
                await self._claims_wanted.wait()
            rooms = list(islice(self._claims, CLAIMS_AT_ONCE))
            await self._claim([room for room in rooms if not room.core.owned and not self.closing])
            for room in rooms:
                self._claims.pop(room).set()
                room.unpin()

    async def _claim(self, rooms: list[Room]) -> None:
        async def attempt() -> tuple[list[int], dict[Key, Claim]]:
            if doubted := [room for room in rooms if room.checked != self.store.outages]:
                await self._read(doubted)
            generations = [room.generation for room in rooms]
            return generations, await self.store.claim({room.key: room.core.committed for room in rooms})

        if not rooms:
            return
        try:
            generations, claims = await persistently(attempt)
        except Exception as error:  # such as one corrupt page, which must not stop the others from loading
            for room in rooms:
                if len(rooms) > 1:
                    await self._claim([room])
                else:
                    room.abandon(error)
            return
        for room, generation in zip(rooms, generations, strict=True):
            if (claim := claims.get(room.key)) is None:
                continue
            if self.closing or room.generation != generation:
                self.release({room.key: claim.epoch})
            else:
                room.epoch = claim.epoch
                room.last = claim.rows[-1] if claim.rows else room.last
                room.handle(e.Acquired(self.now(), claim.rows, claim.inbox))

    def release(self, epochs: Mapping[Key, int]) -> None:
        self.spawn("release", persistently, lambda: self.store.release(epochs))

    async def _follow_news(self) -> NoReturn:
        while True:
            news = await persistently(lambda: self.store.news(self.agents))
            if news.orphans:
                self.spawn("adopting", self._adopt, news.orphans)
            with suppress(StoreUnavailable):  # both are reported or checked again
                changed = filter(None, map(self.rooms.get, news.changed))
                if followed := [room for room in changed if room.pins or room.core.owned or room.core.busy]:
                    await self._read(followed)
                if news.mail:
                    for key, inbox in (await self.store.inbox(news.mail)).items():
                        if key in self.rooms:
                            self.rooms[key].handle(e.Posted(self.now(), inbox))

    async def _adopt(self, orphans: Collection[Key]) -> None:
        if self.store.shared:
            with anyio.move_on_after(COLD_DELAY):
                await self.warmed()
        for room in map(self._room, () if self.closing else orphans):
            if room.core.owned:
                # The report is older than our claim, or another node has owned the conversation since and is gone.
                self.committer.probe(room)
            elif self.now() >= room.shunned_until:
                self.claim(room)

    async def _recheck(self) -> NoReturn:
        while True:
            await anyio.sleep(RECHECK_SECONDS)
            if watched := [room for room in self.rooms.values() if room.core.busy]:
                with suppress(StoreUnavailable):
                    await self._read(watched)

    async def _watch_store(self) -> NoReturn:
        """Once the lease has run out, replies may be going on elsewhere, so viewers are sent to look there."""
        while True:
            await anyio.sleep(STORE_WATCH_SECONDS)
            self.metrics.store_up.set(self.store_up)
            if not self.store_up:
                for room in self.rooms.values():
                    room.dismiss()

    # Time

    def wake(self, room: Room, at: float) -> None:
        room.alarm = at
        if not self._alarms or at < self._alarms[0][0]:
            self._earlier_alarm.set()
        heapq.heappush(self._alarms, (at, room.key))

    async def _ring_alarms(self) -> NoReturn:
        alarms = self._alarms
        while True:
            self._earlier_alarm = anyio.Event()
            with anyio.move_on_after(alarms[0][0] - self.now() if alarms else None):
                await self._earlier_alarm.wait()
            now = self.now()
            while alarms and alarms[0][0] <= now:
                at, key = heapq.heappop(alarms)
                if (room := self.rooms.get(key)) and room.alarm == at:
                    room.tick(now)

    async def _tidy(self, idle: float, retention: float) -> NoReturn:
        while True:
            await anyio.sleep(min(idle, retention, 10.0) / 2)
            cutoff = self.now() - idle
            unused = [
                room for room in self.rooms.values() if not room.pins and room.used < cutoff and not room.core.busy
            ]
            for room in unused:
                del self.rooms[room.key]
            self.metrics.rooms.dec(len(unused))
            if owned := {room.key: room.epoch for room in unused if room.core.owned}:
                self.release(owned)
            with suppress(StoreUnavailable):
                await self.store.expire(retention)

    # Shutting down

    async def hand_over(self, grace: float) -> None:
        """Give every conversation up: at once, or when its running tools have ended or had `grace` seconds."""
        if not self._handed_over:
            self.closing = True
            await self._drain(grace)
            self._handed_over = True

    async def _drain(self, grace: float) -> None:
        for force, patience in ((False, grace), (True, HANDOVER_SECONDS)):
            for room in list(self.rooms.values()):
                room.drain(force=force)
            with anyio.move_on_after(patience):
                while any(room.leaving or (room.strays and not force) for room in self.rooms.values()):
                    await anyio.sleep(0.005)
                return
        log(logging.WARNING, "shut down before every conversation was handed over")


def _still_holds(rows: list[Row], known: Row, *, following: bool) -> bool:
    """Whether rows that were read from `known` on continue the log that ended with it."""
    if not rows:
        return False
    # The row may have been packed away. Only a room that reads all the time cannot have missed a rewind behind that.
    return rows[0] == known or (following and rows[0].seq > known.seq)
