"""The order in which tools really start and end, through each of the three ways in."""

import math
from contextlib import aclosing

import anyio
import pytest

from perdure.adapters import CallSettings, ToolError, TurnFailed, tool
from perdure.adapters.models import Call, ProviderToolCall
from perdure.core.codecs.draft import Draft
from tests.adapters.scenes import chatting, doomed, eventually, on_both_loops, results, scripted, states, store_in


class Work:
    """A tool that notes its start and end. One that is given `after` waits for that note first."""

    def __init__(self, **terms):
        self.events, self.running, self.peak = [], 0, 0
        self.tool = tool(**terms)(self.work)

    async def work(self, name: str, seconds: float = 0, after: str = "", fail: bool = False) -> str:
        self.events.append(f"+{name}")
        self.running += 1
        self.peak = max(self.peak, self.running)
        try:
            await anyio.sleep(seconds)
            await eventually(lambda: not after or after in self.events)
        finally:
            self.running -= 1
            self.events.append(f"-{name}")
        if fail:
            raise ToolError("It failed.")
        return name


def work(name, **arguments):
    return Call("work", {"name": name, **arguments})


async def served(agent, **options):
    async with chatting(agent) as chat:
        return results((await chat.result(await chat.send("Go", **options))).message)


async def streamed(agent, **options):
    chunks = [chunk async for chunk in agent.stream("Go", **options)]
    agent.policy.codec.fold(draft := Draft(), chunks)
    return results(draft.message("reply"))


async def generated(agent, **options):
    return results((await agent.generate("Go", **options)).message)


@pytest.fixture(params=[served, streamed, generated])
def way(request):
    return request.param


@pytest.fixture(params=["on the agent", "by prepare_call", "per call"])
def limited(request, way):
    """Runs steps under a limit, which must win over what the weaker places say."""

    async def run(limit, steps, tools):
        place, decoy = request.param, 1 if limit is None else None
        chosen = CallSettings(tool_call_concurrency=limit if place == "by prepare_call" else decoy)
        agent = scripted(
            *steps,
            tools=tools,
            tool_call_concurrency=limit if place == "on the agent" else decoy,
            prepare_call=None if place == "on the agent" else lambda _: chosen,
        )
        return await way(agent, **({"tool_call_concurrency": limit} if place == "per call" else {}))

    return run


async def test_at_a_limit_of_one_a_slow_write_ends_before_a_fast_read_starts(limited):
    w = Work()
    assert await limited(1, [[work("write", seconds=0.03), work("read")], "Done."], [w.tool]) == ["write", "read"]
    assert w.events == ["+write", "-write", "+read", "-read"]


async def test_with_no_limit_they_overlap_and_results_keep_call_order(limited):
    w = Work()
    assert await limited(None, [[work("write", after="-read"), work("read")], "Done."], [w.tool]) == ["write", "read"]
    assert w.events[2:] == ["-read", "-write"]


async def test_eight_calls_run_four_at_a_time(limited):
    w, names = Work(), list("abcdefgh")
    assert await limited(4, [[work(name, seconds=0.01, after="+d") for name in names], "Done."], [w.tool]) == names
    assert w.peak == 4


async def test_a_streaming_tool_frees_its_slot_only_at_its_end(way):
    w = Work()

    @tool
    async def report():
        for part in ("draft", "final"):
            yield part
            await anyio.sleep(0.02)
            w.events.append(part)

    agent = scripted([Call("report"), work("next")], "Done.", tools=[report, w.tool], tool_call_concurrency=1)
    assert await way(agent) == ["final", "next"]
    assert w.events == ["draft", "final", "+next", "-next"]


async def test_after_a_failure_running_calls_finish_and_no_queued_call_runs(way):
    w = Work()
    calls = [work("bad", after="+slow", fail=True), work("slow", after="-bad"), work("queued")]
    outputs = await way(scripted(calls, "Done.", tools=[w.tool], tool_call_concurrency=2))
    assert outputs == ["It failed.", "slow", "Not run, because an earlier call failed."]
    assert "+queued" not in w.events


