"""What every framework's producer promises."""

import asyncio
import datetime
import json
import math
import threading

import pytest

from perdure.adapters import Agent, TurnFailed
from perdure.adapters.frameworks import tool_context
from perdure.adapters.models import Call, Pause
from perdure.adapters.runtime import committer
from tests.adapters.frameworks import scripted
from tests.adapters.frameworks.scripted import ask, calls_of, on_asyncio, running

pytestmark = pytest.mark.parametrize("make", [scripted.pydantic_ai, scripted.langgraph, scripted.openai_agents])
vocabularies = pytest.mark.parametrize("vocabulary", ["ai-sdk", "ag-ui", "pi"])


def once(*calls):
    """Make these calls, then say what came of them."""
    return lambda seen: [json.dumps(seen.results, default=str)] if seen.results else ["Let me see. ", *calls]


def said(result):
    return json.loads(result.text.removeprefix("Let me see. "))


@pytest.fixture
def charged():
    return []


@pytest.fixture
def charge(charged):
    async def charge(cents: int = 1) -> dict:
        charged.append(cents)
        return {"receipt": len(charged)}

    return charge


@vocabularies
@on_asyncio
async def test_text_and_calls_are_stored_and_the_next_turn_sees_them(make, vocabulary, charge, tmp_path):
    sizes = []

    def script(seen):
        sizes.append(len(seen.messages))
        return once(Call("charge", {"cents": 5}))(seen)

    async with running(make(script, [charge]), tmp_path, vocabulary=vocabulary) as runtime:
        first, second = await ask(runtime), await ask(runtime)
    assert (said(first), said(second)) == ([["ok", {"receipt": 1}]], [["ok", {"receipt": 2}]])
    (part,), (entry,) = calls_of(first.message), first.calls
    assert (part["state"], part["input"], part["output"]) == ("output-available", {"cents": 5}, {"receipt": 1})
    assert (entry.id, entry.name, entry.arguments, entry.state) == ("call_1", "charge", {"cents": 5}, "ok")
    assert calls_of(second.message)[0]["toolCallId"] == second.calls[0].id != "call_1"
    assert sizes == [1, 3, 5, 7]


@on_asyncio
async def test_two_identical_calls_both_run(make, charge, charged, tmp_path):
    async with running(make(once(Call("charge"), Call("charge")), [charge]), tmp_path) as runtime:
        result = await ask(runtime)
    assert charged == [1, 1]
    assert [part["output"] for part in calls_of(result.message)] == [{"receipt": 1}, {"receipt": 2}]


@on_asyncio
async def test_the_agents_limit_bounds_the_frameworks_tools(make, tmp_path):
    events = []

    async def work(n: int) -> None:
        events.append(("start", n))
        await asyncio.sleep(0.05 if n == 0 else 0)
        events.append(("end", n))

    producer = make(once(*(Call("work", {"n": n}) for n in range(3))), [work])
    async with running(producer, tmp_path, tool_call_concurrency=1) as runtime:
        await ask(runtime)
    assert events == [(what, n) for n in range(3) for what in ("start", "end")]


@on_asyncio
async def test_a_sync_tool_runs_in_a_thread_and_knows_its_caller(make, tmp_path):
    def whoami() -> dict:
        context = tool_context()
        in_thread = threading.current_thread() is not threading.main_thread()
        return {"caller": context.caller, "key": len(context.idempotency_key), "thread": in_thread}

    async with running(make(once(Call("whoami")), [whoami]), tmp_path) as runtime:
        assert said(await ask(runtime, caller="ada")) == [["ok", {"caller": "ada", "key": 32, "thread": True}]]


@on_asyncio
async def test_an_output_that_is_not_json_is_stored_as_text(make, tmp_path):
    async def today():
        return datetime.date(2027, 1, 2)

    async with running(make(once(Call("today")), [today]), tmp_path) as runtime:
        assert calls_of((await ask(runtime)).message)[0]["output"] == "2027-01-02"


@on_asyncio
async def test_a_tools_exception_is_a_failed_call_whose_text_stays_on_the_server(make, tmp_path):
    async def broken() -> None:
        raise KeyError("hunter2")

    async with running(make(once(Call("broken")), [broken]), tmp_path) as runtime:
        result = await ask(runtime)
    assert said(result) == [["error", "The tool failed with KeyError."]]
    assert "hunter2" not in json.dumps(result.message)
    assert "hunter2" in result.calls[0].error


