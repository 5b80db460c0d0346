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
from tests.adapters.models.talk import (
    agent_of,
    ask,
    assistant,
    collect,
    flat,
    only,
    parts_of,
    provider_part,
    talking,
    text,
    until_failure,
    user,
)
from tests.support.providers import Drop, Fail, FakeResponses, Raw
from tests.support.strict import OpenAIResponsesApi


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
            first = await anext(event async for event in events if isinstance(event, Checkpoint))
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


SEARCH = {"type": "web_search_call", "id": "ws", "status": "completed", "action": {"query": "x"}}
every_vocabulary = pytest.mark.parametrize("vocabulary", ["ai-sdk", "ag-ui", "pi"])


def done(item, index=0):
    return {"type": "response.output_item.done", "output_index": index, "item": item}


def message(id, words, **fields):
    content = [{"type": "output_text", "text": words, "annotations": []}]
    return {"type": "message", "id": id, "role": "assistant", "status": "completed", "content": content, **fields}


async def two_turns(*answers, model=None, **settings):
    """The first turn's result, and what the assistant is said to have done in the request of the second."""
    with OpenAIResponsesApi(*answers, "Bye.") as fake:
        async with talking(fake.model(**model or {}), **settings) as say:
            result = await say("Go")
            assert (await say("More")).text == "Bye."
    assert not fake.refused
    return result, fake.requests[-1].body["input"][1:-1]


@every_vocabulary
async def test_two_messages_in_a_row_stay_apart_and_go_back_with_their_phase(vocabulary):
    messages = [message("a", "Let me look.", phase="commentary"), message("b", "It is six.", phase="final_answer")]
    result, sent = await two_turns([done(item) for item in messages], vocabulary=vocabulary)
    assert [part["text"] for part in parts_of(result, "text")] == ["Let me look.", "It is six."]
    assert sent == messages


@every_vocabulary
async def test_the_content_of_reasoning_is_asked_for_so_that_a_providers_call_can_go_back(vocabulary):
    _, sent = await two_turns([Reasoning("Hm"), done(SEARCH), "Found."], vocabulary=vocabulary)
    assert [item["type"] for item in sent] == ["reasoning", "web_search_call", "message"]


async def test_nothing_goes_back_without_the_reasoning_that_it_needs():
    _, sent = await two_turns([Reasoning("Hm"), done(SEARCH), "Found."], model={"settings": {"include": None}})
    assert sent == [{"role": "assistant", "content": "Found."}]


@pytest.mark.parametrize(
    "item",
    [
        {"type": "apply_patch_call", "id": "i", "call_id": "c"},
        {"type": "shell_call", "id": "i", "call_id": "c"},
        {"type": "custom_tool_call", "id": "i", "call_id": "c"},
        {"type": "tool_search_call", "id": "i", "call_id": "c", "execution": "client"},
        {"type": "mcp_approval_request", "id": "i"},
    ],
    ids=lambda item: item["type"],
)
async def test_an_item_that_needs_an_answer_we_cannot_give_fails_the_turn_and_is_named(item):
    custom = {"tools": [{"type": "custom", "name": "sql"}]}
    result, sent = await two_turns([Reasoning("Hm"), done(item), Call("pay")], model={"settings": custom})
    assert (result.outcome, result.calls) == ("failed", []) and item["type"] in result.error
    assert item not in sent


async def test_items_that_the_provider_answered_and_those_of_unknown_type_go_back_as_they_came():
    items = [
        {"type": "shell_call", "id": "1", "call_id": "c"},
        {"type": "shell_call_output", "id": "2", "call_id": "c"},
        {"type": "compaction", "id": "3", "encrypted_content": "e"},
        {"type": "novelty", "id": "4"},
    ]
    result, sent = await two_turns([*map(done, items), "Done."])
    assert (result.outcome, sent[:4]) == ("completed", items)


async def test_a_custom_call_that_the_model_went_on_from_was_the_providers_own():
    result, _ = await two_turns([done({"type": "custom_tool_call", "id": "i", "call_id": "c"}), "Found."])
    assert (result.outcome, result.text) == ("completed", "Found.")


async def test_a_call_that_a_program_made_goes_back_with_its_caller_and_namespace():
    program = {"type": "program", "id": "p", "call_id": "run"}
    fields = {"caller": {"type": "program", "caller_id": "run"}, "namespace": "shop"}
    call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}", **fields}
    output = {"type": "program_output", "id": "o", "call_id": "run"}
    _, sent = await two_turns([done(program), done(call, 1)], [done(output), "Done."])
    assert (sent[0], sent[1], sent[2]["caller"], sent[3]) == (program, call, fields["caller"], output)


async def test_items_that_come_only_with_the_whole_response_are_read():
    ending = {"type": "response.completed", "response": {"output": [SEARCH, message("a", "Found.")]}}
    with FakeResponses(Raw([ending])) as fake:
        result = await agent_of(fake.model()).generate("Go")
    assert (result.text, len(parts_of(result, "tool-web_search"))) == ("Found.", 1)