async def test_continue_runs_the_queue_after_a_failure(way):
    calls, w = [work("bad", fail=True), work("queued")], Work()
    agent = scripted(calls, "Done.", tools=[w.tool], tool_call_concurrency=1, on_tool_error="continue")
    assert await way(agent) == ["It failed.", "queued"]


@on_both_loops
async def test_a_stop_cancels_what_runs_and_starts_nothing():
    w = Work()
    agent = scripted([work("a", seconds=60), work("b")], "Done.", tools=[w.tool], tool_call_concurrency=1)
    async with chatting(agent) as chat:
        await chat.send("Go")
        await eventually(lambda: w.events)
        await chat.stop()
        result = await chat.result()
        await eventually(lambda: not w.running)
    assert (result.outcome, states(result), w.events) == ("stopped", ["unknown", "not-run"], ["+a", "-a"])


@on_both_loops
async def test_leaving_a_stream_is_a_stop():
    w, ended = Work(), []
    calls = [work("a", seconds=60), work("b")]
    agent = scripted(calls, tools=[w.tool], tool_call_concurrency=1, on_turn_end=ended.append)
    async with aclosing(agent.stream("Go")) as chunks:
        await anext(chunks)
        await eventually(lambda: w.events)
    assert (w.events, [result.outcome for result in ended]) == (["+a", "-a"], ["stopped"])


async def test_the_cap_holds_for_approved_calls():
    w = Work(needs_approval=True)
    agent = scripted([work(n, after="+go") for n in "abcdefgh"], "Done.", tools=[w.tool], tool_call_concurrency=4)
    async with chatting(agent) as chat:
        for call in (await chat.result(await chat.send("Go"))).calls:
            await chat.approve(call.id)
        await eventually(lambda: w.running >= 4)
        w.events.append("+go")
        assert (states(await chat.result()), w.peak) == (["ok"] * 8, 4)


async def test_a_calls_own_cap_holds_for_recovered_calls(tmp_path):
    first, second, prepared = Work(idempotent=True), Work(idempotent=True), []
    steps = [[work(name, seconds=0.01, after="+go") for name in "abcdefgh"], "Done."]
    async with doomed(scripted(*steps, tools=[first.tool]), store_in(tmp_path)) as chat:
        await chat.send("Go", tool_call_concurrency=4)
        await eventually(lambda: first.running == 4)

    async def prepare(turn):
        prepared.append(turn.text)
        await anyio.sleep(0.01)

    async with chatting(scripted(*steps, tools=[second.tool], prepare_call=prepare), store_in(tmp_path)) as chat:
        await eventually(lambda: second.running >= 4)
        second.events.append("+go")
        assert (states(await chat.result()), second.peak, prepared) == (["ok"] * 8, 4, ["Go"])


async def test_provider_and_client_tools_take_no_slot():
    w = Work()

    @tool(client=True)
    def locate(): ...

    calls = [ProviderToolCall("p", "search", {}, "found"), Call("locate"), work("a")]
    result = await scripted(calls, tools=[locate, w.tool], tool_call_concurrency=1).generate("Go")
    assert (result.outcome, results(result.message)) == ("waiting", ["found", "input-available", "a"])


@pytest.mark.parametrize("limit", [0, -1, 1.5, math.nan, True, "2"])
async def test_a_bad_limit_is_refused_before_any_model_call(limit):
    asked, refusal = [], "tool_call_concurrency must be a whole number of 1 or more"
    with pytest.raises(ValueError, match=refusal):
        scripted(asked.append, tool_call_concurrency=limit)
    for way in (served, streamed, generated):
        with pytest.raises(ValueError, match=refusal):
            await way(scripted(asked.append), tool_call_concurrency=limit)
    with pytest.raises(TurnFailed, match=refusal):
        await scripted(asked.append, prepare_call=lambda _: CallSettings(tool_call_concurrency=limit)).generate("Go")
    assert asked == []
