"""Producers for agent frameworks. Each is in a module of its own, since its framework is an extra."""

from perdure.adapters.frameworks.tool_calls import tool_context

__all__ = ["tool_context"]
