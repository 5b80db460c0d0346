"""One process's conversations: which are in memory, following the other nodes, and handing over.

The node runs a few loops for all its rooms together: the group commit, claims, the store's news, timers and tidying.
"""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import islice
from typing import NoReturn

import anyio

from perdure.adapters.definition import Definition
from perdure.adapters.runtime.alarms import Alarms
from perdure.adapters.runtime.committer import Committer
from perdure.adapters.runtime.loading import Loading
from perdure.adapters.runtime.process import Process, ShuttingDown, persistently
from perdure.adapters.runtime.room import Room
from perdure.adapters.telemetry import log, log_exception
from perdure.core import events as e
from perdure.storage import Key, News, StoreUnavailable

RECHECK_SECONDS = 1.0
"""Notices are only hints, so conversations with viewers are read again this often."""
STORE_WATCH_SECONDS = 0.25
UNSERVED_SECONDS = 30.0
TIDY_SECONDS = 10.0
HANDOVER_SECONDS = 5.0
"""How long a shutdown waits for its last commit, once the grace is over."""
HANDOVER_POLL_SECONDS = 0.005
COLD_DELAY = 0.25
"""A node that is still importing leaves orphans to the others for this long, since they can go on at once."""
MOST_AT_WORK = 2000
FEWEST_DUE = 20
"""With so many conversations in use, a node takes only this many of those that are due, from each survey."""
MOST_ROOMS = 5000
"""Past this, a room that is not in use is dropped without waiting for it to be idle."""
ROOMS_BETWEEN_CHECKS = 1000
"""A burst can make ten times `MOST_ROOMS` between two tidyings, so the count is also checked as it grows."""


