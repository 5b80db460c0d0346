"""Models for an `Agent`. Importing this package imports no provider's SDK."""

from perdure.adapters.models.anthropic_messages import Anthropic
from perdure.adapters.models.fallback import Fallback
from perdure.adapters.models.model import ContinuationRefused, Model, ModelError
from perdure.adapters.models.openai_chat import OpenAIChat
from perdure.adapters.models.openai_responses import OpenAIResponses
from perdure.adapters.models.pydantic_model import PydanticAIModel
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
