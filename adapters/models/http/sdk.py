"""One request through the provider's SDK, which supplies the URL, credentials, headers and proxies.

Its typed layer is bypassed in both directions: it costs more for each token than the rest of the server, and its
accumulators repair cut tool arguments.
"""

import importlib
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Any

import anyio
import httpx2

from perdure.adapters.models.http.clients import Clients
from perdure.adapters.models.http.response import Take, lost
from perdure.adapters.models.http.target import OPENAI, Api
from perdure.adapters.models.model import ModelError
from perdure.core.text import Json, dumps, loads


class SdkResponse:
    def __init__(self, response: httpx2.Response, loan: AsyncExitStack) -> None:
        self.url = str(response.url)
        self.status = response.status_code
        self.headers = response.headers
        self.request_headers = response.request.headers
        self.can_wait = False
        self._response = response
        self._chunks: Any = response.aiter_bytes()
        self._loan = loan

    async def read(self, take: Take) -> bool:
        try:
            async for chunk in self._chunks:
                if take(chunk):
                    return False
        except Exception as error:
            raise lost(type(error).__name__) from None
        return True

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            async with self._loan:
                await self._chunks.aclose()
                await self._response.aclose()


async def send(clients: Clients, headers: Mapping[str, str], path: str, body: Json | None) -> SdkResponse:
    """POST `body`, or GET if there is none."""
    async with AsyncExitStack() as loan:
        try:
            client = await loan.enter_async_context(clients.lend())
            response = await _request(clients.api, client, headers, path, body)
        except Exception as error:
            known = _failure(clients.api, error)
            if known:
                raise known from None
            raise
        return SdkResponse(response, loan.pop_all())


async def _request(api: Api, client: Any, headers: Mapping[str, str], path: str, body: Json | None) -> Any:
    sdk = importlib.import_module(api.sdk)
    options: Json = {"max_retries": 0, "follow_redirects": False, "headers": dict(headers)}
    if api is OPENAI:
        options["security"] = {"bearer_auth": True}  # or an admin key in the environment could be sent
    # The SDK returns the bare response and never uses `stream_cls`, but Logfire's instrumentation requires one.
    request: Json = {"cast_to": httpx2.Response, "stream": True, "stream_cls": sdk.AsyncStream, "options": options}
    if body is not None:  # as fields, since Azure's client routes by the model, and instrumentation describes them
        request["body"] = loads(dumps(body))
    call = client.get if body is None else client.post
    try:
        return await call(path, **request)
    except sdk.APIStatusError as error:
        return error.response


def _failure(api: Api, error: Exception) -> ModelError | None:
    no_key = ModelError(f"the model has no API key: pass api_key or set {api.key_variables[0]}")
    if isinstance(error, ModuleNotFoundError) and error.name == api.sdk:
        return no_key  # the SDK was wanted only to look for other credentials
    sdk = importlib.import_module(api.sdk)
    if isinstance(error, (sdk.APIConnectionError, httpx2.TransportError)):
        return lost(type(error.__cause__ or error).__name__)
    # With no credentials, one SDK raises its own error and the other a TypeError.
    if isinstance(error, (getattr(sdk, api.error_class), TypeError)) and "api_key" in str(error):
        return no_key
    return None
