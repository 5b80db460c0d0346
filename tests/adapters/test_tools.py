import asyncio
import datetime
import socket
import sys
import threading
from typing import Annotated, Literal

import anyio
import pytest
from pydantic import BaseModel, Field

from perdure.adapters import OutcomeUnknown, ToolContext, ToolError, TurnFailed, tool
from perdure.adapters.models import Call
from tests.adapters.scenes import chatting, doomed, eventually, on_both_loops, results, scripted, states, store_in


class Address(BaseModel):
    city: str


@tool
def ship(to: Address, count: Annotated[int, Field(gt=0)], speed: Literal["slow", "fast"] = "slow") -> str:
    """Ship a parcel."""
    return f"{count} to {to.city}, {speed}"


async def once(function, arguments=None, **settings):
    return await scripted(Call(function.name, arguments or {}), "Done.", tools=[function], **settings).generate("Go")


def insistent(name):
    """A model that calls again, in other words, until it has an output or has tried three times."""

    def script(request):
        so_far = results(*request.reply)
        return "Done." if "charged" in so_far or len(so_far) == 3 else Call(name, {"note": f"try {len(so_far)}"})

    return script


async def test_the_schema_and_the_arguments_come_from_the_type_hints():
    assert (ship.schema.description, ship.schema.parameters["required"]) == ("Ship a parcel.", ["to", "count"])
    assert ship.schema.parameters["properties"]["speed"]["enum"] == ["slow", "fast"]
    assert results((await once(ship, {"to": {"city": "Oslo"}, "count": 2})).message) == ["2 to Oslo, slow"]


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (Call("ship", {"to": {"city": "Oslo"}}), "count: Field required"),
        (Call("ship", {"to": {"city": "Oslo"}, "count": 0}), "count: Input should be greater than 0"),
        (Call("ship", {"to": {"city": "Oslo"}, "count": 1, "gift": True}), "gift: Extra inputs"),
        (Call("ship", '{"to": {"city": "Oslo"}, "count": 12'), "not one complete JSON object"),
        (Call("ship", "[1]"), "not one complete JSON object"),
        (Call("shop"), "The tools are: ship"),
    ],
)
async def test_a_call_that_is_not_valid_never_starts_and_the_model_is_told_why(call, advice):
    agent = scripted(lambda request: "".join(results(*request.reply)) or call, tools=[ship])
    result = await agent.generate("Go")
    assert advice in result.text
    assert (states(result), result.calls[0].started_at) == (["error"], None)


async def test_a_type_hint_with_no_schema_fails_the_turn_at_once_and_names_the_tool():
    @tool
    def send(over: socket.socket): ...

    with pytest.raises(TurnFailed, match=r"^The tool 'send' has a type hint"):
        await once(send)


async def test_a_streaming_tool_shows_each_output_and_keeps_the_last():
    @tool
    async def count():
        yield 1
        yield 2

    chunks = [chunk async for chunk in scripted(Call("count"), "Done.", tools=[count]).stream("Go")]
    outputs = [(chunk["output"], "preliminary" in chunk) for chunk in chunks if "output" in chunk]
    assert outputs == [(1, True), (2, True), (2, False)]


@pytest.mark.parametrize("hint", [ToolContext, ToolContext | None, "ToolContext", "ToolContext | None"])
async def test_the_context_names_the_call_and_is_hidden_from_the_model(hint):
    seen = []

    @tool
    def look(context: hint):
        seen.append(context)

    agent = scripted([Call("look", id="one")], [Call("look", id="two")], "Done.", tools=[look])
    async with chatting(agent) as chat:
        await chat.result(await chat.send("Go", caller={"user": "ada"}, fields={"page": 3}))
    assert [(c.conversation, c.call_id, c.caller, c.fields) for c in seen] == [
        ("chat", id, {"user": "ada"}, {"page": 3}) for id in ("one", "two")
    ]
    assert seen[0].idempotency_key != seen[1].idempotency_key
    assert look.schema.parameters["properties"] == {}


