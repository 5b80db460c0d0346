"""Models for an `Agent`. Importing this package imports no provider's SDK."""

from perdure.adapters.models.model import ContinuationRefused, Model, ModelError, ModelRequest, ToolSchema
from perdure.adapters.models.scripted import Call, Cut, Pause, ScriptedModel
from perdure.core.model import (
    Checkpoint,
    Finish,
    ModelEvent,
    ProviderToolCall,
    Reasoning,
    ReasoningEnd,
    Strategy,
    ToolCall,
    ToolInput,
)

__all__ = [
    "Call",
    "Checkpoint",
    "ContinuationRefused",
    "Cut",
    "Finish",
    "Model",
    "ModelError",
    "ModelEvent",
    "ModelRequest",
    "Pause",
    "ProviderToolCall",
    "Reasoning",
    "ReasoningEnd",
    "ScriptedModel",
    "Strategy",
    "ToolCall",
    "ToolInput",
    "ToolSchema",
]
