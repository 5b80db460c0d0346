"""Recovery through the runtime: from a provider's faults, through the real adapters, and with the hook."""

import math
import time

import anyio
import pytest

from perdure.adapters import Agent, Budget, Recovery, Runtime, TurnFailed, tool
from perdure.adapters.models import Call, Cut, Pause, Reasoning
from tests.adapters.scenes import QUICK, chatting, doomed, eventually, results, scripted, shown, store_in
from tests.core.turn.test_merge import TEXTS
from tests.support.providers import KEY, Drop, Fail, FakeAnthropic, FakeChat, FakeResponses, Status
from tests.support.replies import displayed

FAKES = [FakeChat, FakeResponses, FakeAnthropic]
STALL = Pause(math.inf)


def talking_to(fake, continuation=None, *, background=False, **settings):
    options = ({"continuation": continuation} if continuation else {}) | ({"background": True} if background else {})
    model = fake.model(**options)
    model.warm()
    return Agent("test", model=model, budget=QUICK, **settings)


@pytest.mark.parametrize("Fake", FAKES)
async def test_passing_faults_are_retried_and_retry_after_is_honoured(Fake):
    faults = [Status(429, headers={"retry-after-ms": "150"}), Status(503), Fail(), Drop(), Cut()]
    with Fake(*faults, "At last.") as fake:
        agent, began = talking_to(fake), time.monotonic()
        assert (await agent.generate("Go")).text == "At last."
    assert (len(fake.requests), time.monotonic() - began >= 0.15) == (6, True)


@pytest.mark.parametrize("Fake", FAKES)
@pytest.mark.parametrize(("status", "requests"), [(401, 1), (500, 6)])
async def test_a_lasting_fault_ends_the_turn_with_its_cause(Fake, status, requests):
    with Fake(Status(status, "some_code")) as fake, pytest.raises(TurnFailed, match=f"HTTP {status}") as failure:
        await talking_to(fake).generate("Go")
    assert (len(fake.requests), KEY in repr(failure.value.result)) == (requests, False)


@pytest.mark.parametrize("Fake", [FakeChat, FakeAnthropic])
@pytest.mark.parametrize(
    ("prefill", "text"),
    [("refuse-whitespace", "The cat sat down."), ("refuse", "A new answer."), ("ignore", "A new answer.")],
)
async def test_a_prefill_is_trimmed_and_falls_back_if_it_is_refused_or_ignored(Fake, prefill, text):
    with Fake(["The cat sat ", Drop()], text, prefill=prefill) as fake:
        assert (await talking_to(fake, "prefill").generate("Go")).text == text
    assert [request.prefill for request in fake.requests[1:]] == ["The cat sat", ""][: 1 + (text[0] == "A")]


@pytest.mark.parametrize("Fake", FAKES)
async def test_an_anchor_request_that_the_provider_rejects_falls_back_to_a_new_answer(Fake):
    with Fake(["The cat sat ", Drop()], Status(400), "A new answer.") as fake:
        assert (await talking_to(fake).generate("Go")).text == "A new answer."


@pytest.mark.parametrize("cut", [False, True])
async def test_a_calls_item_id_goes_back_only_with_the_reasoning_that_led_to_it(cut):
    @tool
    def look():
        return "seen"

    first = [[Reasoning("First"), "I will now", Drop()]] if cut else []
    with FakeResponses(*first, [Reasoning("Second"), "I will now look.", Call("look")], "Done.") as fake:
        await talking_to(fake, tools=[look]).generate("Go")
    [call] = [item for item in fake.requests[-1].body["input"] if item.get("type") == "function_call"]
    assert (len(fake.requests), "id" in call) == (2 + cut, not cut)