@pytest.mark.parametrize("vocabulary", ["ai-sdk", "ag-ui", "pi"])
async def test_large_and_awkward_outputs_are_stored_whole(vocabulary, store_url):
    rows = [{"n": n, "text": "x" * 1000} for n in range(3000)]

    @tool
    def dump():
        return {"rows": rows, "nul": "a\0b", "half": "\ud83d", "day": datetime.date(2020, 1, 2)}

    agent = scripted(Call("dump"), "Done.", tools=[dump], vocabulary=vocabulary)
    async with chatting(agent, store_url) as chat:
        await chat.result(await chat.send({"role": "user", "parts": [], "metadata": {"nul": "\0"}}))
    async with chatting(agent, store_url) as chat:
        asked, reply = await chat.messages()
    assert asked["metadata"] == {"nul": "\0"}
    assert results(reply) == [{"rows": rows, "nul": "a\0b", "half": "\ufffd", "day": "2020-01-02"}]


@on_both_loops
async def test_an_exceptions_text_is_in_the_ledger_and_nowhere_else():
    @tool
    def connect():
        raise PermissionError("password hunter2")

    result = await once(connect)
    [call] = result.calls
    assert results(result.message) == ["The tool failed with PermissionError."]
    assert (call.name, call.state, call.error) == ("connect", "error", "PermissionError: password hunter2")
    assert call.started_at <= call.ended_at


@on_both_loops
async def test_a_tool_that_exits_takes_nothing_else_down():
    @tool
    def script():
        sys.exit(2)

    @tool
    async def coroutine():
        sys.exit(2)

    for function in (script, coroutine):
        assert results((await once(function)).message) == ["The tool failed with SystemExit."]


def test_a_tool_that_awaits_a_cancelled_future_takes_nothing_else_down():
    @tool
    async def fetch():
        future = asyncio.get_running_loop().create_future()
        future.cancel()
        await future

    result = asyncio.run(asyncio.wait_for(once(fetch), 10))
    assert results(result.message) == ["The tool failed with CancelledError."]


@pytest.mark.parametrize("use", [lambda: asyncio.sleep(1), lambda: asyncio.sleep(0), lambda: asyncio.to_thread(int)])
async def test_an_asyncio_tool_under_trio_says_so(use):
    @tool
    async def fetch():
        await use()

    assert results((await once(fetch)).message)[0].startswith("The tool needs asyncio")


@on_both_loops
async def test_a_timeout_is_an_error_if_the_tool_is_idempotent_and_otherwise_unknown():
    for idempotent, state in [(True, "error"), (False, "unknown")]:
        result = await once(tool(name="hang", timeout=0.01, idempotent=idempotent)(hang))
        assert (states(result), "timed out" in result.calls[0].error) == ([state], True)


async def hang():
    await anyio.sleep_forever()


@on_both_loops
async def test_a_thread_that_timed_out_keeps_its_slot_and_its_late_result_is_recorded():
    release, events = threading.Event(), []

    @tool(timeout=0.05)
    def slow():
        release.wait(30)
        events.append("slow ended")
        return "late"

    @tool
    def quick():
        events.append("quick ran")

    def script(request):
        if not request.reply:
            return Call("slow")
        events.append("model asked")
        return Call("quick") if len(results(*request.reply)) == 1 else "Done."

    async with chatting(scripted(script, tools=[slow, quick], tool_call_concurrency=1)) as chat:
        await chat.send("Go")
        await eventually(lambda: events)
        await anyio.sleep(0.05)
        release.set()
        call = (await chat.result()).calls[0]
    assert events[:3] == ["model asked", "slow ended", "quick ran"]
    assert (call.state, call.late, call.late_output) == ("unknown", "ok", "late")


async def test_a_thread_that_never_ends_does_not_hold_the_turn_for_ever():
    release = threading.Event()
    stuck = tool(name="stuck", timeout=0.01, idempotent=True)(lambda: release.wait(30))
    agent = scripted(Call("stuck"), Call("stuck"), "Done.", tools=[stuck], tool_call_concurrency=1, stall_timeout=0.3)
    try:
        assert states(await agent.generate("Go")) == ["error", "not-run"]
    finally:
        release.set()


@on_both_loops
async def test_after_a_stop_in_a_thread_the_next_request_has_a_result_for_the_call():
    started, release, requests = threading.Event(), threading.Event(), []

    @tool
    def charge():
        started.set()
        release.wait(30)
        return "charged"

    def script(request):
        requests.append(request)
        return Call("charge") if request.user_text == "Go" else "Hello."

    async with chatting(scripted(script, tools=[charge])) as chat:
        await chat.send("Go")
        await eventually(started.is_set)
        await chat.stop()
        await chat.result(await chat.send("hello"))
        release.set()
        with anyio.fail_after(30):
            while (await chat.calls())[0].late_output != "charged":
                await anyio.sleep(0.005)
    assert "was stopped, and may or may not have taken effect" in results(*requests[1].messages)[0]


