import math
from contextlib import aclosing

import pytest

from perdure.adapters.models import (
    Call,
    Checkpoint,
    ContinuationRefused,
    OpenAIResponses,
    Pause,
    ProviderToolCall,
    Reasoning,
    ToolInput,
)
from tests.adapters.models.talk import ask, assistant, collect, flat, only, provider_part, text, until_failure, user
from tests.support.providers import Drop, Fail, FakeResponses


def reattach(cursor):
    return ask(continuation="reattach", cursor=cursor)


def stored(events):
    return [event for event in flat(events) if not isinstance(event, ToolInput)]


@pytest.mark.parametrize(
    "answer",
    [
        [Reasoning("Let me"), Reasoning("think"), "One two", Reasoning("and so")],
        ["One two", Reasoning("Now a call"), Call("a", {"x": 1}), "three four", Reasoning("More"), Call("b")],
    ],
)
async def test_reattaching_at_any_checkpoint_gives_exactly_the_rest(answer):
    with FakeResponses(answer) as fake:
        model = fake.model(background=True)
        events = await collect(model)
        checkpoints = [at for at, event in enumerate(events) if isinstance(event, Checkpoint)]
        assert len(checkpoints) > 8
        for at in checkpoints:
            rest = await collect(model, reattach(events[at].cursor))
            assert stored(events[: at + 1] + rest) == stored(events)
            assert only(ToolInput, rest) == only(ToolInput, events)
    assert model.continuation == "reattach" and list(fake.stored) == ["r1"]


async def test_a_dropped_background_response_goes_on_without_a_second_generation():
    with FakeResponses(["One two", Drop(), " three"]) as fake:
        before, _ = await until_failure(fake.model(background=True))
        after = await collect(fake.model(background=True), reattach(before[-1].cursor))
    assert (text(before), text(after)) == ("One two", " three")
    assert [request.method for request in fake.requests] == ["POST", "GET"]


async def test_only_cancel_ends_a_background_response_and_it_can_before_any_output():
    with FakeResponses([Pause(math.inf)]) as fake:
        model = fake.model(background=True)
        async with aclosing(model.stream(ask())) as events:
            first = await anext(events)
        assert fake.requests[0].hung_up.wait(10) and not fake.cancelled
        await model.cancel(first.cursor)
        assert fake.cancelled == ["r1"]


async def test_an_expired_response_refuses_to_continue_and_needs_no_cancelling():
    with FakeResponses() as fake:
        model = fake.model(background=True)
        cursor = (await collect(model))[0].cursor
        fake.stored.clear()
        for unusable in cursor, None, {"said": 3}:
            _, error = await until_failure(model, reattach(unusable))
            assert isinstance(error, ContinuationRefused)
        await model.cancel(cursor)


async def test_a_failed_response_is_not_replayed_for_ever():
    with FakeResponses(["One", Fail("server_error")]) as fake:
        events, first = await until_failure(model := fake.model(background=True))
        _, second = await until_failure(model, reattach(events[-1].cursor))
    assert first.transient and isinstance(second, ContinuationRefused)


async def test_an_error_event_is_classified_by_its_code():
    with FakeResponses([{"type": "error", "code": "invalid_prompt", "message": "Free text"}]) as fake:
        _, error = await until_failure(fake.model())
    assert (error.transient, error.cause) == (False, "the provider failed mid-response (invalid_prompt)")


async def test_a_tool_that_the_provider_ran_goes_back_as_it_came():
    item = {"type": "web_search_call", "id": "ws", "status": "completed", "action": {"query": "x"}}
    with FakeResponses([{"type": "response.output_item.done", "item": item}, "Found"]) as fake:
        [ran] = only(ProviderToolCall, await collect(model := fake.model()))
        await collect(model, ask(user("Hi"), assistant(provider_part(ran), "Found"), user("More")))
    assert (ran.name, ran.input) == ("web_search", {"action": {"query": "x"}})
    assert fake.requests[1].body["input"][1] == item


def test_prefill_is_refused_in_the_constructor():
    with pytest.raises(ValueError, match="not 'prefill'"):
        OpenAIResponses("m", continuation="prefill")