@pytest.mark.parametrize("call", [Call("charge", '{"cents": 12'), Call("charge", {"cents": "x"}), Call("nothing")])
@on_asyncio
async def test_a_cut_or_invalid_call_does_not_run_and_the_model_is_told(make, call, charge, charged, tmp_path):
    async with running(make(once(call), [charge]), tmp_path) as runtime:
        result = await ask(runtime)
    assert (charged, result.outcome, said(result)[0][0]) == ([], "completed", "error")
    assert [part["state"] for part in calls_of(result.message)] == ["output-error"]


@vocabularies
@on_asyncio
async def test_after_an_error_the_cut_text_is_replaced_and_the_result_kept(make, vocabulary, charge, charged, tmp_path):
    faults = [OSError("hunter2")]

    def script(seen):
        if not seen.results:
            return [Call("charge")]
        return ["A false start ", Pause(0.05), faults.pop()] if faults else ["Charged."]

    async with running(make(script, [charge]), tmp_path, vocabulary=vocabulary) as runtime:
        result = await ask(runtime)
    assert (result.text, charged, len(calls_of(result.message))) == ("Charged.", [1], 1)


@pytest.mark.parametrize(("continuation", "text"), [("anchor", "One two three four."), ("prefill", "Afresh.")])
@on_asyncio
async def test_cut_text_is_continued_by_anchor_and_never_sent_as_a_prefill(make, continuation, text, tmp_path):
    faults = [OSError()]

    def script(seen):
        if faults:
            return ["One two ", Pause(0.05), faults.pop()]
        return ["Afresh."] if len(seen.user) == 1 else ["One two three four."]

    async with running(make(script), tmp_path, continuation=continuation) as runtime:
        assert (await ask(runtime)).text == text


@on_asyncio
async def test_after_an_error_a_write_is_not_repeated_and_a_read_is_fresh(make, charge, charged, tmp_path):
    faults = [OSError()]

    async def count() -> dict:
        return {"charges": len(charged)}

    def script(seen):
        if len(seen.results) == 2 and faults:
            return [faults.pop()]
        return [[Call("count")], [Call("charge")], [Call("charge")], [Call("count")], ["Done."]][len(seen.results)]

    async with running(make(script, [charge, count], idempotent=["count"]), tmp_path) as runtime:
        outputs = [part["output"] for part in calls_of((await ask(runtime)).message)]
    assert outputs == [{"charges": 0}, {"receipt": 1}, {"receipt": 1}, {"charges": 1}]


@pytest.mark.parametrize(("status", "attempts"), [(401, 1), (503, 3)])
@on_asyncio
async def test_a_providers_status_decides_on_a_retry_and_its_text_is_not_shown(make, status, attempts, tmp_path):
    asked, error = [], Exception("hunter2")
    error.status_code = status
    async with running(make(lambda seen: asked.append(1) or [error]), tmp_path) as runtime:
        result = await ask(runtime)
    assert (result.outcome, len(asked)) == ("failed", attempts)
    assert result.error.endswith(f"HTTP {status}")


@on_asyncio
async def test_a_stop_cancels_the_tool_and_the_next_turn_sees_a_result_for_it(make, tmp_path):
    started, cancelled, histories = asyncio.Event(), asyncio.Event(), []

    async def slow() -> None:
        started.set()
        try:
            await asyncio.sleep(math.inf)
        finally:
            cancelled.set()

    def script(seen):
        histories.append(seen.messages)
        return ["Hello."] if seen.user[-1] == "hello" else [Call("slow")]

    async with running(make(script, [slow]), tmp_path) as runtime:
        await runtime.chat("a", "c").send("go")
        await started.wait()
        await runtime.chat("a", "c").stop()
        await cancelled.wait()
        assert (await ask(runtime, "hello")).text == "Hello."
    assert "outcome of this call is unknown" in repr(histories[-1])


@pytest.mark.parametrize("vocabulary", ["ai-sdk", "ag-ui"])
@pytest.mark.parametrize("approved", [True, False])
@on_asyncio
async def test_the_frameworks_approval_pauses_the_turn(make, approved, vocabulary, charge, charged, tmp_path):
    looked = []

    async def look() -> None:
        looked.append(1)

    producer = make(once(Call("look"), Call("charge", {"cents": 7})), [look, charge], gated=["charge"])
    async with running(producer, tmp_path, vocabulary=vocabulary) as runtime:
        chat = runtime.chat("a", "c")
        for turn in (1, 2):  # in the second, the provider's ids have been used before
            waiting = await ask(runtime)
            (gated,) = (part for part in calls_of(waiting.message) if part["state"] == "approval-requested")
            assert (waiting.outcome, gated["input"], len(charged)) == ("waiting", {"cents": 7}, (turn - 1) * approved)
            result = await chat.result(await chat.approve(gated["toolCallId"], approved))
            assert (result.outcome, len(charged), len(looked)) == ("completed", turn * approved, turn)
            assert sorted(status for status, _ in said(result)) == ["ok" if approved else "error", "ok"]


