"""The SDK clients of one model: imported late, and kept apart for each event loop."""

import importlib
import ssl
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import anyio
from anyio.lowlevel import current_token
from msgspec import Struct

from perdure.adapters.models.http.response import CONNECT_SECONDS
from perdure.adapters.models.http.target import Api

# A connection pool scans all its connections when a request starts or ends, so one large pool is quadratic.
STREAMS_PER_POOL = 64


class _Pool(Struct):
    """One SDK client, and how many streams use its connections. A retired one closes after the last of them."""

    client: Any
    streams: int = 0
    retired: bool = False


class _Loop:
    """The pools of one event loop."""

    def __init__(self) -> None:
        self.token = current_token()
        self.warming = anyio.Lock()
        self.pools: list[_Pool] = []


class Clients:
    """Lends a client for each request. `ready_made` is the user's own, which is never closed here."""

    def __init__(self, api: Api, base_url: str | None, api_key: str | None, ready_made: object) -> None:
        if ready_made is not None:
            if base_url is not None or api_key is not None:
                raise ValueError("pass either client, or base_url and api_key: a client carries its own")
            if not _is_async_client(ready_made):
                raise TypeError(f"client must be an {api.client_class}, not {type(ready_made).__name__}")
        if base_url is not None and not base_url.lower().startswith(("http://", "https://")):
            raise ValueError(f"base_url must begin with http:// or https://, not {base_url[:12]!r}")
        self.api = api
        self.ready_made = ready_made
        self._base_url = base_url
        self._api_key = api_key
        self._tls: ssl.SSLContext | None = None
        self._thread = threading.local()

    def warm(self) -> None:
        """Do the slow part of a first request: the imports, and loading the certificates."""
        if self._tls is None and self.ready_made is None:
            import httpx2

            tls = httpx2.create_ssl_context()
            self._connect(tls, "unused")  # a first client imports more of the SDK
            self._tls = tls

    @asynccontextmanager
    async def lend(self) -> AsyncIterator[Any]:
        if self.ready_made is not None:
            yield self.ready_made
            return
        loop = self._loop()
        while self._tls is None:
            async with loop.warming:
                if self._tls is None:
                    await anyio.to_thread.run_sync(self.warm, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))
        pool = next((pool for pool in loop.pools if pool.streams < STREAMS_PER_POOL), None)
        if pool is None:
            pool = _Pool(self._connect(self._tls, self.api.key(self._api_key, self._base_url)))
            loop.pools.append(pool)
        pool.streams += 1
        try:
            yield pool.client
        finally:
            pool.streams -= 1
            await _close_if_done(pool)

    async def aclose(self) -> None:
        """Close this event loop's connections, each once its stream has ended. A later request opens new ones."""
        loop = self._loop()
        pools = loop.pools
        loop.pools = []
        for pool in pools:
            pool.retired = True
            await _close_if_done(pool)

    def _loop(self) -> _Loop:
        """A connection belongs to the event loop that opened it, and a thread runs one loop at a time."""
        loop: _Loop | None = getattr(self._thread, "loop", None)
        if loop is None or loop.token != current_token():
            loop = _Loop()
            self._thread.loop = loop
        return loop

    def _connect(self, tls: ssl.SSLContext, key: str | None) -> Any:
        import httpx2

        sdk = importlib.import_module(self.api.sdk)
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=STREAMS_PER_POOL)
        return getattr(sdk, self.api.client_class)(
            base_url=self._base_url,
            api_key=key,
            timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
            http_client=sdk.DefaultAsyncHttpxClient(verify=tls, limits=limits),
        )


def _is_async_client(client: object) -> bool:
    """Told by the name of the base class that both SDKs use, so that neither has to be imported."""
    return any(kind.__name__ == "AsyncAPIClient" for kind in type(client).__mro__)


async def _close_if_done(pool: _Pool) -> None:
    if pool.retired and not pool.streams:
        with anyio.CancelScope(shield=True):
            await pool.client.close()
