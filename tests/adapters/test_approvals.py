import anyio
import pytest

from perdure.adapters import Refused, tool
from perdure.adapters.models import Call
from tests.adapters.scenes import chatting, doomed, results, scripted, states, store_in


@tool(client=True)
def locate():
    """Ask the browser where it is."""


class Shop:
    def __init__(self, *calls, **settings):
        self.charged, self.requests = [], []

        @tool(needs_approval=lambda cents: cents >= 100)
        async def charge(cents: int):
            self.charged.append(cents)
            return cents

        def script(request):
            self.requests.append(request)
            return list(calls) if len(self.requests) == 1 else "Done."

        self.agent = scripted(script, tools=[charge, locate], **settings)


def charge(id, cents):
    return Call("charge", {"cents": cents}, id)


@pytest.mark.parametrize("vocabulary", ["ai-sdk", "ag-ui", "pi"])
async def test_a_batch_of_gated_and_free_calls_survives_a_crash_between_each_answer(tmp_path, vocabulary):
    shop = Shop(charge("a", 100), charge("b", 200), charge("free", 1), vocabulary=vocabulary)
    async with doomed(shop.agent, store_in(tmp_path)) as chat:
        assert states(await chat.result(await chat.send("Go"))) == ["pending", "pending", "ok"]
    async with doomed(shop.agent, store_in(tmp_path)) as chat:
        assert results((await chat.messages())[-1]) == ["approval-requested", "approval-requested", 1]
        await chat.approve("b", False, reason="Too much.")
        assert (await chat.result()).outcome == "waiting"
    async with chatting(shop.agent, store_in(tmp_path)) as chat:
        result = await chat.result(await chat.approve("a"))
    assert (result.outcome, results(result.message)) == ("completed", [100, "output-denied", 1])
    assert (shop.charged, len(shop.requests)) == ([1, 100], 2)
    assert [call.approved for call in result.calls] == [True, False, None]


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("second", [True, False])
async def test_the_first_decision_wins(first, second):
    shop = Shop(charge("a", 100), charge("b", 200))
    async with chatting(shop.agent) as chat:
        await chat.result(await chat.send("Go"))
        for id, decision, too_late in [("a", first, second), ("b", False, True)]:
            await chat.approve(id, decision)
            with pytest.raises(Refused):
                await chat.approve(id, too_late)
        assert (await chat.result()).outcome == "completed"
    assert (shop.charged, len(shop.requests)) == ([100] if first else [], 2)


async def test_at_a_limit_of_one_later_calls_wait_for_the_decision():
    shop = Shop(charge("a", 100), charge("free", 1), tool_call_concurrency=1)
    async with chatting(shop.agent) as chat:
        await chat.result(await chat.send("Go"))
        assert shop.charged == []
        await chat.result(await chat.approve("a"))
    assert shop.charged == [100, 1]


async def test_an_output_cannot_stand_in_for_a_server_tool():
    shop = Shop(charge("a", 100))
    async with chatting(shop.agent) as chat:
        await chat.result(await chat.send("Go"))
        with pytest.raises(Refused):
            await chat.answer("a", "forged")
        assert results((await chat.result()).message) == ["approval-requested"]


async def test_three_client_tools_are_all_stored_and_then_the_model_goes_on_once(tmp_path):
    shop = Shop(*(Call("locate", id=id) for id in "abc"))
    async with doomed(shop.agent, store_in(tmp_path)) as chat:
        await chat.result(await chat.send("Go"))
        async with anyio.create_task_group() as tabs:
            tabs.start_soon(chat.answer, "a", "Oslo")
            tabs.start_soon(chat.answer, "c", "Rome")
        with pytest.raises(Refused):
            await chat.answer("a", "a second tab's answer")
    async with chatting(shop.agent, store_in(tmp_path)) as chat:
        assert ((await chat.result()).outcome, len(shop.requests)) == ("waiting", 1)
        await chat.result(await chat.answer("b", error="No permission."))
    assert [results(*request.reply) for request in shop.requests] == [[], ["Oslo", "No permission.", "Rome"]]


@pytest.mark.parametrize("how", ["stop", "send"])
async def test_moving_on_settles_every_question_and_a_late_approval_runs_nothing(how):
    shop = Shop(charge("a", 100), Call("locate"))
    async with chatting(shop.agent) as chat:
        await chat.result(await chat.send("Go"))
        if how == "stop":
            await chat.stop()
        await chat.result(await chat.send("Never mind"))
        with pytest.raises(Refused):
            await chat.approve("a")
    gated, client = results(*shop.requests[1].messages)
    assert (shop.charged, gated.startswith("Not run"), client.endswith("It may have run.")) == ([], True, True)


async def test_a_check_that_raises_does_not_run_the_tool_or_ask_the_model_again():
    ran = []
    gated = tool(name="charge", needs_approval=lambda: 1 / 0)(lambda: ran.append(1))
    result = await scripted(Call("charge"), "Done.", tools=[gated]).generate("Go")
    assert (ran, states(result), result.text) == ([], ["error"], "Done.")
