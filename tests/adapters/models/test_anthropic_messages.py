import sys

import pytest

from perdure.adapters.models import Anthropic, Cut, Finish, ProviderToolCall, Reasoning, ReasoningEnd, ToolInput
from tests.adapters.models.talk import (
    ask,
    assistant,
    calls,
    collect,
    only,
    provider_part,
    reasoning_part,
    until_failure,
    user,
)
from tests.support.providers import FakeAnthropic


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


async def test_a_paused_turn_is_continued_and_not_finished():
    with FakeAnthropic(["Searching", Finish(raw_reason="pause_turn")]) as fake:
        events, error = await until_failure(fake.model())
    assert (events, error.transient, error.retry_after) == (["Searching"], True, 0)


def test_a_missing_sdk_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "anthropic", None)
    with pytest.raises(ImportError, match=r"perdure\[anthropic\]"):
        Anthropic("m")
