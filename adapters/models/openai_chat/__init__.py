"""The Chat Completions API, as OpenAI and its many imitators speak it."""

from collections.abc import AsyncGenerator, Mapping
from typing import TYPE_CHECKING, Any

from perdure.adapters.models.body import Author, checked_settings, with_settings
from perdure.adapters.models.endpoint import Endpoint, OnEndpoint, continuation_refusal
from perdure.adapters.models.http.sender import Sender
from perdure.adapters.models.http.target import OPENAI
from perdure.adapters.models.model import checked_strategy
from perdure.adapters.models.openai_chat.reader import Reader
from perdure.adapters.models.openai_chat.request import fill_in_reasoning, messages_of, tool_of
from perdure.core.model import ModelEvent, Strategy
from perdure.core.request import ModelRequest

if TYPE_CHECKING:
    from openai import AsyncOpenAI


class OpenAIChat(OnEndpoint):
    """A model behind any OpenAI-compatible endpoint.

    `settings` are fields for every request body. A prefill request also gets `prefill_settings` in its body, and
    `prefill_message` in its last message.
    """

    provider = "openai"

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        continuation: Strategy = "anchor",
        parallel_tool_calls: bool | None = None,
        settings: Mapping[str, Any] | None = None,
        prefill_settings: Mapping[str, Any] | None = None,
        prefill_message: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        client: "AsyncOpenAI | None" = None,
    ) -> None:
        self.model = model
        self.name = model
        self.continuation = checked_strategy(continuation, "anchor", "prefill", "restart")
        if (prefill_settings or prefill_message) and continuation != "prefill":
            raise ValueError(f'prefill_settings and prefill_message need continuation="prefill", not {continuation!r}')
        self._settings = {"parallel_tool_calls": parallel_tool_calls, **checked_settings(settings)}
        self._prefill_settings = self._settings | checked_settings(prefill_settings, "prefill_settings")
        self._prefill_message = dict(prefill_message or {})
        self._author = Author("openaiChat", model)
        extras = {} if "stream_options" in self._settings else {"stream_options": "stream_options"}
        self._endpoint = Endpoint(Sender(OPENAI, base_url, api_key, headers, client), extras)

    def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        messages = messages_of(request, self._author)
        fill_in_reasoning(messages, self.model)
        settings = self._settings
        if request.continuation == "prefill":
            messages[-1] |= {"content": messages[-1]["content"].rstrip(), **self._prefill_message}
            settings = self._prefill_settings
        body = {"model": self.model, "messages": messages, "stream": True, "stream_options": {"include_usage": True}}
        body = with_settings(body, [tool_of(tool) for tool in request.tools], settings)
        return self._endpoint.stream("/chat/completions", body, Reader(self._author), continuation_refusal(request))
