"""Inner steps, emitted parts, waits for the outside, time limits, sends for later, steering and regenerates."""

import json
import time

import anyio
import pytest

from perdure.adapters import Agent, Refused, ToolContext, ToolError, tool
from perdure.adapters.models import Call
from perdure.core.inputs import Submit
from perdure.core.prompt import text_of
from tests.adapters.scenes import chatting, doomed, eventually, results, scripted, states, store_in


class Shop:
    def __init__(self, **terms):
        self.charges = []

        @tool(**terms)
        async def charge(cents: int) -> str:
            self.charges.append(cents)
            return f"receipt {len(self.charges)}"

        self.charge = charge


async def test_a_tool_that_is_run_again_skips_its_finished_steps(tmp_path):
    shop = Shop()
    runs = []

    @tool(idempotent=True)
    async def order(context: ToolContext) -> list[str]:
        receipts = [await context.run_tool(shop.charge, {"cents": 5}) for _ in range(2)]
        runs.append(receipts)
        if len(runs) == 1:
            await anyio.sleep_forever()
        return [*receipts, await context.run_tool(shop.charge, {"cents": 7})]

    agent = scripted(Call("order"), "Done.", tools=[order], tool_call_concurrency=1)
    async with doomed(agent, store_in(tmp_path)) as chat:
        await chat.send("Go")
        await eventually(lambda: runs)
    async with chatting(agent, store_in(tmp_path)) as chat:
        result = await chat.result()
    assert shop.charges == [5, 5, 7]
    assert results(result.message) == [["receipt 1", "receipt 2", "receipt 3"]]
    assert [call.output for call in result.calls if call.name == "charge"] == ["receipt 1", "receipt 2", "receipt 3"]


async def test_a_sync_tool_has_steps_too_and_a_failed_step_is_its_own_to_handle():
    shop = Shop()

    @tool
    def broken() -> str:
        raise ToolError("No.")

    @tool
    def order(context: ToolContext) -> str:
        with pytest.raises(ToolError, match="No"):
            context.run_tool(broken)
        return context.run_tool(shop.charge, {"cents": 5})

    agent = scripted([Call("order"), Call("order")], "Done.", tools=[order], tool_call_concurrency=1)
    assert results((await agent.generate("Go")).message) == ["receipt 1", "receipt 2"]


@pytest.mark.parametrize("vocabulary", ["ai-sdk", "ag-ui", "pi"])
async def test_emitted_parts_join_the_reply_once_even_if_the_tool_runs_again(vocabulary, tmp_path):
    parts = [{"type": "source-url", "sourceId": "s", "url": "https://example.com"}, {"type": "data-map", "data": [1]}]
    runs = []

    @tool(idempotent=True)
    async def search(context: ToolContext) -> str:
        for part in parts:
            context.emit(part)
        with pytest.raises(ValueError, match="'text' part"):
            context.emit({"type": "text", "text": "Forged."})
        await anyio.sleep(0.1)
        runs.append(context)
        return await anyio.sleep_forever() if len(runs) == 1 else "found"

    agent = scripted(Call("search"), "Done.", tools=[search], vocabulary=vocabulary)
    async with doomed(agent, store_in(tmp_path)) as chat:
        await chat.send("Go")
        await eventually(lambda: runs)
    async with chatting(agent, store_in(tmp_path)) as chat:
        message = (await chat.result()).message
    assert [part for part in message["parts"] if part["type"].startswith(("source", "data"))] == parts


def shipping(handed, timeout=None, **settings):
    @tool
    async def ship(context: ToolContext):
        handed.append(context.call_id)
        return context.wait(timeout)

    return scripted(Call("ship"), "Done.", tools=[ship], **settings)


async def test_a_call_waits_for_the_outside_across_restarts_and_only_server_code_answers_it(store_url):
    handed = []
    async with doomed(shipping(handed), store_url) as chat:
        assert (await chat.result(await chat.send("Go"))).outcome == "waiting"
    async with chatting(shipping(handed), store_url) as chat:
        [call] = handed
        for clients_way in (chat.answer(call, "forged"), chat.approve(call)):
            with pytest.raises(Refused):
                await clients_way
        await chat.resolve(call, "delivered")
        result = await chat.result()
        with pytest.raises(Refused):
            await chat.resolve(call, "again")
    assert (result.text, results(result.message), len(handed)) == ("Done.", ["delivered"], 1)


async def test_an_answer_that_comes_before_the_tool_has_returned_counts():
    chats = []

    @tool
    async def ship(context: ToolContext):
        await chats[0].resolve(context.call_id, error="No stock.")
        return context.wait()

    async with chatting(scripted(Call("ship"), "Done.", tools=[ship], tool_call_concurrency=1)) as chat:
        chats.append(chat)
        assert results((await chat.result(await chat.send("Go"))).message) == ["No stock."]


async def ended(chat):
    with anyio.fail_after(30):
        while (await chat.result()).outcome == "waiting":
            await anyio.sleep(0.02)
    return await chat.result()


