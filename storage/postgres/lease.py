"""This node among the others: its lease, their deaths, and the hints they exchange. Runs on asyncio.

All of it uses one connection that carries no commits. That connection holds an advisory lock, the node's beacon, which
Postgres frees when the connection drops. A node whose beacon is out or whose lease has expired is deleted by another.
None of this is needed for safety, which rests on epochs alone: a wrong verdict only moves conversations.

One task renews the lease, watches the other nodes and sends hints, and enrols again whenever the connection is lost.
A hint is a notification that starts with its sender's id. Losing one only causes a delay.

    hello           a node has enrolled
    survey NODE     that node, or `EVERYONE`, should look for mail and orphans
    changed KEYS    these conversations have new rows
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from perdure.storage.bulletin import Bulletin
from perdure.storage.postgres.address import Address
from perdure.storage.postgres.connections import FAILURES, Connection, explain, open_session
from perdure.storage.postgres.statements import array
from perdure.storage.store import Key

logger = logging.getLogger("perdure.storage")

WATCH = 0.025
"""Seconds between looks at the other nodes."""
SECOND_LOOK = 0.01
"""A death must be seen twice, this far apart, as a shutdown of Postgres drops connections one by one."""
HINT_GAP = 0.004
"""Seconds of rest after sending hints, in which the next ones gather."""
HINT_BYTES = 7900
"""A notification holds less than 8,000."""
EVERYONE = 0

# Nothing here must outlive a crash, and a renewal must not wait for the disk.
SETTINGS = "SET synchronous_commit = off"
DEAD = "(expires_at < clock_timestamp() OR pg_try_advisory_xact_lock_shared(beacon))"
PEERS = f"SELECT id, {DEAD} FROM perdure.nodes WHERE id <> $1"
REAP = f"""
DELETE FROM perdure.nodes
WHERE id IN (SELECT id FROM perdure.nodes WHERE id = ANY ($1::text::integer[]) AND {DEAD} FOR UPDATE SKIP LOCKED)
"""
RENEW = """
UPDATE perdure.nodes SET expires_at = clock_timestamp() + $2::float8 * interval '1 second' WHERE id = $1 RETURNING true
"""
NOTIFY = "SELECT pg_notify('perdure', hint) FROM unnest($1::text[]) hint"


class Lease:
    def __init__(self, address: Address, period: float, bulletin: Bulletin, on_lost_link: Callable[[], None]) -> None:
        self.node: int | None = None
        self.peers: set[int] = set()
        self.outages = 0
        self._linked = True
        self._renewed_at = time.monotonic()
        self._address = address
        self.period = period
        self._patience = max(period / 3, 1.0)
        self._bulletin = bulletin
        self._on_lost_link = on_lost_link
        self._connection: Connection | None = None
        self._task: asyncio.Task[None] | None = None
        self._wake = asyncio.Event()
        self._changed: set[Key] = set()
        self._unsent: set[str] = set()
        self._suspects: set[int] = set()
        self._renew_at = 0.0
        self._watch_at = 0.0

    @property
    def reachable(self) -> bool:
        return self._linked or time.monotonic() < self._renewed_at + self.period

    async def start(self) -> None:
        connection = await self._enrol()
        for _ in range(2):  # so that a restarted server finds its predecessor's turns at once
            await self._watch(connection)
        await self._send_hints(connection)
        self._task = asyncio.create_task(self._keep(connection))

    async def stop(self) -> None:
        """Leave, so that every conversation of this node can be claimed at once."""
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        connection = self._connection
        if connection:
            with suppress(*FAILURES):
                async with asyncio.timeout(self._patience):
                    await connection.execute("DELETE FROM perdure.nodes WHERE id = $1", self.node)
                    self._unsent.add(f"survey {EVERYONE}")
                    await self._send_hints(connection)
                    await connection.close()
            connection.terminate()

    def announce(self, keys: Iterable[Key]) -> None:
        """Tell the other nodes, if there are any, that these conversations have new rows."""
        if self.peers:
            self._changed.update(keys)
            self._wake.set()

    def prompt(self, node: int) -> None:
        """Have one node, or `EVERYONE` else, look for mail and orphans."""
        if self.peers:
            self._unsent.add(f"survey {node}")
            self._wake.set()

    async def _enrol(self) -> Connection:
        connection = await open_session(self._address, SETTINGS)
        try:
            connection.add_termination_listener(lambda _: self._wake.set())
            await connection.add_listener("perdure", self._hear)
            beacon = secrets.randbits(63)
            self.node = await connection.fetchval("SELECT perdure.enrol($1, $2, $3)", self.node, beacon, self.period)
        except BaseException:
            connection.terminate()
            raise
        self._connection = connection
        self._linked = True
        self._renewed_at = time.monotonic()
        self._unsent.add("hello")
        self._suspects.clear()
        self._renew_at = 0.0
        self._watch_at = 0.0
        self._bulletin.prompt()
        return connection

    async def _keep(self, connection: Connection) -> None:
        while True:
            try:
                await self._serve(connection)
            except Exception as error:
                logger.warning("Node %s lost its lease connection and is reconnecting. %s", self.node, explain(error))
            self._linked = False
            self.outages += 1
            self._on_lost_link()
            lost = connection
            try:
                connection = await self._reconnect()
            finally:
                lost.terminate()  # only now: if it was merely slow, the beacon never went out
            logger.info("Node %s is connected again.", self.node)

    async def _reconnect(self) -> Connection:
        pause = 0.01
        while True:
            with suppress(Exception):
                async with asyncio.timeout(self._patience):
                    return await self._enrol()
            await asyncio.sleep(pause)
            pause = min(pause * 2, self.period / 10, 0.25)

    async def _serve(self, connection: Connection) -> None:
        loop = asyncio.get_running_loop()
        while not connection.is_closed():
            self._wake.clear()
            async with asyncio.timeout(self._patience):
                if time.monotonic() >= self._renew_at:
                    await self._renew(connection)
                if time.monotonic() >= self._watch_at:
                    await self._watch(connection)
                sent = await self._send_hints(connection)
            if sent:
                await asyncio.sleep(HINT_GAP)
            alarm = loop.call_later(min(self._renew_at, self._watch_at) - time.monotonic(), self._wake.set)
            await self._wake.wait()
            alarm.cancel()
        raise ConnectionError("the connection was closed")

    async def _renew(self, connection: Connection) -> None:
        self._renew_at = time.monotonic() + self.period / 5
        if not await connection.fetchval(RENEW, self.node, self.period):
            raise ConnectionError("another node took this one for dead")
        self._renewed_at = time.monotonic()
        await connection.execute("SELECT perdure.evict()")

    async def _watch(self, connection: Connection) -> None:
        self._watch_at = float("inf")
        seen = await connection.fetch(PEERS, self.node)
        peers = {id for id, _ in seen}
        if self.peers - peers:
            self._bulletin.prompt()
        self.peers = peers
        dead = {id for id, is_dead in seen if is_dead}
        confirmed = dead & self._suspects
        if confirmed:
            await connection.execute(REAP, array(list(confirmed)))
            await connection.execute("SELECT perdure.evict()")
            self._unsent.add(f"survey {EVERYONE}")
            self._bulletin.prompt()
        pause = WATCH if peers else min(self.period / 5, 1.0)
        if dead - self._suspects:
            pause = SECOND_LOOK
        self._suspects = dead
        self._watch_at = min(self._watch_at, time.monotonic() + pause)  # a hello may have come meanwhile

    async def _send_hints(self, connection: Connection) -> bool:
        hints = [*self._unsent, *(f"changed {lines}" for lines in _pack(self._changed))]
        self._unsent = set()
        self._changed = set()
        if hints:
            await connection.execute(NOTIFY, [f"{self.node} {hint}" for hint in hints])
        return bool(hints)

    def _hear(self, _connection: object, _pid: int, _channel: str, hint: object) -> None:
        match str(hint).split(" ", 2):
            case [sender, *_] if sender == str(self.node):
                pass
            case [_, "changed", lines]:
                self._bulletin.changed(_unpack(lines))
            case [_, "survey", node] if node in (str(EVERYONE), str(self.node)):
                self._bulletin.prompt()
            case [sender, "hello"] if sender.isdecimal():
                self.peers.add(int(sender))
                self._watch_at = min(self._watch_at, time.monotonic() + WATCH)
                self._wake.set()


def _unpack(lines: str) -> Iterator[Key]:
    fields = lines.replace("\n", "\t").split("\t")
    return zip(fields[::2], fields[1::2], strict=False)


def _pack(keys: Iterable[Key]) -> Iterator[str]:
    """A line for each key, in pieces that fit a notification."""
    rest = "\n".join(map("\t".join, keys)).encode()
    start = 0
    while start < len(rest):
        end = len(rest) if len(rest) - start <= HINT_BYTES else rest.rfind(b"\n", start, start + HINT_BYTES)
        if end < 0:
            return  # an absurdly long key; readers re-check anyway
        yield rest[start:end].decode()
        start = end + 1