@pytest.mark.parametrize("Fake", FAKES)
async def test_the_default_asks_with_a_note_that_is_never_stored(Fake):
    with Fake(["The cat sat ", Drop()], "The cat sat down.", prefill="refuse") as fake:
        async with chatting(talking_to(fake)) as chat:
            assert (await chat.result(await chat.send("Go"))).text == "The cat sat down."
            assert len(await chat.messages()) == 2
    assert fake.requests[1].turns[-1][0] == "user"
    assert fake.requests[1].turns[-1][1].endswith("exactly this text:\nThe cat sat")


@pytest.mark.parametrize("Fake", FAKES)
async def test_a_silent_provider_is_hung_up_on_and_each_reader_gets_one_ending(Fake):
    with Fake([STALL], "Awake.") as fake:
        chunks = [chunk async for chunk in talking_to(fake, stall_timeout=0.4).stream("Go")]
        await eventually(fake.requests[0].hung_up.is_set)
    assert [chunk["type"] for chunk in chunks if chunk["type"] in ("finish", "error", "abort")] == ["finish"]
    assert "".join(chunk.get("delta", "") for chunk in chunks) == "Awake."


@pytest.mark.parametrize("Fake", FAKES)
async def test_a_stop_hangs_up_on_the_provider(Fake):
    with Fake(["Some words ", STALL]) as fake:
        async with chatting(talking_to(fake)) as chat:
            await chat.send("Go")
            await shown(chat, "words ")
            await chat.stop()
            await eventually(fake.requests[0].hung_up.is_set)
            assert ((await chat.result()).text, len(fake.requests)) == ("Some words ", 1)


@pytest.mark.parametrize("Fake", FAKES)
async def test_a_strict_provider_takes_back_signed_reasoning_and_calls_after_a_crash(Fake, tmp_path):
    runs = []
    look = tool(name="look")(lambda: runs.append(1) or "seen")
    first = [Reasoning("I should look."), Call("look", id="same")]
    with Fake(first, first, [Reasoning("Now "), "It is ", STALL], "It is seen.") as fake:
        async with doomed(talking_to(fake, tools=[look]), store_in(tmp_path)) as chat:
            await chat.send("Go")
            await shown(chat, "It is ")
        async with chatting(talking_to(fake, tools=[look]), store_in(tmp_path)) as chat:
            result = await chat.result()
    assert (result.text, results(result.message), runs, len(fake.requests)) == ("It is seen.", ["seen"] * 2, [1, 1], 4)


@pytest.mark.parametrize("Fake", FAKES)
async def test_a_call_in_a_response_that_was_cut_never_runs(Fake):
    runs = []
    with Fake([Call("look"), Drop()], "Never mind.") as fake:
        result = await talking_to(fake, tools=[tool(name="look")(lambda: runs.append(1))]).generate("Go")
    assert (runs, results(result.message), result.text) == ([], [], "Never mind.")


@pytest.mark.parametrize("lost", [False, True])
async def test_a_background_response_is_reattached_or_else_generated_again(tmp_path, lost):
    with FakeResponses(["The cat ", STALL, "sat down."], "A new answer.") as fake:
        async with doomed(talking_to(fake, background=True), store_in(tmp_path)) as chat:
            await chat.send("Go")
            await shown(chat, "cat ")
        if lost:
            fake.stored.clear()
        async with chatting(talking_to(fake, background=True), store_in(tmp_path)) as chat:
            assert (await chat.result()).text == ("A new answer." if lost else "The cat sat down.")
    assert [request.method for request in fake.requests] == ["POST", "GET", "POST"][: 2 + lost]


async def test_a_stop_cancels_a_background_response_and_a_shutdown_does_not():
    with FakeResponses(["The cat ", STALL]) as fake:
        for ending in ("stop", "shutdown"):
            async with chatting(talking_to(fake, background=True)) as chat:
                await chat.send("Go")
                await shown(chat, "cat ")
                if ending == "stop":
                    await chat.stop()
    assert fake.cancelled == ["r1"]


