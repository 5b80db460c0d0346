"""Any of Pydantic AI's models, in our own loop. Its agent is not involved: tools, retries and history stay ours."""

import importlib.util
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from perdure.adapters.models.model import checked_strategy
from perdure.core.model import ModelEvent, Strategy
from perdure.core.request import ModelRequest

if TYPE_CHECKING:
    import pydantic_ai.models


class PydanticAIModel:
    """`model` is a Pydantic AI model or its name. It needs asyncio.

    `settings` are its `ModelSettings`, and `native_tools` are those that its provider runs, such as `WebSearchTool()`.
    """

    def __init__(
        self,
        model: "pydantic_ai.models.Model | str",
        *,
        settings: Mapping[str, Any] | None = None,
        native_tools: Sequence[Any] = (),
        continuation: Strategy = "anchor",
    ) -> None:
        if importlib.util.find_spec("pydantic_ai") is None:
            raise ImportError("PydanticAIModel needs Pydantic AI: install perdure[pydantic-ai]")
        from perdure.adapters.models.pydantic_model.exchange import Exchange

        self.continuation = checked_strategy(continuation, "anchor", "prefill", "restart")
        self._exchange = Exchange(model, settings, native_tools)
        self.name = self._exchange.name

    def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        return self._exchange.stream(request)