async def test_after_an_unknown_outcome_the_tool_is_refused_until_the_user_writes():
    runs = []

    @tool
    async def charge(note: str):
        runs.append(note)
        if len(runs) == 1:
            raise OutcomeUnknown("the bank hung up")
        return "charged"

    async with chatting(scripted(insistent("charge"), tools=[charge])) as chat:
        assert states(await chat.result(await chat.send("Go"))) == ["unknown", "not-run", "not-run"]
        assert states(await chat.result(await chat.send("Yes, try again"))) == ["ok"]
    assert len(runs) == 2


async def cut_midway(tmp_path, **terms):
    """Crash inside a tool, and return the recovered turn and the key of each run."""
    keys = []

    @tool(**terms)
    async def charge(note: str, context: ToolContext):
        keys.append(context.idempotency_key)
        return await hang() if len(keys) == 1 else "charged"

    agent = scripted(insistent("charge"), tools=[charge])
    async with doomed(agent, store_in(tmp_path)) as chat:
        await chat.send("Go")
        await eventually(lambda: keys)
    async with chatting(agent, store_in(tmp_path)) as chat:
        return await chat.result(), keys


async def test_an_idempotent_call_runs_again_with_the_same_key(tmp_path):
    result, keys = await cut_midway(tmp_path, idempotent=True)
    assert (states(result), keys) == (["ok"], [keys[0]] * 2)


async def test_reconcile_settles_a_cut_call(tmp_path):
    asked = []

    def find(note: str, context: ToolContext):
        asked.append((note, context.idempotency_key))
        return "charged"

    result, keys = await cut_midway(tmp_path, reconcile=find)
    assert (results(result.message), asked) == (["charged"], [("try 0", key) for key in keys])


@pytest.mark.parametrize(
    "reconcile", [None, lambda: None, lambda: 1 / 0, hang], ids=["none", "empty", "raises", "hangs"]
)
async def test_a_reconcile_that_finds_nothing_never_permits_a_second_run(tmp_path, reconcile):
    terms = {"timeout": 0.5} if reconcile is hang else {}
    result, keys = await cut_midway(tmp_path, reconcile=reconcile, **terms)
    assert (states(result), len(keys)) == (["unknown", "not-run", "not-run"], 1)


@pytest.mark.parametrize(("seconds", "grace", "state"), [(0.05, 30, "ok"), (60, 0.05, "unknown")])
async def test_a_shutdown_gives_a_running_tool_its_grace_and_hands_the_rest_over(tmp_path, seconds, grace, state):
    runs = []

    @tool
    async def work(name: str):
        runs.append(name)
        await anyio.sleep(seconds)

    calls = [Call("work", {"name": name}) for name in "ab"]
    agent = scripted(calls, "Done.", tools=[work], tool_call_concurrency=1)
    async with chatting(agent, store_in(tmp_path), grace=grace) as chat:
        await chat.send("Go")
        await eventually(lambda: runs)
    assert runs == ["a"]
    async with chatting(agent, store_in(tmp_path)) as chat:
        result = await chat.result()
    assert (result.outcome, states(result)) == ("completed", [state, "ok" if state == "ok" else "not-run"])
    assert runs.count("a") == 1


async def test_the_step_limit_ends_a_model_that_never_stops_calling():
    with pytest.raises(TurnFailed, match="limit of 3 steps") as failure:
        await scripted(lambda _: Call("noop"), tools=[tool(name="noop")(lambda: 1)], max_steps=3).generate("Go")
    assert results(failure.value.result.message) == [1, 1, 1]


async def test_a_tool_error_is_shown_as_it_is():
    @tool
    async def refund():
        raise ToolError("The order is too old.")

    assert results((await once(refund)).message) == ["The order is too old."]


def test_what_cannot_be_a_tool_is_refused():
    def generator():
        yield

    for function, terms, error in [
        (lambda: 1, {}, "Pass name="),
        (generator, {}, "must be `async def`"),
        (lambda *args: 1, {"name": "x"}, "by name"),
        (hang, {"timeout": 0}, "above 0"),
        (hang, {"reconcile": True}, "reconcile= takes a function"),
    ]:
        with pytest.raises((TypeError, ValueError), match=error):
            tool(**terms)(function)