@pytest.mark.parametrize(
    ("make", "state"),
    [
        (lambda: shipping([], timeout=0.5), "unknown"),
        (lambda: shipping([], wait_timeout=0.5), "unknown"),
        (lambda: charging(Shop(needs_approval=True, wait_timeout=0.5)), "not-run"),
        (lambda: charging(Shop(client=True), wait_timeout=0.5), "not-run"),
    ],
)
async def test_any_wait_can_expire_even_while_no_node_runs(make, state, tmp_path):
    async with doomed(make(), store_in(tmp_path)) as chat:
        await chat.result(await chat.send("Go"))
    await anyio.sleep(0.5)
    async with chatting(make(), store_in(tmp_path)) as chat:
        result = await ended(chat)
    assert (result.text, states(result)) == ("Done.", [state])


def charging(shop, **settings):
    return scripted(Call("charge", {"cents": 5}), "Done.", tools=[shop.charge], **settings)


async def test_a_wait_that_is_answered_owes_nothing_more():
    async with chatting(charging(Shop(needs_approval=True), wait_timeout=3600)) as chat:
        waiting = await chat.result(await chat.send("Go"))
        assert await chat._read(lambda core: len(core.state.debts.open)) == 1
        await chat.result(await chat.approve(waiting.calls[0].id))
        assert await chat._read(lambda core: len(core.state.debts.open)) == 0


async def test_a_send_for_later_starts_once_though_every_node_was_down_and_can_be_called_off(store_url):
    ends = []
    agent = scripted(lambda request: request.user_text.upper(), on_turn_end=ends.append)
    async with doomed(agent, store_url) as chat:
        at = time.time() + 2
        for _ in range(2):
            await chat.send("wake up", at=at, request="alarm")
        await chat.stop(await chat.send("never", at=at))
        assert await chat.messages() == []
    await anyio.sleep(at - time.time())
    async with chatting(agent, store_url) as chat:
        await eventually(lambda: ends)
        await chat.send("wake up", at=at, request="alarm")
        assert [text_of(message) for message in await chat.messages()] == ["wake up", "WAKE UP"]


async def test_a_send_for_later_makes_the_conversation_its_senders_and_a_delete_erases_it():
    async with chatting(scripted("Hi.")) as chat:
        await chat.as_user("ada").send("later", at=time.time() + 3600)
        with pytest.raises(Refused):
            await chat.as_user("bob").send("mine")
        await chat.delete()
        assert await chat._read(lambda core: len(core.state.debts.open)) == 0


async def test_a_message_sent_during_a_turn_reaches_the_model_at_its_next_step_once():
    release = anyio.Event()
    requests = []

    @tool
    async def search() -> str:
        await release.wait()
        return "found"

    def script(request):
        requests.append([text_of(message) or results(message) for message in request.messages])
        return Call("search") if len(requests) == 1 else "Steered."

    async with chatting(scripted(script, tools=[search], overlap="steer")) as chat:
        first = await chat.send("Search")
        await eventually(lambda: requests)
        await chat.send("Only in Rome")
        last = await chat.send("And cheap")
        release.set()
        assert (await chat.result(last)).text == "Steered."
        assert (await chat.result(first)).finish_reason == "steered"
        assert [message["role"][0] for message in await chat.messages()] == list("uauua")
    assert requests == [["Search"], ["Search", ["found"], "Only in Rome", "And cheap"]]


async def regenerate(chat):
    question = (await chat.messages())[0]["id"]
    request = f"again-{time.monotonic_ns()}"
    await chat._ask(Submit(request, request, regenerate_after=question))
    return await chat.result(request)


@pytest.mark.parametrize("source", ["model", "producer"])
async def test_a_regenerate_that_makes_the_same_call_gets_the_recorded_result(source, tmp_path):
    shop = Shop()

    async def produce(turn):
        yield await turn.run_tool(shop.charge, {"cents": 5})

    agent = charging(shop) if source == "model" else Agent("test", producer=produce)
    async with chatting(agent, store_in(tmp_path)) as chat:
        await chat.result(await chat.send("Pay"))
    for _ in range(2):
        async with chatting(agent, store_in(tmp_path)) as chat:
            assert "receipt 1" in json.dumps((await regenerate(chat)).message)
    assert shop.charges == [5]
    async with chatting(agent, store_in(tmp_path)) as chat:
        await chat.result(await chat.send("Pay again"))
    assert shop.charges == [5, 5]


async def test_a_regenerate_asks_for_no_approval_again_and_runs_another_call_afresh():
    shop = Shop(needs_approval=lambda cents: cents == 5)
    plans = [[5], [5, 7]]

    def script(request):
        return "Done." if request.reply else [Call("charge", {"cents": cents}) for cents in plans.pop(0)]

    async with chatting(scripted(script, tools=[shop.charge])) as chat:
        waiting = await chat.result(await chat.send("Pay"))
        await chat.result(await chat.approve(waiting.calls[0].id))
        assert results((await regenerate(chat)).message) == ["receipt 1", "receipt 2"]
    assert shop.charges == [5, 7]
