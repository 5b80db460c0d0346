import anyio

from perdure.adapters import Agent, Runtime
from perdure.adapters.models import ScriptedModel
from perdure.core.inputs import Submit
from perdure.core.wire.checks import text_message
from perdure.storage import open_store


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


async def test_a_send_succeeds_when_its_own_node_takes_it_back_from_the_inbox(postgres):
    url = postgres.create_database()
    key = ("a", "c")
    turns = []

    async def send():
        turns.append(await chat.send("Pay the bill"))

    async with Runtime(Agent("a", model=ScriptedModel("Paid")), url) as runtime:
        chat = runtime.chat(*key)
        async with anyio.create_task_group() as tasks, open_store(url) as owner_that_leaves:
            assert await owner_that_leaves.claim({key: 0})
            tasks.start_soon(send)
            while not (await owner_that_leaves.inbox([key])).get(key):
                await anyio.sleep(0.01)
        assert (await chat.result(turns[0])).text == "Paid"
        assert len(await chat.messages()) == 2
