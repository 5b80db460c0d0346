"""How much clients may have under way in one process: bytes that are not stored yet, and turns that are running.

A client that leaves frees neither, since its message is still stored and its turn still runs. Only what comes through
a route is counted and refused. Recovery, children, timers and server code never pass through here.
"""

from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import anyio
from starlette.exceptions import HTTPException

from perdure.adapters.asgi.door import Visit
from perdure.adapters.runtime.runtime import Runtime
from perdure.core.text import dumps
from perdure.storage import Key

MAX_HELD_BYTES = 256 * 2**20
"""Of requests as they arrived, from their first byte until they are stored."""
SMALL_BYTES = 2**16
"""A request up to this size is always read, so that slow uploads cannot shut ordinary messages out."""
MAX_UNSTORED_BYTES = 16 * 2**20
"""Of requests that have been parsed, which takes several times their size. Further ones wait, unparsed."""
REQUEST_OVERHEAD_BYTES = 2**12
PATIENCE_SECONDS = 10.0
STORE_WATCH_SECONDS = 0.25
STORE_DOWN = "The store is unavailable."


def try_again(reason: str, status: int = 503) -> HTTPException:
    return HTTPException(status, f"{reason} Try again.", {"retry-after": "1"})


class Uploads:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._held = 0
        self._unstored = {"small": 0, "large": 0}
        """Apart, so that a message never waits for room behind someone's photos."""
        self._freed: anyio.Event | None = None

    @contextmanager
    def holding(self) -> Iterator["Upload"]:
        upload = Upload(self)
        try:
            yield upload
        finally:
            self._held -= upload.size

    def hold(self, size: int, of_request: int) -> None:
        if of_request > SMALL_BYTES and self._held + size > MAX_HELD_BYTES:
            raise try_again(f"This server is at its limit of {MAX_HELD_BYTES} bytes of requests under way.")
        self._held += size

    @asynccontextmanager
    async def storing(self, upload: "Upload") -> AsyncIterator[None]:
        """Parse and store a request in this block."""
        kind = "small" if upload.size <= SMALL_BYTES else "large"
        await self._wait_for_room(kind)
        size = upload.size + REQUEST_OVERHEAD_BYTES
        self._unstored[kind] += size
        try:
            yield
        finally:
            self._unstored[kind] -= size
            if self._freed:
                self._freed.set()
                self._freed = None

    async def _wait_for_room(self, kind: str) -> None:
        process = self._runtime.node.process
        deadline = process.now() + PATIENCE_SECONDS
        while process.store.reachable and process.now() < deadline:
            if self._unstored[kind] < MAX_UNSTORED_BYTES:
                return
            self._freed = self._freed or anyio.Event()
            with anyio.move_on_after(STORE_WATCH_SECONDS):
                await self._freed.wait()
        raise try_again(STORE_DOWN)


class Upload:
    """One request's share of the bytes that are held."""

    def __init__(self, uploads: Uploads) -> None:
        self._uploads = uploads
        self.size = 0

    def add(self, size: int) -> None:
        self._uploads.hold(size, of_request=self.size + size)
        self.size += size


class RunningTurns:
    """The conversations that clients have set running. Those that have ended are noticed only at a limit."""

    def __init__(self, runtime: Runtime, most: int, most_per_caller: int) -> None:
        self._runtime = runtime
        self._most = most
        self._most_per_caller = most_per_caller
        self._callers: dict[Key, bytes | None] = {}
        self._counts: Counter[bytes | None] = Counter()
        self._sending: Counter[Key] = Counter()

    @contextmanager
    def sending(self, visit: Visit) -> Iterator[None]:
        """Send in this block. A conversation with an unfinished turn is never refused: its queue has its own limit."""
        key = visit.key
        if self._status(key) != "running" and key not in self._sending:
            self._begin(key, _identity(visit))
        self._sending[key] += 1
        try:
            yield
        finally:
            self._sending[key] -= 1
            if not self._sending[key]:
                del self._sending[key]

    def _begin(self, key: Key, caller: bytes | None) -> None:
        if self._refusal(caller):
            self._forget_ended()
        refusal = self._refusal(caller)
        if refusal and self._status(key) != "waiting":
            raise refusal
        if key in self._callers:
            self._counts[self._callers[key]] -= 1
        self._callers[key] = caller
        self._counts[caller] += 1

    def _refusal(self, caller: bytes | None) -> HTTPException | None:
        if caller is not None and self._counts[caller] >= self._most_per_caller:
            return try_again(f"You are at the limit of {self._most_per_caller} replies in progress.", 429)
        if len(self._callers) >= self._most:
            return try_again(f"This server is at its limit of {self._most} replies in progress.")
        return None

    def _forget_ended(self) -> None:
        self._callers = {key: caller for key, caller in self._callers.items() if self._is_under_way(key)}
        self._counts = Counter(self._callers.values())

    def _is_under_way(self, key: Key) -> bool:
        return key in self._sending or self._status(key) == "running"

    def _status(self, key: Key) -> str | None:
        room = self._runtime.node.rooms.get(key)
        return room.core.state.status if room else None


def _identity(visit: Visit) -> bytes | None:
    """None if no hook tells callers apart. An address would not: behind a proxy, everyone has the same."""
    identity = visit.user or visit.caller
    return None if identity is None or identity is True else dumps(identity)
