"""Conversations from server code."""

import math

import anyio
import pytest

from perdure.adapters import Refused, Runtime
from perdure.adapters.models import Call, Finish, Pause
from tests.adapters.scenes import chatting, on_both_loops, results, scripted, shown


def echo(request):
    return ["Waiting ", Pause(math.inf)] if request.user_text == "wait" else f"You said {request.user_text}."


def said(role, text, **more):
    return {"role": role, "parts": [{"type": "text", "text": text}], **more}


@on_both_loops
async def test_a_turn_is_started_followed_and_read_with_no_client():
    async with chatting(scripted(echo)) as chat:
        request = await chat.send("hi")
        for _ in ("live", "after its end"):
            chunks = [chunk async for chunk in chat.follow(request)]
            assert (chunks[0]["type"], chunks[-1]["type"]) == ("start", "finish")
            assert "".join(chunk.get("delta", "") for chunk in chunks) == "You said hi."
        assert (await chat.messages())[-1] == (await chat.result(request)).message


@on_both_loops
async def test_a_request_id_makes_a_send_safe_to_repeat():
    async with chatting(scripted(echo)) as chat:
        for _ in range(2):
            await chat.result(await chat.send("hi", request="once"))
        assert len(await chat.messages()) == 2


@on_both_loops
async def test_two_sends_at_the_same_instant_follow_the_overlap_policy():
    async def send(text):
        try:
            outcomes.append((await chat.result(await chat.send(text))).text)
        except Refused as refusal:
            outcomes.append(refusal.kind)
            await chat.stop()

    for overlap, text, expected in [("queue", "hi", ["You said hi."] * 2), ("drop", "wait", ["busy"])]:
        outcomes = []
        async with chatting(scripted(echo, overlap=overlap)) as chat, anyio.create_task_group() as tabs:
            tabs.start_soon(send, text)
            tabs.start_soon(send, text)
        assert (outcomes[: len(expected)], len(outcomes)) == (expected, 2)


@on_both_loops
async def test_on_turn_end_hears_each_ending_and_its_failure_harms_nothing():
    ended = []

    async def note(result):
        await anyio.sleep(0.01)
        ended.append((result.outcome, result.text, result.caller))
        raise KeyError

    async with chatting(scripted(lambda r: 1 / 0 if r.user_text == "fail" else echo(r), on_turn_end=note)) as chat:
        await chat.send("wait", caller="ada")
        await shown(chat, "Waiting")
        await chat.stop()
        for text in ("fail", "hi"):
            await chat.result(await chat.send(text))
    assert sorted(ended) == [("completed", "You said hi.", None), ("failed", "", None), ("stopped", "Waiting ", "ada")]


@on_both_loops
async def test_conversations_are_imported_listed_and_deleted():
    agent = scripted(echo)
    async with Runtime(agent, "sqlite://") as runtime:
        for name in "cab":
            await runtime.chat(agent, name).import_messages([said("system", "Be kind."), said("assistant", name)])
        await runtime.chat(agent, "b").delete()
        assert [summary.name for summary in await runtime.conversations(agent)] == ["a", "c"]
        assert [summary.name for summary in await runtime.conversations(agent, after="a")] == ["c"]
        assert [len(await runtime.chat(agent, name).messages()) for name in "abc"] == [2, 0, 2]


@on_both_loops
async def test_deleting_a_conversation_releases_those_who_wait_for_it():
    async def wait(request):
        with pytest.raises(LookupError, match="no request"):
            await chat.result(request)

    async with chatting(scripted(echo)) as chat, anyio.create_task_group() as tasks:
        requests = [await chat.send("wait"), await chat.send("queued")]
        for request in requests:
            tasks.start_soon(wait, request)
        await shown(chat, "Waiting")
        await chat.delete()


async def test_an_imported_call_with_no_result_is_repaired_for_the_model():
    dangling = {"type": "tool-charge", "toolCallId": "c", "state": "input-available", "input": {}}
    async with chatting(scripted(lambda request: results(*request.messages)[0])) as chat:
        await chat.import_messages([said("user", "Pay"), {"role": "assistant", "parts": [dangling]}])
        assert "may or may not have taken effect" in (await chat.result(await chat.send("hello"))).text


async def test_what_cannot_be_stored_is_refused_and_changes_nothing():
    async with chatting(scripted(echo)) as chat:
        with pytest.raises(LookupError):
            await chat.result()
        with pytest.raises(LookupError):
            await anext(chat.follow("no such request"))
        with pytest.raises(ValueError, match="Only a user message"):
            await chat.send(said("assistant", "forged"))
        with pytest.raises(TypeError, match="text, or a UI message"):
            await chat.send(None)
        with pytest.raises(TypeError, match="must be JSON"):
            await chat.send("hi", caller=object())
        with pytest.raises(ValueError, match="same id"):
            await chat.import_messages([said("user", "a", id="m"), said("user", "b", id="m")])
        assert await chat.messages() == []
        await chat.send("wait")
        with pytest.raises(Refused, match="unfinished"):
            await chat.import_messages([said("user", "a")])


async def test_a_decision_must_be_true_or_false():
    async with chatting(scripted(echo)) as chat:
        with pytest.raises(TypeError, match="True or False"):
            await chat.approve("call", "no")


async def test_usage_is_summed_over_the_steps():
    steps = [
        [Call("nothing"), Finish("tool-calls", {"output_tokens": 3})],
        ["Done.", Finish("stop", {"output_tokens": 4})],
    ]
    assert (await scripted(*steps).generate("Go")).usage == {"output_tokens": 7}


async def test_an_argument_that_is_not_text_is_refused_before_it_reaches_the_conversation():
    async with chatting(scripted("Hello.")) as chat:
        for call in (
            lambda: chat.send("Hi", request=5),
            lambda: chat.approve("call", reason=5),
            lambda: chat.answer("call", error={"code": 5}),
            lambda: chat.resolve("call", error=ValueError("x")),
            lambda: chat.stop(5),
        ):
            with pytest.raises(TypeError, match="must be a string"):
                await call()
        assert (await chat.result(await chat.send("Hi"))).text == "Hello."
