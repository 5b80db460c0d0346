"""A provider's streaming endpoint: sends a request, and makes an error of any answer but a stream."""

import json
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress

from perdure.adapters.models.failures import Reported, from_status, secrets_in
from perdure.adapters.models.http.response import Response
from perdure.adapters.models.http.sender import Sender
from perdure.adapters.models.model import ContinuationRefused, ModelError, status_of
from perdure.adapters.models.reading import Reader, Reading
from perdure.adapters.models.stream import Stream
from perdure.core.model import ModelEvent
from perdure.core.request import ModelRequest
from perdure.core.text import Json

MAX_ERROR_BYTES = 2**20

CannotContinue = Callable[[ModelError], bool]
"""Whether an error means that the provider will not continue this way."""


class Endpoint:
    """`extras` are fields that we add to a body unasked, each with a phrase that a server refuses it by.

    Servers that imitate an API differ in which of those they know, so one that is refused is left out from then on.
    """

    def __init__(self, sender: Sender, extras: Mapping[str, str]) -> None:
        self.sender = sender
        self._extras = extras
        self._unwanted: set[str] = set()

    def stream(
        self, path: str, body: Json | None, reader: Reader, cannot_continue: CannotContinue | None
    ) -> Stream[ModelEvent]:
        """POST `body`, or GET if there is none."""
        reading = Reading(reader)
        return Stream(self._events(path, body, reading, cannot_continue), reading.divert)

    async def open(self, path: str, body: Json | None) -> Response:
        """A successful response, which the caller closes."""
        if body is None:
            return await self._send(path, None)
        body = {name: value for name, value in body.items() if name not in self._unwanted}
        try:
            return await self._send(path, body)
        except ModelError as error:
            extra = self._extra_refused_by(error)
            if extra is None or extra not in body:
                raise
        del body[extra]
        response = await self._send(path, body)
        self._unwanted.add(extra)  # only now, since an error may just have quoted the phrase from a prompt
        return response

    async def _events(
        self, path: str, body: Json | None, reading: Reading, cannot_continue: CannotContinue | None
    ) -> AsyncGenerator[ModelEvent, None]:
        try:
            async with aclosing(await self.open(path, body)) as response:
                del body  # a long chat's is large, and a stream lasts
                while not reading.is_over:
                    for event in await _next_events(reading, response):
                        yield event
        except ModelError as error:
            if cannot_continue and error.detail and cannot_continue(error):
                raise ContinuationRefused(error.cause, detail=error.detail) from None
            raise
        for event in reading.last_events(response):
            yield event

    async def _send(self, path: str, body: Json | None) -> Response:
        response = await self.sender.send(path, body)
        if response.status < 300:
            return response
        async with aclosing(response):
            error = await _error_in(response)
        raise from_status(response.status, response.headers, error, secrets_in(response.request_headers)) from None

    def _extra_refused_by(self, error: ModelError) -> str | None:
        if error.detail is None or error.detail.status not in (400, 422):
            return None
        for name, phrase in self._extras.items():
            if error.detail.param.startswith(name) or phrase in error.detail.message.lower():
                return name
        return None


class OnEndpoint:
    """What the runtime may call on a model that talks to a provider, besides `stream`."""

    _endpoint: Endpoint

    def warm(self) -> None:
        """Import the HTTP client now, so that the first call does not wait for it. Blocks; safe in any thread."""
        self._endpoint.sender.warm()

    async def aclose(self) -> None:
        """Close this event loop's connections. Running streams finish first, and the model stays usable."""
        await self._endpoint.sender.aclose()


def continuation_refusal(request: ModelRequest) -> CannotContinue | None:
    """A provider that calls a prefill or an anchor request invalid is taken to refuse that way of continuing."""
    if request.continuation in ("prefill", "anchor"):
        return lambda error: status_of(error) in (400, 422) and error.refusal != "too-long" and not error.transient
    return None


async def _next_events(reading: Reading, response: Response) -> list[ModelEvent]:
    try:
        return await reading.next_events(response)
    except Reported as event:
        raise from_status(None, response.headers, event.error, secrets_in(response.request_headers)) from None


async def _error_in(response: Response) -> object:
    """The body of an error, as JSON if it is that. The status stands even if the body is cut."""
    body = bytearray()

    def take(chunk: bytes) -> bool:
        body.extend(chunk)
        return len(body) > MAX_ERROR_BYTES

    with suppress(ModelError):
        await response.read(take)
    text = body.decode(errors="replace").strip()
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
