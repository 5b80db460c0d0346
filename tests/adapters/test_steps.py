"""`prepare_step`, and the record of each model request."""

import math

import anyio
import pytest

from perdure.adapters import Agent, StepSettings, TurnFailed, tool
from perdure.adapters.models import Finish, ModelError, Pause
from perdure.core.model import KeepAlive
from perdure.core.prompt import text_of
from tests.adapters.picky import Picky
from tests.adapters.scenes import chatting, doomed, scripted, shown, states, store_in


@tool(idempotent=True)
def fetch(page: int) -> str:
    return "a page"


async def test_each_request_can_have_its_own_messages_model_instructions_and_tools():
    first = Picky(calls=1)
    second = Picky()
    second.name = "second"
    found = {"role": "system", "parts": [{"type": "text", "text": "Retrieved."}]}

    def prepare(step):
        if step.number == 1:
            return StepSettings(messages=[found, *step.messages], tools=[fetch], instructions="Look it up.")
        return StepSettings(model=second)

    async with chatting(Agent("test", model=first, instructions="Answer.", prepare_step=prepare)) as chat:
        result = await chat.result(await chat.send("Hi"))
        assert len(await chat.messages()) == 2
    [asked], [answered] = first.taken, second.taken
    assert [text_of(message) for message in asked.messages] == ["Retrieved.", "Hi"]
    assert (asked.instructions, [schema.name for schema in asked.tools]) == ("Look it up.", ["fetch"])
    assert (answered.instructions, answered.tools, "a page" in second.last) == ("Answer.", [], True)
    assert [request.model for request in result.requests] == ["picky", "second"]


async def test_a_steps_tool_is_found_again_after_a_restart(tmp_path):
    gated = tool(fetch.function, needs_approval=True)
    agent = Agent(
        "test", model=Picky(calls=1), prepare_step=lambda step: StepSettings(tools=[gated][step.number - 1 :])
    )
    async with chatting(agent, store_in(tmp_path)) as chat:
        waiting = await chat.result(await chat.send("Hi"))
    async with chatting(agent, store_in(tmp_path)) as chat:
        assert states(await chat.result(await chat.approve(waiting.calls[0].id))) == ["ok"]


async def test_the_reply_so_far_is_sent_even_if_the_hook_leaves_it_out():
    model = Picky(calls=1)
    agent = Agent(
        "test", model=model, tools=[fetch], prepare_step=lambda step: StepSettings(messages=step.messages[:1])
    )
    assert states(await agent.generate("Hi")) == ["ok"]


@pytest.mark.parametrize(
    ("chosen", "named"),
    [("text", "StepSettings"), (StepSettings(messages=[{"role": "user", "content": "Hi"}]), "`parts`")],
)
async def test_a_wrong_answer_from_the_hook_fails_the_turn_and_names_the_fault(chosen, named):
    with pytest.raises(TurnFailed, match=named):
        await Agent("test", model=Picky(), prepare_step=lambda step: chosen).generate("Hi")


async def test_requests_that_were_cut_or_stopped_are_on_record_with_estimates(store_url):
    agent = scripted(["Forty characters, and then a long wait. ", Pause(math.inf)])
    async with doomed(agent, store_url) as chat:
        await chat.send("Hi")
        await shown(chat, "wait.")
    async with chatting(agent, store_url) as chat:
        await anyio.sleep(0.1)
        await chat.stop()
        result = await chat.result()
    cut = result.requests[0]
    assert (cut.outcome, cut.estimated) == ("cut", True)
    assert 10 <= cut.usage["output_tokens"] <= 12
    assert cut.usage["input_tokens"] > 0


async def test_a_request_that_fails_before_any_output_is_on_record_and_free():
    model = Picky()
    model.error = ModelError("Wrong key.")
    with pytest.raises(TurnFailed) as failure:
        await Agent("test", model=model).generate("Hi")
    [request] = failure.value.result.requests
    assert (request.outcome, request.usage, request.estimated) == ("failed", {}, False)


async def test_a_turn_fails_at_its_token_limit_once_its_calls_have_results():
    with pytest.raises(TurnFailed, match="limit of 200 tokens") as failure:
        await Agent("test", model=Picky(calls=19), tools=[fetch], max_turn_tokens=200).generate("Hi")
    result = failure.value.result
    assert set(states(result)) == {"ok"}
    assert len(result.requests) == len(result.calls) < 5


async def test_a_producer_puts_its_own_requests_on_record():
    async def produce(turn):
        finished = await turn.begin_request("inner")
        yield "Hello."
        finished(Finish(usage={"input_tokens": 7, "output_tokens": 2}))
        await turn.begin_request("abandoned")

    result = await Agent("test", producer=produce).generate("Hi")
    assert [(request.model, request.outcome) for request in result.requests] == [
        ("inner", "completed"),
        ("abandoned", "cut"),
    ]
    assert result.usage == {"input_tokens": 7, "output_tokens": 2}


class Thinker:
    continuation = "restart"

    calls = 0

    async def stream(self, request):
        self.calls += 1
        for _ in range(60):
            await anyio.sleep(0.02)
            yield KeepAlive()
        yield "Done."
        yield Finish()


async def test_signs_of_life_hold_off_the_stall_timeout(autojump_clock):
    model = Thinker()
    assert (await Agent("test", model=model, stall_timeout=0.5).generate("Hi")).text == "Done."
    assert model.calls == 1


@pytest.mark.parametrize("hook", ["prepare_call", "prepare_step"])
async def test_a_stop_while_a_request_is_prepared_bills_nothing(hook):
    entered = anyio.Event()

    async def prepare(_):
        entered.set()
        await anyio.sleep_forever()

    async with chatting(Agent("test", model=Picky(), **{hook: prepare})) as chat:
        request = await chat.send("Hi")
        await entered.wait()
        await chat.stop()
        result = await chat.result(request)
    assert (result.outcome, len(result.requests)) == ("stopped", 0)


@pytest.mark.parametrize("delay", range(6))
async def test_a_hook_that_returns_while_a_stop_is_being_stored_sends_nothing_off_the_record(delay, tmp_path):
    entered, stopping = anyio.Event(), anyio.Event()

    async def prepare(_):
        entered.set()
        await stopping.wait()
        for _ in range(delay):
            await anyio.lowlevel.checkpoint()

    model = Picky()
    async with chatting(Agent("test", model=model, prepare_step=prepare), store_in(tmp_path)) as chat:
        request = await chat.send("Hi")
        await entered.wait()
        stopping.set()
        await chat.stop()
        result = await chat.result(request)
    assert len(model.seen) <= len(result.requests)
