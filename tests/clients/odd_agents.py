"""Agents for test_input.py."""

import json

from perdure.adapters import Agent, tool
from perdure.adapters.models import Call, ScriptedModel


@tool
def dump(page: int) -> str:
    """Return 10 MB."""
    return "x" * 10**7


def script(request):
    if request.user_text == "dump":
        return "Dumped." if request.reply else [Call("dump", {"page": page}) for page in range(4)]
    return json.dumps(request.messages[-1]["parts"])


agents = [
    Agent("SupportBot", model=ScriptedModel(script), tools=[dump]),
    Agent("agui", model=ScriptedModel(script), vocabulary="ag-ui"),
]
