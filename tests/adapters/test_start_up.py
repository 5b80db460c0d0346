"""What a first token does not wait for."""

import json
import subprocess
import sys

import pytest

from perdure.adapters import ToolContext, tool


def nothing(): ...
def plain(order_id: int, _id: str, schema: bool, camelCase: "float", x2y_: str, context: ToolContext): ...
def defaults(query: str, limit: int = 5, exact: bool = False, unit: str = "kg", weight: float = 1): ...
def optional(limit: int = 5): ...


@pytest.mark.parametrize("function", [nothing, plain, defaults, optional])
def test_a_schema_of_plain_hints_is_pydantics_to_the_byte(function):
    made = tool(function)
    ours = json.dumps(made.schema.parameters)
    assert "_arguments" not in vars(made)
    theirs = made._arguments.model_json_schema()
    del theirs["title"]
    assert ours == json.dumps(theirs)


def test_serving_an_agent_with_a_plain_tool_imports_no_heavy_package():
    program = """
import gc, sys
import perdure.adapters.cli, perdure.adapters.trio_server.listen
from perdure.adapters import tool

@tool
def look_up(order: int): ...

look_up.schema
assert gc.isenabled()
print(*{"pydantic", "jsonschema", "asyncpg", "openai", "httpx2", "mcp", "prometheus_client"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []
