"""A deploy changes a tool while a call of it is unfinished."""

import anyio
import pytest

from perdure.adapters import Agent, OutcomeUnknown, ToolContext, tool
from perdure.adapters.frameworks import tool_context
from perdure.adapters.models import Call
from tests.adapters.frameworks import scripted as frameworks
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
async def test_a_cut_call_of_an_idempotent_tool_that_has_changed_is_unknown(change, tmp_path):
    bank = Bank()
    told = []
    await killed_inside(paying([bank.stuck(idempotent=True)]), bank, store_in(tmp_path))
    result = await outcome_under(paying(CHANGES[change](bank), told), store_in(tmp_path))
    assert (result.outcome, states(result)) == ("completed", ["unknown"])
    assert len(bank.keys) == 1
    assert "may or may not" in told[0]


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


@pytest.mark.parametrize("change", ["renamed", "removed", "other parameters", "run by the client"])
async def test_an_approved_call_that_never_started_is_not_run_if_its_tool_has_changed(change, tmp_path):
    bank = Bank()
    async with chatting(paying([bank.same(needs_approval=True)]), store_in(tmp_path)) as chat:
        waiting = await chat.result(await chat.send("Pay"))
    async with chatting(paying(CHANGES[change](bank)), store_in(tmp_path)) as chat:
        result = await chat.result(await chat.approve(waiting.calls[0].id))
    assert (result.outcome, states(result)) == ("completed", ["not-run"])
    assert bank.keys == []


async def test_a_queued_call_does_not_run_unasked_if_its_tool_now_needs_approval(tmp_path):
    bank = Bank()
    steps = [[Call("first", {"cents": 1}), Call("pay", {"cents": 500})], "Done."]
    settings = {"tool_call_concurrency": 1, "on_tool_error": "continue"}
    first = bank.stuck(name="first")
    await killed_inside(scripted(*steps, tools=[first, bank.same()], **settings), bank, store_in(tmp_path))
    gated = scripted(*steps, tools=[first, bank.same(needs_approval=True)], **settings)
    assert states(await outcome_under(gated, store_in(tmp_path))) == ["unknown", "not-run"]
    assert len(bank.keys) == 1


async def test_a_producers_cut_effect_is_unknown_once_its_tool_is_not_idempotent(tmp_path):
    def producing(pay):
        async def produce(turn):
            try:
                yield await turn.run_tool(pay, {"cents": 500})
            except OutcomeUnknown:
                yield "Unknown."

        return Agent("shop", producer=produce)

    bank = Bank()
    await killed_inside(producing(bank.stuck(idempotent=True)), bank, store_in(tmp_path))
    result = await outcome_under(producing(bank.same()), store_in(tmp_path))
    assert result.text == "Unknown."
    assert "unknown" in states(result)
    assert len(bank.keys) == 1


@pytest.mark.parametrize("framework", [frameworks.pydantic_ai, frameworks.langgraph])
@frameworks.on_asyncio
async def test_a_frameworks_cut_call_is_unknown_once_its_tool_is_not_idempotent(framework, tmp_path):
    bank = Bank()

    async def pay() -> str:
        bank.keys.append(tool_context().idempotency_key)
        if len(bank.keys) == 1:
            await anyio.sleep_forever()
        return "paid"

    def insists(seen):
        return ["Done."] if len(seen.results) == 2 else [Call("pay", id=f"call-{len(seen.results)}")]

    await killed_inside(Agent("shop", producer=framework(insists, [pay], idempotent=["pay"])), bank, store_in(tmp_path))
    result = await outcome_under(Agent("shop", producer=framework(insists, [pay])), store_in(tmp_path))
    assert result.outcome == "completed"
    assert "unknown" in states(result)
    assert len(bank.keys) == 1