@pytest.mark.parametrize("kind", TEXTS)
async def test_a_scripted_model_that_follows_the_note_is_joined_at_every_cut(kind):
    text, requests = TEXTS[kind], []

    def script(request):
        requests.append(request.continuation)
        return text if request.continuation else [text[: int(request.user_text)], Cut()]

    agent = scripted(script, continuation="anchor")
    async with Runtime(agent, "sqlite://") as runtime:
        cuts = range(1, len(text) + 1)
        chats = [runtime.chat(agent, str(cut)) for cut in cuts]
        for cut, chat in zip(cuts, chats, strict=True):
            await chat.send(str(cut))
        assert {(await chat.result()).text for chat in chats} == {text}
    assert requests.count(None) == len(chats)
    assert requests.count("anchor") <= len(chats) + text.count(".") + text.count("。") + 1


async def test_a_streams_reader_is_told_of_a_replacement():
    answers = iter([["The first answer ", Pause(0.05), Cut()], "The second."])
    agent = scripted(lambda _: next(answers), continuation="restart")
    chunks = [chunk async for chunk in agent.stream("Go")]
    assert displayed(agent.policy.codec, chunks).text == "The second."


async def stream_with_a_replaced_sentence(vocabulary):
    first = ["It was late. The door was ", Pause(0.05), Cut()]
    answers = iter([first, *["Once upon a time."] * 3, "It was late. The lamp was cold."])
    agent = scripted(lambda _: next(answers), continuation="anchor", vocabulary=vocabulary)
    return agent.policy.codec, [chunk async for chunk in agent.stream("Go")]


async def test_an_ai_sdk_reader_is_told_of_a_replaced_sentence():
    codec, chunks = await stream_with_a_replaced_sentence("ai-sdk")
    assert displayed(codec, chunks).text == "It was late. The lamp was cold."


async def test_an_ag_ui_reader_gets_a_snapshot_of_the_sentences_that_stand():
    _, chunks = await stream_with_a_replaced_sentence("ag-ui")
    at = max(at for at, chunk in enumerate(chunks) if chunk["type"] == "MESSAGES_SNAPSHOT")
    kept = chunks[at]["messages"][-1]
    added = "".join(chunk.get("delta", "") for chunk in chunks[at:] if chunk.get("messageId") == kept["id"])
    assert (kept["content"], added) == ("It was late.", " The lamp was cold.")


async def broken_hook(_):
    await anyio.sleep(0)
    raise KeyError


@pytest.mark.parametrize(
    ("choose", "outcome", "text"),
    [
        (lambda _: None, "completed", "one two."),
        (lambda _: Recovery(persist=False), "completed", "Afresh."),
        (lambda _: Recovery(resume=False), "failed", "one "),
        (lambda _: Recovery(persist=False, resume=False), "failed", ""),
        (lambda _: "nonsense", "completed", "one two."),
        (broken_hook, "completed", "one two."),
    ],
)
async def test_on_recovery_sees_the_interruption_and_decides(tmp_path, choose, outcome, text):
    seen = []
    async with doomed(scripted(["one ", STALL]), store_in(tmp_path)) as chat:
        await chat.send("Go", caller="ada")
        await shown(chat, "one")
    agent = scripted(lambda r: "one two." if r.prefix else "Afresh.", on_recovery=lambda i: seen.append(i) or choose(i))
    async with chatting(agent, store_in(tmp_path)) as chat:
        result = await chat.result()
    assert (result.outcome, result.text) == (outcome, text)
    assert [(i.cause, i.count, i.partial.text, i.caller) for i in seen] == [("crash", 1, "one ", "ada")]


async def test_a_shutdown_is_not_a_stop_and_costs_nothing(tmp_path):
    agent = scripted(["one ", STALL, "two."], budget=Budget(interruptions=1))
    async with chatting(agent, store_in(tmp_path)) as chat:
        await chat.send("Go")
        await shown(chat, "one")
    async with chatting(agent, store_in(tmp_path)) as chat:
        result = await chat.result()
    assert (result.outcome, result.text) == ("completed", "one two.")
