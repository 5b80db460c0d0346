"""Models for an `Agent`. Importing this package imports no provider's SDK."""

from importlib import import_module
from typing import TYPE_CHECKING

from perdure.adapters.models.fallback import Fallback
from perdure.adapters.models.model import ContinuationRefused, Model, ModelError
from perdure.adapters.models.scripted import Call, Cut, Pause, ScriptedModel
from perdure.core.model import (
    Checkpoint,
    File,
    FileMade,
    Finish,
    KeepAlive,
    ModelEvent,
    ProviderDetail,
    ProviderItem,
    ProviderToolCall,
    Reasoning,
    ReasoningEnd,
    Source,
    Strategy,
    TextEnd,
    ToolCall,
    ToolInput,
)
from perdure.core.request import ModelRequest, ToolSchema

if TYPE_CHECKING:
    from perdure.adapters.models.anthropic_messages import Anthropic
    from perdure.adapters.models.openai_chat import OpenAIChat
    from perdure.adapters.models.openai_responses import OpenAIResponses
    from perdure.adapters.models.pydantic_model import PydanticAIModel
else:
    _MODULE_OF = {
        "Anthropic": "anthropic_messages",
        "OpenAIChat": "openai_chat",
        "OpenAIResponses": "openai_responses",
        "PydanticAIModel": "pydantic_model",
    }

    def __getattr__(name):
        """An app uses one or two providers, so each is imported only when it is named."""
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


__all__ = [
    "Anthropic",
    "Call",
    "Checkpoint",
    "ContinuationRefused",
    "Cut",
    "Fallback",
    "File",
    "FileMade",
    "Finish",
    "KeepAlive",
    "Model",
    "ModelError",
    "ModelEvent",
    "ModelRequest",
    "OpenAIChat",
    "OpenAIResponses",
    "Pause",
    "ProviderDetail",
    "ProviderItem",
    "ProviderToolCall",
    "PydanticAIModel",
    "Reasoning",
    "ReasoningEnd",
    "ScriptedModel",
    "Source",
    "Strategy",
    "TextEnd",
    "ToolCall",
    "ToolInput",
    "ToolSchema",
]
