"""OpenAI's Responses API, whose background mode lets a new process pick up the stream that a dead one was reading."""

import urllib.parse
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

import anyio

from perdure.adapters.models.body import Author, checked_settings, with_settings
from perdure.adapters.models.endpoint import Endpoint, OnEndpoint, continuation_refusal
from perdure.adapters.models.http.sender import Sender
from perdure.adapters.models.http.target import OPENAI
from perdure.adapters.models.model import ContinuationRefused, ModelError, checked_strategy, status_of
from perdure.adapters.models.openai_responses.reader import Checkpoints, Reader
from perdure.adapters.models.openai_responses.request import items_of, tool_of
from perdure.core.model import ModelEvent, Strategy
from perdure.core.request import ModelRequest
from perdure.core.text import Json

if TYPE_CHECKING:
    from openai import AsyncOpenAI

CANCEL_SECONDS = 10

_GONE = (400, 404, 410, 422)
_REASONING = "reasoning.encrypted_content"


class OpenAIResponses(OnEndpoint):
    """A model behind the Responses API. `settings` are fields for every request body.

    With `background=True` the provider goes on generating while we are down, and `continuation` is "reattach" unless
    it is given. Otherwise it is "anchor".
    """

    provider = "openai"

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        background: bool = False,
        continuation: Strategy | None = None,
        parallel_tool_calls: bool | None = None,
        settings: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        client: "AsyncOpenAI | None" = None,
    ) -> None:
        if continuation is None:
            continuation = "reattach" if background else "anchor"
        if continuation == "reattach" and not background:
            raise ValueError('continuation="reattach" needs background=True: only a background response is replayed')
        self.model = model
        self.name = model
        self.continuation = checked_strategy(continuation, "anchor", "reattach", "restart")
        self._background = background
        self._settings = {"parallel_tool_calls": parallel_tool_calls, **checked_settings(settings)}
        self._author = Author("openai", model)
        extras = {} if "include" in self._settings else {"include": "encrypted content is not supported"}
        include = self._settings.get("include", [])
        if include is not None:  # reasoning can be sent back only with its content
            self._settings["include"] = list(dict.fromkeys([*include, _REASONING]))
        self._endpoint = Endpoint(Sender(OPENAI, base_url, api_key, headers, client), extras)

    def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        if request.continuation == "reattach":
            return self._reattach(request.cursor or {})
        body = {
            "model": self.model,
            "instructions": request.instructions or None,
            "input": items_of(request, self._author),
            "stream": True,
            "background": self._background or None,
        }
        reader = self._reader({})
        body = with_settings(body, [tool_of(tool) for tool in request.tools], self._settings)
        return self._endpoint.stream("/responses", body, reader, continuation_refusal(request))

    async def cancel(self, cursor: Json) -> None:
        """End the background response of a checkpoint. One that has already ended or expired is no error."""
        try:
            with anyio.fail_after(CANCEL_SECONDS):
                response = await self._endpoint.open(f"{_path(cursor)}/cancel", {})
                await response.aclose()
        except TimeoutError:
            raise ModelError("the provider did not answer the cancellation", transient=True) from None
        except ModelError as error:
            if status_of(error) not in _GONE:
                raise

    def _reader(self, cursor: Json) -> Reader:
        has_custom_tools = any(tool.get("type") == "custom" for tool in self._settings.get("tools") or ())
        if self._background:
            return Checkpoints(self._author, cursor, has_custom_tools=has_custom_tools)
        return Reader(self._author, has_custom_tools=has_custom_tools)

    async def _reattach(self, cursor: Json) -> AsyncGenerator[ModelEvent, None]:
        if not {"response", "after", "shown"} <= cursor.keys():
            raise ContinuationRefused("no background response was stored for this step")
        path = f"{_path(cursor)}?stream=true&starting_after={int(cursor['after'])}"
        reader = self._reader(cursor)
        async with aclosing(self._endpoint.stream(path, None, reader, _is_beyond_replay)) as events:
            async for event in events:
                yield event


def _path(cursor: Json) -> str:
    return f"/responses/{urllib.parse.quote(cursor['response'], safe='')}"


def _is_beyond_replay(error: ModelError) -> bool:
    """The response is gone, or it failed, and every replay would end in that same failure."""
    return status_of(error) in _GONE or (status_of(error) is None and error.transient)
