"""Producers for agent frameworks. Each has a folder of its own, since its framework is an extra.

The files beside those folders are what they share. `recorder.py` is the place to start.
"""

from perdure.adapters.frameworks.tool_calls import tool_context

__all__ = ["tool_context"]
