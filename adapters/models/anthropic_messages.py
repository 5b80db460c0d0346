"""Anthropic's Messages API."""

import re
from collections.abc import AsyncGenerator, Mapping
from typing import TYPE_CHECKING, Any

from perdure.adapters.models.anthropic_reader import Reader
from perdure.adapters.models.anthropic_request import prompt_of, tool_of
from perdure.adapters.models.body import Author, checked_settings, system_text, with_settings
from perdure.adapters.models.calls import count
from perdure.adapters.models.endpoint import Endpoint, OnEndpoint, continuation_refusal
from perdure.adapters.models.http.sender import Sender
from perdure.adapters.models.http.target import ANTHROPIC
from perdure.adapters.models.model import checked_strategy
from perdure.core.model import ModelEvent, Strategy
from perdure.core.request import ModelRequest
from perdure.core.text import Json

if TYPE_CHECKING:
    from anthropic import AsyncAnthropic

_OUTPUT_LIMITS = (("claude-3", 8_192), (r"claude-(opus|sonnet)-4($|@|-[012])", 32_000), ("claude", 64_000))
"""For a model's name, the first match gives a `max_tokens` that the model takes."""
_OTHER_LIMIT = 16_384
_ANSWER_TOKENS = 8_192


class Anthropic(OnEndpoint):
    """A Claude model, or any other behind the Messages API. `settings` are fields for every request body."""

    provider = "anthropic"

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        continuation: Strategy = "anchor",
        max_tokens: int | None = None,
        parallel_tool_calls: bool | None = None,
        settings: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        client: "AsyncAnthropic | None" = None,
    ) -> None:
        self.model = model
        self.name = model
        self.continuation = checked_strategy(continuation, "anchor", "prefill", "restart")
        self._settings = checked_settings(settings)
        budget = count(self._settings, "thinking", "budget_tokens")
        self._settings.setdefault("max_tokens", max_tokens or _room_for_an_answer(model, budget or 0))
        # Models that take a budget do not bind their thinking, and they need it back while they use tools.
        self._binds_thinking = "claude" in model and budget is None
        if parallel_tool_calls is not None:
            choice = self._settings.get("tool_choice") or {"type": "auto"}
            if choice.get("type") != "none":
                self._settings["tool_choice"] = {**choice, "disable_parallel_tool_use": not parallel_tool_calls}
        self._author = Author("anthropic", model)
        extras = {} if "cache_control" in self._settings else {"cache_control": "cache_control"}
        self._endpoint = Endpoint(Sender(ANTHROPIC, base_url, api_key, headers, client), extras)

    def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        body: Json = {
            "model": self.model,
            "system": system_text(request) or None,  # only the newest models take a system message among the others
            "stream": True,
            "cache_control": {"type": "ephemeral"},
        }
        body = with_settings(body, [tool_of(tool) for tool in request.tools], self._settings)
        preamble = [body.get("system"), body.get("tools")] if self._binds_thinking else None
        prompt = prompt_of(request, self._author, preamble)
        body["messages"] = prompt.messages
        if prompt.container:
            given = body.get("container")
            body["container"] = {**given, "id": prompt.container} if isinstance(given, dict) else prompt.container
        reader = Reader(self._author, prompt)
        return self._endpoint.stream("/v1/messages", body, reader, continuation_refusal(request))


def _room_for_an_answer(model: str, thinking_budget: int) -> int:
    """Thinking counts towards `max_tokens`, and only what is generated is paid for."""
    limit = next((limit for pattern, limit in _OUTPUT_LIMITS if re.search(pattern, model)), _OTHER_LIMIT)
    return max(limit, thinking_budget + _ANSWER_TOKENS)