class Node:
    def __init__(self, agents: Mapping[str, Definition], process: Process) -> None:
        self.process = process
        self.rooms: dict[Key, Room] = {}
        self._agents = agents
        self._store = process.store
        self._committer = Committer(process)
        self._alarms = Alarms(process.now)
        self._loading = Loading(process)
        self._hurried = False
        self._rooms_made = 0

    def start(self, *, idle: float, retention: float) -> None:
        self.process.metrics.store_up.set(1)
        loops: list[Callable[[], Awaitable[NoReturn]]] = [
            self._committer.run,
            self._loading.claim_forever,
            self._follow_news,
            self._watch_store,
            partial(self._alarms.run, self._ring),
            partial(self._tidy, idle),
            partial(self._expire, retention),
        ]
        if self._store.shared:
            loops.append(self._recheck)
        for loop in loops:
            self.process.spawn_vital(self._vital, loop)
        self.process.spawn("looking for unserved turns", self._warn_of_unserved)

    async def _vital(self, loop: Callable[[], Awaitable[NoReturn]]) -> None:
        """The node cannot go on without this loop. A host may outlive the node, so say why and free the viewers."""
        try:
            await loop()
        except Exception as error:
            log_exception("node failed", error)
            self.close()
            raise

    async def _warn_of_unserved(self) -> None:
        """In a rolling deploy they appear only once the last old node has left, so one look is not enough."""
        known: dict[str, int] = {}
        while True:
            unserved = await persistently(lambda: self._store.unserved(self._agents))
            for agent, count in unserved.items() - known.items():
                log(logging.WARNING, "turns that no agent serves", agent=agent, conversations=count)
            known = unserved
            if not self._store.shared:
                return
            await anyio.sleep(UNSERVED_SECONDS)

    # Rooms

    @property
    def watched(self) -> bool:
        return any(room.outlets for room in self.rooms.values())

    def serves(self, agent: str) -> bool:
        return agent in self._agents

    @asynccontextmanager
    async def room(self, key: Key, *, trust_if_owned: bool = False) -> AsyncIterator[Room]:
        """A conversation, caught up with the store and kept in memory for the block.

        `trust_if_owned` saves the read where a commit comes next or came last, since a commit finds a lost ownership.
        """
        if self.process.closed:
            raise ShuttingDown
        room = self._room(key)
        room.pin()
        try:
            if not (trust_if_owned and room.core.owned):
                await self._loading.catch_up(room)
            yield room
        finally:
            room.unpin()

    def _room(self, key: Key) -> Room:
        if key not in self.rooms:
            agent, _ = key
            shared = (self.process, self._committer, self._alarms, self._loading, self)
            self.rooms[key] = Room(key, self._agents[agent], *shared)
            self.process.metrics.rooms.inc()
            self._rooms_made += 1
            if self._rooms_made % ROOMS_BETWEEN_CHECKS == 0:
                self.process.spawn("dropping rooms", self._thin_out)
        return self.rooms[key]

    def _ring(self, key: Key, now: float) -> None:
        if key in self.rooms:
            self.rooms[key].tick(now)

    async def _tidy(self, idle: float) -> NoReturn:
        while True:
            await anyio.sleep(min(idle, TIDY_SECONDS) / 2)
            self._drop_rooms(unused_since=self.process.now() - idle)
            await self._thin_out()

    async def _thin_out(self) -> None:
        if len(self.rooms) > MOST_ROOMS:
            self._drop_rooms(unused_since=self.process.now())

    async def _expire(self, retention: float) -> NoReturn:
        """After an outage one round can take minutes, so this does not share a loop with `_tidy`."""
        while True:
            await anyio.sleep(min(retention, TIDY_SECONDS) / 2)
            with suppress(StoreUnavailable):
                await self._store.expire(retention)

    def _drop_rooms(self, unused_since: float) -> None:
        unused = [room for room in self.rooms.values() if room.used < unused_since and not _is_in_use(room)]
        owned = {room.key: room.epoch for room in unused if room.core.owned}
        for room in unused:
            self.rooms.pop(room.key).close()
        self.process.metrics.rooms.dec(len(unused))
        if owned:
            self._loading.release(owned)

    # The other nodes

    async def _follow_news(self) -> NoReturn:
        while True:
            news = await persistently(lambda: self._store.news(self._agents))
            if news.orphans:
                self.process.spawn("adopting", self._adopt, self._those_to_adopt(news))
            with suppress(StoreUnavailable):  # both are reported or checked again
                await self._follow(news.changed)
                await self._fetch_mail(news.mail)

    def _those_to_adopt(self, news: News) -> set[Key]:
        """After an outage any number of timers may be due. Those that are left out here are reported again."""
        if len(news.only_due) <= FEWEST_DUE:
            return news.orphans
        vacancies = MOST_AT_WORK - sum(map(_is_in_use, self.rooms.values()))
        return (news.orphans - news.only_due) | set(islice(news.only_due, max(FEWEST_DUE, vacancies)))

    async def _follow(self, changed: Collection[Key]) -> None:
        rooms = [self.rooms[key] for key in changed if key in self.rooms]
        followed = [room for room in rooms if room.core.owned or _is_in_use(room)]
        if followed:
            await self._loading.read(followed)

    async def _fetch_mail(self, keys: Collection[Key]) -> None:
        inboxes = await self._store.inbox(keys) if keys else {}
        for key, inbox in inboxes.items():
            if key in self.rooms:
                self.rooms[key].handle(e.Posted(self.process.now(), inbox))

    async def _adopt(self, orphans: Collection[Key]) -> None:
        if self._store.shared:
            with anyio.move_on_after(COLD_DELAY):
                await self.process.warmed()
        if self.process.closing:
            return
        for room in map(self._room, orphans):
            if room.core.owned:
                # The report is older than our claim, or another node has owned the conversation since and is gone.
                self._committer.probe(room)
            elif self.process.now() >= room.shunned_until:
                self._loading.claim(room)

    async def _recheck(self) -> NoReturn:
        while True:
            await anyio.sleep(RECHECK_SECONDS)
            watched = [room for room in self.rooms.values() if room.core.busy]
            if watched:
                with suppress(StoreUnavailable):
                    await self._loading.read(watched)

    async def _watch_store(self) -> NoReturn:
        """Once the lease has run out, replies may be going on elsewhere, so viewers are sent to look there."""
        while True:
            await anyio.sleep(STORE_WATCH_SECONDS)
            self.process.metrics.store_up.set(self._store.reachable)
            if self._store.shared and not self._store.reachable:
                for room in self.rooms.values():
                    room.dismiss()

    # Shutting down

    async def hand_over(self, grace: float, *, at_once: bool = False) -> None:
        """Give every conversation up, each as soon as that costs nothing, and all after `grace` seconds.

        A second call waits for the same handover. With `at_once`, it ends the grace.
        """
        process = self.process
        self._hurried |= at_once
        if process.closed:
            return
        if not process.closing:
            process.begin_closing()
            # With no other node to serve meanwhile, a response is not worth the wait.
            until = process.now() + grace if self._store.shared else None
            for room in list(self.rooms.values()):
                room.drain(force=False, until=until)
        await self._wait_while(lambda room: not self._hurried and (room.leaving or room.has_strays), grace)
        self._hurried = True
        for room in list(self.rooms.values()):
            room.drain(force=True, until=None)
        if not await self._wait_while(lambda room: room.leaving and not process.closed, HANDOVER_SECONDS):
            log(logging.WARNING, "shut down before every conversation was handed over")
        self.close()

    async def _wait_while(self, holds: Callable[[Room], bool], patience: float) -> bool:
        """Wait until this holds for no room. Returns False if that took too long."""
        with anyio.move_on_after(patience) as waiting:
            while any(map(holds, self.rooms.values())):
                await anyio.sleep(HANDOVER_POLL_SECONDS)
        return not waiting.cancelled_caught

    def close(self) -> None:
        """From now on every call raises `ShuttingDown`, also those that are waiting."""
        self.process.close()
        for room in self.rooms.values():
            room.dismiss()


def _is_in_use(room: Room) -> bool:
    return bool(room.pins) or room.core.busy
