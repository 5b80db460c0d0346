import math

import anyio
import pytest

from perdure.adapters import Budget, Runtime, tool
from perdure.adapters.models import Call, Cut, Fallback, ModelError, Pause, Reasoning, ScriptedModel
from tests.adapters.models.talk import agent_of, collect, talking, text, until_failure
from tests.adapters.picky import Picky, facts
from tests.adapters.scenes import chatting, doomed, eventually, shown, store_in
from tests.adapters.test_context import all_facts, fact, tell
from tests.support.providers import Drop, FakeChat, FakeResponses, Status
from tests.support.strict import Claude, Mistral, openai_error

STORY = "The cat sat down. Then it ran off to the barn and slept."
CUT = "The cat sat down. Then it ran"


@pytest.mark.parametrize("fault", [Status(503), Status(429, "insufficient_quota"), Status(401), [Drop()], [Cut()]])
async def test_a_provider_that_is_down_is_passed_over_and_not_asked_at_the_next_turn(fault, caplog):
    with FakeChat(fault) as first, Claude("Second.") as second:
        async with talking(Fallback(first.model(), second.model()), budget=Budget(errors=1)) as say:
            assert [(await say("Hi")).text for _ in range(3)] == ["Second."] * 3
    assert len(first.requests) == 1 and "model passed over" in caplog.text


@pytest.mark.parametrize("fault", [ModelError("gone", transient=True, retry_after=600), Cut(), Pause(math.inf)])
async def test_the_next_model_goes_on_in_mid_sentence(fault):
    asked = []
    first = ScriptedModel([[CUT, fault]], continuation="anchor")
    second = ScriptedModel(lambda request: asked.append(request) or STORY, continuation="anchor")
    result = await agent_of(Fallback(first, second), stall_timeout=0.5).generate("Go")
    assert (result.text, [request.prefix for request in asked]) == (STORY, [CUT])


async def test_a_provider_that_never_answers_is_waited_for_once():
    asked = []
    silent = ScriptedModel(lambda request: asked.append(request) or Pause(math.inf))
    async with talking(Fallback(silent, ScriptedModel("Second.")), stall_timeout=0.5) as say:
        assert [(await say("Hi")).text for _ in range(2)] == ["Second."] * 2
    assert len(asked) == 1


async def test_a_stop_is_not_held_against_the_provider():
    with FakeChat([Pause(math.inf)], "First.") as first:
        agent = agent_of(Fallback(first.model(), ScriptedModel("Second.")))
        async with Runtime(agent, "sqlite://") as runtime:
            chat = runtime.chat(agent, "chat")
            await chat.send("One")
            await eventually(lambda: first.requests)
            await chat.stop()
            await chat.send("Two")
            assert (await chat.result()).text == "First."


async def test_another_provider_takes_over_after_a_tool_has_run():
    runs = []
    with Claude([Reasoning("Hm"), Call("pay")], Status(529)) as first, Mistral("Paid.") as second:
        agent = agent_of(Fallback(first.model(), second.model()), tools=[tool(name="pay")(lambda: runs.append(1))])
        assert ((await agent.generate("Go")).text, runs, second.refused) == ("Paid.", [1], [])


async def test_one_request_tries_a_model_again_after_its_rest():
    replies = [ModelError("down", transient=True), "First."]
    trying, go_on = anyio.Event(), anyio.Event()

    async def first(request):
        if len(replies) == 2:
            return replies.pop(0)
        trying.set()
        await go_on.wait()
        return replies[0]

    model = Fallback(ScriptedModel(first), ScriptedModel("Second."), rest=0.5)
    assert text(await collect(model)) == "Second."
    await anyio.sleep(0.5)
    async with anyio.create_task_group() as group:
        group.start_soon(collect, model)
        await trying.wait()
        assert text(await collect(model)) == "Second."
        go_on.set()
    assert text(await collect(model)) == "First."


@pytest.mark.parametrize("refusal", [openai_error("Bad", param="messages"), openai_error("Bad", param="seed")])
async def test_a_refused_request_is_not_sent_elsewhere(refusal):
    with FakeChat(refusal, "First.") as first:
        model = Fallback(first.model(), ScriptedModel("Second."))
        _, error = await until_failure(model)
        assert (error.detail.message, text(await collect(model))) == ("Bad", "First.")


