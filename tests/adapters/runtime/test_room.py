import anyio

from perdure.adapters import Agent, Runtime
from perdure.adapters.models import ScriptedModel
from perdure.core.inputs import Submit
from perdure.core.wire.checks import text_message


async def test_an_input_that_is_asked_again_while_it_is_on_its_way_gets_one_receipt_for_both(tmp_path):
    """The outbox does this when it forwards an input again, and its first try has not returned."""
    submit = Submit("turn", "request", text_message("user", "Hello"))
    receipts = []

    async def ask():
        receipts.append(await room.ask(submit))

    agent = Agent("a", model=ScriptedModel("Hi"))
    async with Runtime(agent, f"sqlite:///{tmp_path}/chat.db") as runtime, runtime.node.room(("a", "c")) as room:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ask)
            tasks.start_soon(ask)
        assert list(room.core.state.turns) == ["turn"]
    assert [(receipt.input, receipt.refusal) for receipt in receipts] == [("turn", None)] * 2
