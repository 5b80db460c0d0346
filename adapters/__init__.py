"""Perdure's public names. Models are in `perdure.adapters.models`."""

from perdure.adapters.collector import paused

with paused():
    from perdure.adapters.agent import Agent
    from perdure.adapters.asgi.app import App
    from perdure.adapters.asgi.viewers import StreamInterrupted
    from perdure.adapters.chat import Chat, Refused, StreamBroken
    from perdure.adapters.directory import Totals
    from perdure.adapters.exactly_once import exactly_once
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
    from perdure.adapters.mcp.server import Mcp
    from perdure.adapters.models import ModelError
    from perdure.adapters.runtime.process import ShuttingDown
    from perdure.adapters.runtime.runtime import Runtime
    from perdure.adapters.runtime.standalone import TurnFailed
    from perdure.adapters.tools import OutcomeUnknown, Tool, ToolContext, ToolError, tool
    from perdure.core import Budget
    from perdure.core.model import File
    from perdure.core.state.records import Details
    from perdure.core.wire.checks import BadRequest
    from perdure.storage import Overview, StoreError, StoreUnavailable

__all__ = [
    "Access",
    "Agent",
    "App",
    "BadRequest",
    "Budget",
    "CallRecord",
    "CallSettings",
    "Chat",
    "Details",
    "File",
    "HistoryEntry",
    "Interruption",
    "Mcp",
    "ModelError",
    "OutcomeUnknown",
    "Overview",
    "Recovery",
    "Refused",
    "RequestRecord",
    "Runtime",
    "ShuttingDown",
    "Step",
    "StepSettings",
    "StoreError",
    "StoreUnavailable",
    "StreamBroken",
    "StreamInterrupted",
    "SummaryRequest",
    "Tool",
    "ToolContext",
    "ToolError",
    "Totals",
    "Turn",
    "TurnFailed",
    "TurnResult",
    "exactly_once",
    "tool",
]
