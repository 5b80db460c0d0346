"""One streamed request to a provider.

The SDK supplies the URL, credentials, headers and proxies. Its typed layer is bypassed in both directions: it costs
more for each token than the rest of the server, and its accumulators repair cut tool arguments.

The response's bytes go through a `Splitter`, and the data of each event goes to the provider's `Reader`. A response is
*whole* once the provider has given a finish reason. Only then are its tool calls and its `Finish` yielded. A stream
that ends before that yields no `Finish`, which tells the core that the response was cut.
"""

import importlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, Protocol, cast

import anyio

from perdure.adapters.models.clients import Clients, Sdk
from perdure.adapters.models.failures import Reported, from_status, secrets_in
from perdure.adapters.models.model import ContinuationRefused, ModelError
from perdure.adapters.models.sse import Splitter
from perdure.adapters.tracing import otel
from perdure.core.model import KeepAlive, ModelEvent
from perdure.core.request import ModelRequest
from perdure.core.text import Json, dumps, loads

if TYPE_CHECKING:
    import httpx2

OPENAI = Sdk("openai", "AsyncOpenAI", "OpenAIError", "OPENAI_API_KEY")
ANTHROPIC = Sdk("anthropic", "AsyncAnthropic", "AnthropicError", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")

# Usage can follow the finish reason, and only a body read to its end leaves a connection fit for reuse.
TRAILER_SECONDS = 1

# Bytes that hold no output are a sign of life, but not worth reporting this soon after another.
KEEP_ALIVE_SECONDS = 0.05

CannotContinue = Callable[[ModelError], bool]
"""Whether an error means that the provider will not continue this way."""


class Reader(Protocol):
    """Turns one response's events into ours."""

    @property
    def whole(self) -> bool:
        """Whether the provider has given a finish reason."""

    def read(self, data: bytes) -> Iterable[ModelEvent]: ...

    def finish(self) -> Iterable[ModelEvent]:
        """The last events of a whole response."""


class Endpoint:
    """`extras` are fields that we add to a body unasked, each with a phrase that a server refuses it by.

    Servers that imitate an API differ in which of those they know, so one that is refused is left out from then on.
    """

    def __init__(
        self,
        sdk: Sdk,
        base_url: str | None,
        api_key: str | None,
        headers: Mapping[str, str] | None,
        client: object,
        extras: Mapping[str, str],
    ) -> None:
        self.clients = Clients(sdk, base_url, api_key, client)
        self._extras = extras
        self._unwanted: set[str] = set()
        self._options: Json = {"max_retries": 0, "headers": dict(headers or {})}
        if sdk is OPENAI:
            self._options["security"] = {"bearer_auth": True}  # or an admin key in the environment could be sent

    async def stream(
        self, path: str, body: Json | None, reader: Reader, cannot_continue: CannotContinue | None
    ) -> AsyncGenerator[ModelEvent, None]:
        """POST `body`, or GET if there is none."""
        split = Splitter().feed
        read = reader.read
        had_events = False
        try:
            async with self.open(path, body) as response, aclosing(response.aiter_bytes()) as chunks:
                chunk: bytes | None = b""
                heard = time.monotonic()
                while chunk is not None:
                    try:
                        chunk = await (_trailer(chunks) if reader.whole else anext(chunks, None))
                    except Exception as error:
                        raise _lost(error) from None
                    now = time.monotonic()
                    for data in split(b"\n" if chunk is None else chunk):  # some servers omit the last blank line
                        had_events = True
                        for event in read(data):
                            heard = now
                            yield event
                    if chunk and now - heard > KEEP_ALIVE_SECONDS and not reader.whole:
                        heard = now
                        yield KeepAlive()
        except ModelError as error:
            if cannot_continue and error.detail and cannot_continue(error):
                raise ContinuationRefused(error.cause, detail=error.detail) from None
            raise
        if reader.whole:
            for event in reader.finish():
                yield event
        elif not had_events and "event-stream" not in response.headers.get("content-type", "event-stream"):
            raise ModelError("the provider's answer is not an event stream: check base_url")

    @asynccontextmanager
    async def open(self, path: str, body: Json | None) -> AsyncIterator["httpx2.Response"]:
        async with AsyncExitStack() as stack:
            try:
                client = await stack.enter_async_context(self.clients.lend())
                response = await self._negotiate(client, path, body)
            except Exception as error:
                known = self._failure(error)
                if known:
                    raise known from None
                raise
            try:
                yield response
            except Reported as event:
                raise from_status(None, response.headers, event.error, secrets_in(response.request.headers)) from None
            finally:
                with anyio.CancelScope(shield=True):
                    await response.aclose()

    async def _negotiate(self, client: Any, path: str, body: Json | None) -> "httpx2.Response":
        if body is None:
            return await self._send(client, path, None)
        body = {name: value for name, value in body.items() if name not in self._unwanted}
        try:
            return await self._send(client, path, body)
        except Exception as error:
            extra = self._extra_refused_by(error)
            if extra is None or extra not in body:
                raise
        del body[extra]
        response = await self._send(client, path, body)
        self._unwanted.add(extra)  # only now, since an error may just have quoted the phrase from a prompt
        return response

    def _extra_refused_by(self, error: Exception) -> str | None:
        known = self._failure(error)
        if known is None or known.detail is None or known.detail.status not in (400, 422):
            return None
        for name, phrase in self._extras.items():
            if known.detail.param.startswith(name) or phrase in known.detail.message.lower():
                return name
        return None

    async def _send(self, client: Any, path: str, body: Json | None) -> "httpx2.Response":
        import httpx2

        request: Json = {"cast_to": httpx2.Response, "stream": True, "options": self._options}
        # The SDK returns the bare response and never uses this class, but Logfire's instrumentation requires one.
        request["stream_cls"] = importlib.import_module(self.clients.sdk.module).AsyncStream
        send = client.get if body is None else client.post
        # Azure's client routes by the body's model, and instrumentation of the SDK describes the body.
        sdk_reads_fields = self.clients.ready_made is not None or otel.is_on()
        if body is not None and sdk_reads_fields:
            request["body"] = loads(dumps(body))
        elif body is not None:
            request["content"] = dumps(body)
        try:
            response = await send(path, **request)
        except Exception as error:
            if not isinstance(error.__cause__, httpx2.RemoteProtocolError | httpx2.ReadError | httpx2.WriteError):
                raise
            # A server may close a kept connection just as it is used again. llama.cpp does after each stream.
            response = await send(path, **request)
        return cast("httpx2.Response", response)

    def _failure(self, error: Exception) -> ModelError | None:
        import httpx2

        names = self.clients.sdk
        sdk = importlib.import_module(names.module)
        if isinstance(error, sdk.APIStatusError):
            response = error.response
            return from_status(error.status_code, response.headers, error.body, secrets_in(response.request.headers))
        if isinstance(error, (sdk.APIConnectionError, httpx2.TransportError)):
            return _lost(error.__cause__ or error)
        # With no credentials, one SDK raises its own error and the other a TypeError.
        if isinstance(error, (getattr(sdk, names.error_class), TypeError)) and "api_key" in str(error):
            return ModelError(f"the model has no API key: pass api_key or set {names.key_variable}")
        return None


class OnEndpoint:
    """What the runtime may call on a model that talks to a provider, besides `stream`."""

    _endpoint: Endpoint

    def warm(self) -> None:
        """Import the SDK now, so that the first call does not wait for it. Blocks; safe in any thread."""
        self._endpoint.clients.warm()

    async def aclose(self) -> None:
        """Close this event loop's connections. Running streams finish first, and the model stays usable."""
        await self._endpoint.clients.aclose()


def continuation_refusal(request: ModelRequest) -> CannotContinue | None:
    """A provider that calls a prefill or an anchor request invalid is taken to refuse that way of continuing."""
    if request.continuation in ("prefill", "anchor"):
        return lambda error: status_of(error) in (400, 422) and error.refusal != "too-long" and not error.transient
    return None


def status_of(error: ModelError) -> int | None:
    return error.detail.status if error.detail else None


async def _trailer(chunks: AsyncIterator[bytes]) -> bytes | None:
    """A response that is whole stays whole, whatever then happens to its connection."""
    with anyio.move_on_after(TRAILER_SECONDS), suppress(Exception):
        return await anext(chunks, None)
    return None


def _lost(error: BaseException) -> ModelError:
    return ModelError(f"the connection to the provider failed ({type(error).__name__})", transient=True)
