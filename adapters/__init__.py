"""Perdure's public names. Models are in `perdure.adapters.models`."""

from perdure.adapters.agent import Agent
from perdure.adapters.asgi.app import App
from perdure.adapters.chat import Chat, Refused, StreamBroken
from perdure.adapters.directory import Totals
from perdure.adapters.hooks import (
    Access,
    CallRecord,
    CallSettings,
    HistoryEntry,
    Interruption,
    Recovery,
    RequestRecord,
    Step,
    StepSettings,
    SummaryRequest,
    Turn,
    TurnResult,
)
from perdure.adapters.runtime.process import ShuttingDown
from perdure.adapters.runtime.runtime import Runtime
from perdure.adapters.runtime.standalone import TurnFailed
from perdure.adapters.tools import OutcomeUnknown, Tool, ToolContext, ToolError, tool
from perdure.core import Budget
from perdure.core.state.records import Details
from perdure.storage import Summary

__all__ = [
    "Access",
    "Agent",
    "App",
    "Budget",
    "CallRecord",
    "CallSettings",
    "Chat",
    "Details",
    "HistoryEntry",
    "Interruption",
    "OutcomeUnknown",
    "Recovery",
    "Refused",
    "RequestRecord",
    "Runtime",
    "ShuttingDown",
    "Step",
    "StepSettings",
    "StreamBroken",
    "Summary",
    "SummaryRequest",
    "Tool",
    "ToolContext",
    "ToolError",
    "Totals",
    "Turn",
    "TurnFailed",
    "TurnResult",
    "tool",
]
