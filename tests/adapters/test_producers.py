import asyncio
import sys

import anyio
import pytest

from perdure.adapters import Agent, OutcomeUnknown, ToolContext, ToolError, TurnFailed, tool
from perdure.adapters.models import ModelError
from perdure.core.turn.from_model import whole_call
from tests.adapters.scenes import (
    QUICK,
    chatting,
    doomed,
    eventually,
    on_both_loops,
    results,
    shown,
    states,
    store_in,
)


def producing(producer, **settings):
    return Agent("test", producer=producer, budget=QUICK, **settings)


@pytest.mark.parametrize("continuation", ["prefill", "anchor", "restart"])
async def test_a_producer_is_called_again_with_the_history_the_partial_and_the_attempt(tmp_path, continuation):
    turns, text = [], "one two three four."

    async def count(turn):
        turns.append(turn)
        if turn.attempt == 1:
            yield "one two "
            await anyio.sleep_forever()
        yield turn.anchor + text[len(turn.prefix.rstrip() if turn.anchor else turn.prefix) :]

    agent = producing(count, continuation=continuation)
    async with doomed(agent, store_in(tmp_path)) as chat:
        await chat.send("Count", caller="ada", fields={"to": 4})
        await shown(chat, "two")
    async with chatting(agent, store_in(tmp_path)) as chat:
        assert (await chat.result()).text == text
    again = turns[1]
    assert (again.attempt, again.text, again.caller, again.fields, len(again.messages)) == (
        2,
        "Count",
        "ada",
        {"to": 4},
        1,
    )
    assert again.partial.text == again.prefix == ("" if continuation == "restart" else "one two ")


async def test_a_side_effect_that_finished_is_not_run_again(tmp_path):
    runs, got = [], []

    @tool
    async def charge(cents: int, to: str):
        runs.append(cents)
        return len(runs)

    async def shop(turn):
        arguments = {"cents": 5, "to": "ada"} if turn.attempt == 1 else {"to": "ada", "cents": 5}
        got.append([await turn.run_tool(charge, arguments) for _ in range(2)])
        if turn.attempt == 1:
            await anyio.sleep_forever()
        yield str(await turn.run_tool(charge, arguments))

    async with doomed(producing(shop), store_in(tmp_path)) as chat:
        await chat.send("Go")
        await eventually(lambda: got)
    async with chatting(producing(shop), store_in(tmp_path)) as chat:
        assert ((await chat.result()).text, got) == ("3", [[1, 2], [1, 2]])


@pytest.mark.parametrize(
    ("terms", "text", "runs"),
    [({}, "unknown refused", 1), ({"idempotent": True}, "charged", 2), ({"reconcile": lambda: "found"}, "found", 1)],
)
async def test_a_side_effect_that_was_cut_follows_its_terms(tmp_path, terms, text, runs):
    keys = []

    @tool(**terms)
    async def charge(cents: int, context: ToolContext):
        keys.append(context.idempotency_key)
        return await anyio.sleep_forever() if len(keys) == 1 else "charged"

    async def shop(turn):
        try:
            yield await turn.run_tool(charge, {"cents": 5})
        except OutcomeUnknown:
            yield "unknown"
            with pytest.raises(ToolError, match="refused until"):
                await turn.run_tool(charge, {"cents": 6})
            yield " refused"

    async with doomed(producing(shop), store_in(tmp_path)) as chat:
        await chat.send("Go")
        await eventually(lambda: keys)
    async with chatting(producing(shop), store_in(tmp_path)) as chat:
        assert ((await chat.result()).text, keys) == (text, keys[:1] * runs)


@pytest.mark.parametrize("vocabulary", ["ai-sdk", "ag-ui", "pi"])
async def test_a_result_that_a_crash_kept_from_the_reply_is_filled_in(tmp_path, vocabulary):
    got = []

    async def shop(turn):
        if not turn.partial.has_settled_tool_results:
            for chunk in whole_call(turn.codec, "c", "charge", {}, turn.id):
                yield chunk
            got.append(await turn.run_tool(tool(name="charge")(lambda: "charged"), call_id="c"))
            await anyio.sleep_forever()
        yield "Done."

    async with doomed(producing(shop, vocabulary=vocabulary), store_in(tmp_path)) as chat:
        await chat.send("Go")
        await eventually(lambda: got)
    async with chatting(producing(shop, vocabulary=vocabulary), store_in(tmp_path)) as chat:
        result = await chat.result()
    assert (results(result.message), result.text) == (["charged"], "Done.")


