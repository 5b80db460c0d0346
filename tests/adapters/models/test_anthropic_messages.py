import sys

import pytest

from perdure.adapters import Budget
from perdure.adapters import tool as as_tool
from perdure.adapters.models import (
    Anthropic,
    Call,
    Cut,
    Finish,
    ModelError,
    ProviderToolCall,
    Reasoning,
    ReasoningEnd,
    ToolInput,
)
from tests.adapters.models.talk import (
    agent_of,
    ask,
    assistant,
    calls,
    collect,
    only,
    parts_of,
    provider_part,
    reasoning_part,
    talking,
    text,
    user,
)
from tests.adapters.scenes import store_in
from tests.support.providers import Drop, FakeAnthropic, Raw
from tests.support.strict import Claude


def block(content, *deltas):
    return [
        {"type": "content_block_start", "index": 9, "content_block": content},
        *({"type": "content_block_delta", "index": 9, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 9},
    ]


async def hear(*items):
    with FakeAnthropic(items) as fake:
        return await collect(fake.model())


async def sent_back(*parts):
    with FakeAnthropic() as fake:
        await collect(fake.model(), ask(user("Hi"), assistant(*parts), user("More")))
    return fake.requests[0].body["messages"][1]["content"]


async def test_thinking_cut_inside_its_signature_is_not_ended():
    thinking = block({"type": "thinking"}, {"thinking": "Hm"}, {"signature": "c2ln"})
    assert await hear(*thinking[:-1], Cut()) == [Reasoning("Hm")]


async def test_thinking_with_no_signature_is_shown_and_not_sent_back():
    events = await hear(*block({"type": "thinking", "signature": ""}, {"thinking": "Hm"}))
    assert events[:2] == [Reasoning("Hm"), ReasoningEnd(None)]
    assert await sent_back(reasoning_part(events), "Yes") == [{"type": "text", "text": "Yes"}]


async def test_redacted_thinking_goes_back_as_it_came():
    redacted = {"type": "redacted_thinking", "data": "opaque"}
    assert (await sent_back(reasoning_part(await hear(*block(redacted))), "Yes"))[0] == redacted


async def test_a_tool_that_the_provider_ran_is_not_ours_to_run_and_goes_back_as_it_came():
    use = {"type": "server_tool_use", "id": "srv", "name": "web_search", "input": {}}
    result = {"type": "web_search_tool_result", "tool_use_id": "srv", "content": [{"encrypted_content": "e"}]}
    events = await hear(*block(use, {"partial_json": '{"query":'}, {"partial_json": '"x"}'}), *block(result), "Found")
    [ran] = only(ProviderToolCall, events)
    assert not calls(events) and not only(ToolInput, events) and events[-1].reason == "stop"
    expected = [{**use, "input": {"query": "x"}}, result, {"type": "text", "text": "Found"}]
    assert await sent_back(provider_part(ran), "Found") == expected


async def test_input_given_whole_at_the_start_of_a_block_is_kept():
    use = {"type": "tool_use", "id": "x", "name": "f", "input": {"a": 1}}
    assert calls(await hear(*block(use))) == [("f", '{"a":1}')]


USE = {"type": "server_tool_use", "id": "srv", "name": "code_execution", "input": {"code": "roll()"}}
RESULT = {"type": "code_execution_tool_result", "tool_use_id": "srv", "content": {"stdout": "6"}}
every_vocabulary = pytest.mark.parametrize("vocabulary", ["ai-sdk", "ag-ui", "pi"])


@as_tool(idempotent=True)
def roll() -> int:
    """Roll a die."""
    return 6


def kinds(request):
    return [[block["type"] for block in message["content"]] for message in request.body["messages"]]


@every_vocabulary
async def test_a_paused_turn_goes_on_with_its_pending_call_at_no_cost_to_the_budget(vocabulary):
    paused = [Reasoning("Hm"), *block(USE), Finish(raw_reason="pause_turn")]
    with Claude(paused, [*block(RESULT), "Six."], "Bye.") as fake:
        async with talking(fake.model(), vocabulary=vocabulary, budget=Budget(errors=1)) as say:
            result = await say("Roll")
            await say("Thanks")
    [ran] = parts_of(result, "tool-")
    assert (result.text, ran["input"], ran["output"], fake.refused) == ("Six.", USE["input"], RESULT["content"], [])
    assert fake.requests[1].body["messages"][-1]["content"][1:] == [USE]
    assert fake.requests[2].body["messages"][1]["content"][1:3] == [USE, RESULT]


@every_vocabulary
async def test_a_providers_call_whose_result_opens_a_later_response_goes_back_in_its_place(vocabulary):
    caller = {"type": "code_execution_20250825", "tool_id": "srv"}
    first, second = ({"type": "tool_use", "id": id, "name": "roll", "input": {}, "caller": caller} for id in "ab")
    ending = {"type": "message_delta", "delta": {"stop_reason": "tool_use", "container": {"id": "box"}}}
    at_once = {"type": "message_start", "message": {"id": "m", "content": [second], "stop_reason": "tool_use"}}
    answers = Raw([*block(USE), *block(first), ending]), Raw([at_once]), [*block(RESULT), "Six."], "Bye."
    with Claude(*answers) as fake:
        async with talking(fake.model(), tools=[roll], vocabulary=vocabulary) as say:
            assert (await say("Roll")).text == "Six."
            await say("Thanks")
    assert [request.body.get("container") for request in fake.requests] == [None, "box", "box", None]
    said = [message["content"] for message in fake.requests[3].body["messages"][1::2]]
    assert (said, fake.refused) == ([[USE, first], [second], [RESULT, {"type": "text", "text": "Six."}]], [])


async def test_a_providers_call_that_never_got_its_result_is_left_out_of_later_turns():
    with Claude([Reasoning("Hm"), *block(USE), Finish("length")], "Hello.") as fake:
        async with talking(fake.model()) as say:
            await say("Roll")
            assert (await say("Well?")).text == "Hello."
    assert (kinds(fake.requests[1]), fake.refused) == ([["text", "text"]], [])


@every_vocabulary
async def test_a_compaction_and_a_block_of_unknown_type_go_back_as_they_came(vocabulary):
    summary = {"content": "So far", "encrypted_content": "e"}
    novel = {"type": "novelty", "value": 1}
    with Claude([*block({"type": "compaction", "content": None}, summary), *block(novel), "Hi."]) as fake:
        async with talking(fake.model(), vocabulary=vocabulary) as say:
            await say("Hello")
            await say("More")
    assert fake.requests[1].body["messages"][1]["content"][:2] == [{"type": "compaction", **summary}, novel]


async def test_a_call_of_a_model_that_then_declined_does_not_run():
    handover = {"type": "fallback", "from": {"model": "m"}, "to": {"model": "other"}}
    with Claude([Reasoning("Hm"), Call("roll"), *block(handover), "No."]) as fake:
        assert (await collect(fake.model()))[-1].model == "other"
        async with talking(fake.model(), tools=[roll]) as say:
            assert (await say("Roll")).calls == []
            await say("Why?")
    assert kinds(fake.requests[-1]) == [["text"], ["fallback", "text"], ["text"]]


@pytest.mark.parametrize("change", [{}, {"instructions": "Be brief."}, {"tools": []}])
async def test_thinking_goes_back_only_while_what_came_before_it_is_unchanged(change, tmp_path):
    answers = [Reasoning("One"), Call("roll")], [Reasoning("Two"), "Six."], [Reasoning("Three"), "Yes."], "Bye."
    with Claude(*answers) as fake:
        async with talking(fake.model(), store_in(tmp_path), tools=[roll]) as say:
            await say("Roll")
        async with talking(fake.model(), store_in(tmp_path), **{"tools": [roll]} | change) as say:
            await say("Sure?")
            assert (await say("Thanks")).text == "Bye."
    blocks = [block for message in fake.requests[3].body["messages"] for block in message["content"]]
    thoughts = [block["thinking"] for block in blocks if block["type"] == "thinking"]
    assert (thoughts, fake.refused) == (["Three"] if change else ["One", "Two", "Three"], [])


async def test_thinking_that_answered_our_own_note_is_not_sent_back():
    cut = "And then the cat ran"
    continued = ["And then the cat ran off to the barn and slept.", Reasoning("Roll now"), Call("roll")]
    with Claude([cut, Drop()], continued, "Six.") as fake:
        result = await agent_of(fake.model(), tools=[roll]).generate("Go")
    assert result.text == "And then the cat ran off to the barn and slept.Six."
    assert parts_of(result, "reasoning") and not fake.refused


async def test_a_model_with_a_thinking_budget_gets_its_thinking_back_whatever_changed():
    settings = {"thinking": {"type": "enabled", "budget_tokens": 60_000}}
    with FakeAnthropic([Reasoning("Hm"), "Yes"]) as fake:
        model = fake.model("claude-haiku-4-5", settings=settings)
        thought = reasoning_part(await collect(model))
        await collect(model, ask(user("Hi"), assistant(thought, "Yes"), user("More"), instructions="New"))
    assert kinds(fake.requests[1])[1] == ["thinking", "text"]
    assert fake.requests[1].body["max_tokens"] > 60_000 + 8_000


@pytest.mark.parametrize(
    ("name", "options", "limit"),
    [
        ("claude-opus-5-6", {}, 64_000),
        ("claude-sonnet-4-5-20250929", {}, 64_000),
        ("claude-opus-4-1", {}, 32_000),
        ("local", {}, 16_384),
        ("claude-opus-5-6", {"max_tokens": 100}, 100),
    ],
)
async def test_by_default_there_is_room_for_an_answer_and_the_prompt_is_cached(name, options, limit):
    with FakeAnthropic() as fake:
        await collect(fake.model(name, **options))
    body = fake.requests[0].body
    assert (body["max_tokens"], body["cache_control"]) == (limit, {"type": "ephemeral"})


async def test_a_token_in_the_environment_goes_to_a_base_url(monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "the-token")
    with FakeAnthropic() as fake:
        await collect(Anthropic("m", base_url=fake.url))
    assert fake.requests[0].headers["authorization"] == "Bearer the-token"


async def test_with_a_key_the_sdk_is_not_needed_and_with_neither_the_key_is_asked_for(monkeypatch):
    monkeypatch.setitem(sys.modules, "anthropic", None)
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    monkeypatch.delenv("ANTHROPIC_AUTH_TOKEN", raising=False)
    with FakeAnthropic("Hi") as fake:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", fake.url)
        assert text(await collect(fake.model())) == "Hi"
        with pytest.raises(ModelError, match="ANTHROPIC_API_KEY"):
            await collect(Anthropic("m"))