async def test_with_all_down_each_is_still_tried_and_the_error_that_may_pass_is_raised():
    with FakeChat(Status(503), "Back.") as first, FakeChat(Status(401)) as second:
        model = Fallback(first.model(), second.model())
        _, error = await until_failure(model)
        assert error.transient and text(await collect(model)) == "Back."


async def test_a_model_that_cannot_continue_replaces_the_cut_text():
    first = ScriptedModel([[CUT, Cut()]])
    second = ScriptedModel(lambda request: f"Anew, {request.continuation}.", continuation="restart")
    assert (await agent_of(Fallback(first, second)).generate("Go")).text == "Anew, None."


async def test_a_background_response_is_cancelled_and_reattached_only_at_its_own_provider():
    with FakeResponses(["One", Drop()]) as first, FakeResponses(["Two ", Pause(math.inf)]) as second:
        agent = agent_of(Fallback(first.model(background=True), second.model(background=True)))
        async with Runtime(agent, "sqlite://") as runtime:
            chat = runtime.chat(agent, "chat")
            await chat.send("Go")
            await eventually(lambda: second.requests)
            await shown(chat, "Two")
            await chat.stop()
    assert (second.requests[0].method, first.cancelled, second.cancelled) == ("POST", [], ["r1"])


async def test_the_finish_names_the_model_that_answered():
    model = Fallback(ScriptedModel(ModelError("down", transient=True)), ScriptedModel("Hi"))
    assert (await collect(model))[-1].model == "scripted"


@pytest.mark.parametrize(("models", "complaint"), [([[1, 2]], "two or more"), (["a", "b"], "takes models")])
def test_wrong_arguments_are_named(models, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        Fallback(*models)


async def test_a_stand_ins_small_window_is_not_taken_for_the_first_models():
    first, second = Picky(), Picky(3000, names_window=True)
    async with chatting(agent_of(Fallback(first, second, rest=0))) as chat:
        first.error = ModelError("gone", transient=True)
        await tell(chat, range(8))
        assert second.summaries
        first.error = None
        await tell(chat, range(8, 20))
    assert all(fact(number) in first.last for number in range(20))


async def test_a_model_that_is_back_is_tried_though_its_request_must_be_made_again():
    first, second = Picky(name="first"), Picky(3000, name="second")
    async with chatting(agent_of(Fallback(first, second, rest=0.01))) as chat:
        first.error = ModelError("gone", transient=True)
        await tell(chat, range(8))
        first.error = None
        await anyio.sleep(0.2)
        [back] = await tell(chat, [8])
    assert [(request.model, request.outcome) for request in back.requests] == [("first", "completed")]


async def test_each_request_that_is_passed_over_is_on_record_also_a_summarys():
    first, second = Picky(name="first"), Picky(3000, name="second")
    first.error = ModelError("gone", transient=True)
    async with chatting(agent_of(Fallback(first, second, rest=0))) as chat:
        requests = [request for result in await tell(chat, range(20)) for request in result.requests]
    passed_over = [request for request in requests if request.model == "first"]
    assert (len(passed_over), len(requests)) == (len(first.seen), len(first.seen) + len(second.seen))
    assert {(request.outcome, bool(request.usage)) for request in passed_over} == {("failed", False)}
    assert {request.purpose for request in passed_over} == {"step", "summary"}
    assert facts(second.taken[-1].messages) == all_facts(20)


async def test_both_requests_are_on_record_after_a_kill_during_the_second(tmp_path):
    asked = []
    down = ScriptedModel(ModelError("gone", transient=True))
    silent = ScriptedModel(lambda request: asked.append(request) or Pause(math.inf))
    async with doomed(agent_of(Fallback(down, silent)), store_in(tmp_path)) as chat:
        await chat.send("Hi")
        await eventually(lambda: asked)
    async with chatting(agent_of(ScriptedModel("Hello.")), store_in(tmp_path)) as chat:
        assert [request.outcome for request in (await chat.result()).requests] == ["failed", "cut", "completed"]