@on_both_loops
async def test_side_effects_go_through_the_scheduler():
    events = []

    @tool
    async def work(n: int):
        events.append("start")
        await anyio.sleep(0.01)
        events.append("end")

    async def fan_out(turn):
        async with anyio.create_task_group() as tasks:
            for n in range(3):
                tasks.start_soon(turn.run_tool, work, {"n": n})
        yield "Done."

    assert states(await producing(fan_out, tool_call_concurrency=1).generate("Go")) == ["ok"] * 3
    assert events == ["start", "end"] * 3


async def test_a_tool_error_that_the_producer_lets_through_ends_the_turn_at_once():
    attempts = []

    @tool
    def charge():
        raise ToolError("The card was declined.")

    async def shop(turn):
        attempts.append(turn.attempt)
        yield await turn.run_tool(charge)

    with pytest.raises(TurnFailed, match="The card was declined"):
        await producing(shop).generate("Go")
    assert attempts == [1]


async def test_a_producer_can_end_on_a_call_that_awaits_approval(tmp_path):
    async def shop(turn):
        if not turn.partial.parts:
            yield {"type": "tool-input-available", "toolCallId": "c", "toolName": "charge", "input": {}}
            yield {"type": "tool-approval-request", "toolCallId": "c", "approvalId": "may-i"}
        else:
            yield {"type": "tool-output-available", "toolCallId": "c", "output": turn.partial.parts[0]["approval"]}

    async with doomed(producing(shop), store_in(tmp_path)) as chat:
        assert (await chat.result(await chat.send("Go"))).outcome == "waiting"
    async with chatting(producing(shop), store_in(tmp_path)) as chat:
        result = await chat.result(await chat.approve("c"))
    assert results(result.message) == [{"id": "may-i", "approved": True}]


@pytest.mark.parametrize(
    ("item", "error", "attempts"),
    [
        (KeyError("sk-secret"), "6 times in a row: the agent raised KeyError.", 6),
        (SystemExit(1), "the agent raised SystemExit.", 6),
        ({"type": "error", "errorText": "sk-secret"}, "the producer reported an error.", 6),
        (ModelError("No credit."), "No credit.", 1),
        (7, "yields dicts or text, not int", 1),
        ({"type": "data-x", "data": sys}, "not JSON", 1),
        ({"type": "text-delta", "id": "t"}, "invalid ai-sdk chunk", 1),
        ({"type": "TEXT_MESSAGE_START", "messageId": "m"}, "invalid ai-sdk chunk", 1),
    ],
)
async def test_a_faulty_producer_ends_the_turn_with_a_reason_that_leaks_nothing(item, error, attempts):
    seen = []

    async def faulty(turn):
        seen.append(turn.attempt)
        yield "Kept."
        if isinstance(item, BaseException):
            raise item
        yield item

    with pytest.raises(TurnFailed) as failure:
        await producing(faulty).generate("Go")
    assert error in str(failure.value)
    assert "sk-secret" not in repr(failure.value.result)
    assert (failure.value.result.text, len(seen)) == ("Kept.", attempts)


async def test_a_plain_function_is_not_a_producer():
    async def returns(_):
        return "text"

    with pytest.raises(TurnFailed, match="must be an async generator"):
        await producing(returns).generate("Go")


def test_an_asyncio_producer_works_on_asyncio_and_under_trio_says_so():
    async def sleepy(_):
        await asyncio.sleep(0.001)
        yield "Awake."

    assert anyio.run(producing(sleepy).generate, "Go").text == "Awake."
    with pytest.raises(TurnFailed, match=r"^The agent needs asyncio.*--loop trio"):
        anyio.run(producing(sleepy).generate, "Go", backend="trio")


@on_both_loops
async def test_a_stop_closes_the_producer():
    closed = []

    async def endless(_):
        try:
            while True:
                yield "word "
        finally:
            closed.append(True)

    async with chatting(producing(endless)) as chat:
        await chat.send("Go")
        await shown(chat, "word")
        await chat.stop()
        await eventually(lambda: closed)
        assert (await chat.result()).outcome == "stopped"
