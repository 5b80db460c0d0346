"""Chooses the way for each request of one model. Neither libcurl nor an SDK is imported until it is needed."""

import importlib
import sys
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import urljoin, urlsplit

import anyio

from perdure.adapters.models.http.clients import Clients
from perdure.adapters.models.http.response import Response
from perdure.adapters.models.http.target import Api, Target, target_of
from perdure.adapters.models.model import ModelError
from perdure.adapters.tracing import otel
from perdure.core.model import ProviderDetail
from perdure.core.text import Json, dumps

MAX_REDIRECTS = 3


class Sender:
    def __init__(
        self, api: Api, base_url: str | None, api_key: str | None, headers: Mapping[str, str] | None, client: object
    ) -> None:
        self._clients = Clients(api, base_url, api_key, client)
        self._api = api
        self._base_url = base_url
        self._api_key = api_key
        self._headers = dict(headers or {})
        self._target: Target | None = None

    def warm(self) -> None:
        if not self._needs_sdk():
            importlib.import_module("perdure.adapters.models.http.transfer")
            importlib.import_module("urllib.request")
        else:
            with suppress(ModuleNotFoundError):  # a request will then ask for a key
                self._clients.warm()

    async def send(self, path: str, body: Json | None) -> Response:
        """POST `body`, or GET if there is none. The key follows a redirect only within the same origin."""
        response = await self._send(path, body)
        redirects = 0
        while 300 <= response.status < 400:
            await response.aclose()
            location = urljoin(response.url, response.headers.get("location", ""))
            keeps_the_request = response.status in (307, 308) and _origin(location) == _origin(response.url)
            if not keeps_the_request or redirects == MAX_REDIRECTS:
                cause = f"the provider answered HTTP {response.status}, a redirect that is not followed: check base_url"
                detail = ProviderDetail(status=response.status, message=f"It leads to {_origin(location)[:200]}")
                raise ModelError(cause, detail=detail)
            redirects += 1
            response = await self._send(location, body)
        return response

    async def aclose(self) -> None:
        await self._clients.aclose()
        if self._target:
            from perdure.adapters.models.http.pump import Pump

            Pump.retire()

    def _needs_sdk(self) -> bool:
        """Only the SDK knows a client's own settings, and credentials other than a key, such as Anthropic's profiles.

        Instrumentation such as Logfire's sees only what goes through the SDK, and has imported it.
        """
        may_be_instrumented = self._api.sdk in sys.modules and otel.is_on()
        has_key = self._target or self._api.key(self._api_key, self._base_url)
        return self._clients.ready_made is not None or may_be_instrumented or not has_key

    async def _send(self, path: str, body: Json | None) -> Response:
        if self._needs_sdk():
            if "httpx2" not in sys.modules:
                await anyio.to_thread.run_sync(importlib.import_module, "httpx2", abandon_on_cancel=True)
            from perdure.adapters.models.http import sdk

            return await sdk.send(self._clients, self._headers, path, body)
        from perdure.adapters.models.http import transfer

        if self._target is None:
            key = self._api.key(self._api_key, self._base_url) or ""
            self._target = target_of(self._api, self._base_url, key, self._headers)
        return await transfer.send(self._target, path, None if body is None else dumps(body))


def _origin(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}".lower()
