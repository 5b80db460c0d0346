"""A deploy changes a tool while a call of it is unfinished."""

import anyio
import pytest

from perdure.adapters import ToolContext, tool
from perdure.adapters.models import Call
from tests.adapters.scenes import chatting, doomed, eventually, results, scripted, states, store_in


class Bank:
    """Versions of one tool. The first never returns."""

    def __init__(self):
        self.keys = []

    def stuck(self, **terms):
        async def pay(cents: int, context: ToolContext) -> str:
            self.keys.append(context.idempotency_key)
            await anyio.sleep_forever()

        return tool(pay, **terms)

    def same(self, **terms):
        async def pay(cents: int, context: ToolContext) -> str:
            self.keys.append(context.idempotency_key)
            return "paid"

        return tool(pay, **terms)

    def with_other_parameters(self, **terms):
        async def pay(amount: str, context: ToolContext) -> str:
            self.keys.append(context.idempotency_key)
            return "paid"

        return tool(pay, **terms)


CHANGES = {
    "not idempotent": lambda bank: [bank.same()],
    "renamed": lambda bank: [bank.same(name="transfer", idempotent=True)],
    "removed": lambda bank: [],
    "other parameters": lambda bank: [bank.with_other_parameters(idempotent=True)],
    "run by the client": lambda bank: [bank.same(client=True)],
}


def paying(tools, told=None):
    """An agent that calls `pay` once, and notes what it is told of the call."""

    def script(request):
        if not request.reply:
            return Call("pay", {"cents": 500})
        if told is not None:
            told.extend(results(*request.reply))
        return "Done."

    return scripted(script, tools=tools)


async def killed_inside(agent, bank, store):
    async with doomed(agent, store) as chat:
        await chat.send("Pay")
        await eventually(lambda: bank.keys)


async def outcome_under(agent, store):
    async with chatting(agent, store) as chat:
        return await chat.result()


async def test_an_idempotent_tool_that_has_not_changed_runs_again_with_the_same_key(tmp_path):
    bank = Bank()
    await killed_inside(paying([bank.stuck(idempotent=True)]), bank, store_in(tmp_path))
    result = await outcome_under(paying([bank.same(idempotent=True)]), store_in(tmp_path))
    assert states(result) == ["ok"]
    assert bank.keys == [bank.keys[0]] * 2


@pytest.mark.parametrize("change", CHANGES)
async def test_a_cut_call_whose_tool_has_lost_its_reconcile_is_unknown(change, tmp_path):
    bank = Bank()
    await killed_inside(paying([bank.stuck(reconcile=lambda: "found")]), bank, store_in(tmp_path))
    result = await outcome_under(paying(CHANGES[change](bank)), store_in(tmp_path))
    assert (result.outcome, states(result)) == ("completed", ["unknown"])
    assert len(bank.keys) == 1


async def test_a_cut_call_of_a_plain_tool_does_not_run_again_because_the_tool_is_now_idempotent(tmp_path):
    bank = Bank()
    await killed_inside(paying([bank.stuck()]), bank, store_in(tmp_path))
    result = await outcome_under(paying([bank.same(idempotent=True)]), store_in(tmp_path))
    assert states(result) == ["unknown"]
    assert len(bank.keys) == 1