@pytest.mark.parametrize("vocabulary", ["ai-sdk", "ag-ui"])
@on_asyncio
async def test_a_call_that_is_approved_twice_runs_twice(make, vocabulary, charge, charged, tmp_path):
    producer = make(lambda seen: ["Done."] if len(seen.results) == 2 else [Call("charge")], [charge], gated=["charge"])
    async with running(producer, tmp_path, vocabulary=vocabulary) as runtime:
        chat, result = runtime.chat("a", "c"), await ask(runtime)
        while result.outcome == "waiting":
            result = await chat.result(await chat.approve(calls_of(result.message)[-1]["toolCallId"]))
    assert (result.text, charged) == ("Done.", [1, 1])


@on_asyncio
async def test_a_message_that_steers_reaches_the_model_after_the_result(make, tmp_path):
    started = asyncio.Event()
    steered = asyncio.Event()

    async def look() -> str:
        started.set()
        await steered.wait()
        return "a red door"

    def script(seen):
        return [Call("look")] if seen.user == ["go"] else [f"{seen.user} {'a red door' in repr(seen.messages)}"]

    async with running(make(script, [look]), tmp_path, overlap="steer") as runtime:
        chat = runtime.chat("a", "c")
        await chat.send("go")
        await started.wait()
        second = await chat.send("left")
        steered.set()
        assert (await chat.result(second)).text == "['go', 'left'] True"


@on_asyncio
async def test_an_image_reaches_the_model_and_a_bucket_address_does_not(make, tmp_path):
    urls = ["data:image/png;base64,aGVsbG8=", "s3://bucket/key"]
    parts = [{"type": "text", "text": "Look"}, *({"type": "file", "mediaType": "image/png", "url": u} for u in urls)]
    async with running(make(lambda seen: [repr(seen.user)]), tmp_path) as runtime:
        text = (await ask(runtime, {"role": "user", "parts": parts})).text
    assert "image/png" in text
    assert "s3:" not in text


@on_asyncio
async def test_text_waits_in_order_when_the_store_cannot_keep_up_with_it(make, tmp_path, monkeypatch):
    def drain(feed, now, drain=committer.Feed.drain):
        batches.append(len(feed._items))
        drain(feed, now)

    batches = []
    monkeypatch.setattr(committer.Feed, "drain", drain)
    monkeypatch.setattr(committer, "FULL_BYTES", 1000)  # about three words
    words = [f"{number} " for number in range(300)]
    response = [item for word in words for item in (word, Pause(0))]
    async with running(make(lambda seen: response), tmp_path) as runtime:
        assert (await ask(runtime)).text == "".join(words)
    assert max(batches) < 10


@on_asyncio
async def test_a_reply_longer_than_the_backlog_arrives_whole(make, tmp_path):
    text = " ".join(map(str, range(3000)))
    async with running(make(lambda seen: [text]), tmp_path) as runtime:
        assert (await ask(runtime)).text == text


async def test_under_trio_the_turn_fails_at_once_and_points_to_the_asgi_app(make):
    asked = []
    with pytest.raises(TurnFailed, match="ASGI app"):
        await Agent("a", producer=make(asked.append)).generate("hi")
    assert not asked


def test_one_name_is_not_taken_for_a_list_of_letters(make):
    with pytest.raises(TypeError, match="list of tool names"):
        make(None, idempotent="look")


@on_asyncio
async def test_imported_calls_may_have_null_for_the_fields_that_they_lack(make, tmp_path):
    nulls = dict.fromkeys(("output", "errorText", "approval", "callProviderMetadata"))
    states = ("output-available", "output-error", "output-denied")
    calls = [nulls | {"type": "tool-old", "toolCallId": state, "state": state, "input": {}} for state in states]
    async with running(make(lambda seen: ["Hello."], []), tmp_path) as runtime:
        await runtime.chat("a", "c").import_messages([{"role": "assistant", "parts": calls}])
        assert (await ask(runtime)).text == "Hello."
