"""A tool whose parameters are a JSON schema."""

import socket

import pytest

from perdure.adapters import Tool, ToolContext, TurnFailed, tool
from perdure.adapters.models import Call
from tests.adapters.scenes import results, scripted, states

ORDER = {
    "type": "object",
    "properties": {"count": {"$ref": "#/$defs/count"}, "ship-to": {"type": "string"}},
    "required": ["count"],
    "$defs": {"count": {"type": "integer", "minimum": 1}},
}


async def test_the_model_gets_the_schema_and_only_valid_calls_run():
    @tool(parameters=ORDER)
    def order(count, context: ToolContext, **others):
        return [count, others, context.agent]

    calls = [Call("order", {"count": 0}), Call("order", {"count": 2, "ship-to": "Oslo"})]
    invalid, valid = results((await scripted(*calls, "Done.", tools=[order]).generate("Go")).message)
    assert order.schema.parameters == ORDER
    assert "$.count: 0 is less than the minimum of 1" in invalid
    assert valid == [2, {"ship-to": "Oslo"}, "test"]


async def test_a_reference_to_another_document_is_not_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        remote = {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/count.json"}
        order = Tool(lambda **_: "ran", name="order", parameters={"type": "object", "properties": {"count": remote}})
        result = await scripted(Call("order", {"count": 1}), "Done.", tools=[order]).generate("Go")
        assert states(result) != ["ok"]
        with pytest.raises(BlockingIOError):
            server.accept()


async def test_an_invalid_schema_fails_the_turn_and_is_named():
    order = Tool(lambda: None, name="order", parameters={"type": "object", "properties": {"count": {"type": "int"}}})
    with pytest.raises(TurnFailed, match=r"'order' has an invalid JSON schema. \$.properties.count.type"):
        await scripted("Hi.", tools=[order]).generate("Go")


@pytest.mark.parametrize(
    ("function", "schema", "cause"),
    [
        (lambda: None, {"type": "string"}, '"type": "object"'),
        (lambda: None, {"type": "object", "default": object()}, "only JSON"),
        (lambda colour: None, ORDER, "needs 'colour'"),
    ],
)
def test_a_schema_that_cannot_work_is_refused(function, schema, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        Tool(function, name="order", parameters=schema)
