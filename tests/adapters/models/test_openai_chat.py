import pytest

from perdure.adapters.models import Finish, OpenAIChat, Reasoning, ToolCall
from tests.adapters.models.talk import (
    agent_of,
    ask,
    assistant,
    calls,
    collect,
    only,
    reasoning_part,
    text,
    tool,
    until_failure,
    user,
)
from tests.support.providers import KEY, Fail, FakeChat, Raw


def delta(finish_reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish_reason}]}


def piece(name=None, arguments=None, **fields):
    return delta(tool_calls=[{**fields, "function": {"name": name, "arguments": arguments}}])


async def hear(*items):
    with FakeChat(items) as fake:
        return await collect(fake.model())


async def sent_back(*parts):
    with FakeChat() as fake:
        await collect(fake.model(), ask(user("Hi"), assistant(*parts), user("More")))
    return fake.requests[0].body["messages"][1]


A, B = '{"a":1}', '{"b":2}'
TWO_CALLS = {
    "no index": [piece("f", A[:3], id="x"), piece(None, A[3:]), piece("f", B, id="y")],
    "always index 0": [piece("f", A, id="x", index=0), piece("f", "", id="y", index=0), piece(None, B, index=0)],
    "no id": [piece("f", A, index=0), piece("f", B, index=1)],
    "no id and always index 0": [piece("f", A, index=0), piece("f", "", index=0), piece(None, B, index=0)],
    "one id and no index": [piece("f", A, id="x"), piece("f", B, id="x")],
    "objects for arguments": [piece("f", {"a": 1}), piece("f", {"b": 2})],
    "interleaved by index": [piece("f", index=3), piece("f", B, index=7), piece(None, A, index=3)],
    "interleaved by id": [piece("f", id="x"), piece("f", B, id="y"), piece(None, A, id="x")],
    "name and id in every delta": [
        *(piece("f", part, id="x", index=0) for part in (A[:3], A[3:], "")),
        piece("f", B, id="y", index=1),
    ],
    "the name again in an empty last delta": [
        piece("f", A, id="x", index=0),
        piece("f", "", index=0),
        piece("f", B, index=1),
        piece("f", "", index=1),
    ],
    "name late, id empty": [
        piece(None, A[:3], id="x", index=0),
        piece("f", A[3:], id="", index=0),
        piece("f", B, index=1),
    ],
}


@pytest.mark.parametrize("quirk", TWO_CALLS)
async def test_calls_are_told_apart(quirk):
    events = await hear(*TWO_CALLS[quirk], Finish("stop"))
    assert calls(events) == [("f", A), ("f", B)]
    assert [call.index for call in only(ToolCall, events)] == [0, 1]
    assert (events[-1].reason, events[-1].raw_reason) == ("tool-calls", "stop")


async def test_a_nested_object_does_not_end_a_call():
    assert calls(await hear(piece("f", '{"a":{}'), piece("f", "}"))) == [("f", '{"a":{}}')]


async def test_content_that_arrives_as_a_json_value_is_text():
    assert text(await hear(*(delta(content=value) for value in (4, 0, 1.5, False, None, [])))) == "401.5false[]"


async def test_typed_content_pieces_are_reasoning_and_text():
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}
    events = await hear(delta(content=[thinking]), delta(content=[{"type": "text", "text": "Yes"}]))
    assert (reasoning_part(events)["text"], text(events)) == ("Hm", "Yes")


async def test_repeated_endings_give_one_finish_that_keeps_the_cut():
    events = await hear(delta("length", content="Hi"), b"data: [DONE]\n\n", Finish("stop"))
    assert [events[0], events[1].reason, events[1].usage["output_tokens"], len(events)] == ["Hi", "length", 7, 2]


async def test_a_refusal_is_shown():
    assert text(await hear(delta(refusal="I cannot."))) == "I cannot."


@pytest.mark.parametrize(("fault", "transient"), [(delta("abort"), True), (Fail(502), True), (Fail(402), False)])
async def test_an_aborted_response_is_not_a_finished_one(fault, transient):
    with FakeChat(["Hi", fault]) as fake:
        _, error = await until_failure(fake.model())
    assert error.transient == transient


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
async def test_reasoning_goes_back_in_the_field_it_came_in(field):
    events = await hear(delta(**{field: "Hm"}), "Yes")
    assert events[0] == Reasoning("Hm") and events[2] == "Yes"
    assert await sent_back(reasoning_part(events), "Yes") == {"role": "assistant", "content": "Yes", field: "Hm"}


async def test_signed_reasoning_details_go_back_whole():
    block = {"type": "reasoning.text", "index": 0}
    pieces = [{**block, "text": "H"}, {**block, "text": "m"}, {**block, "signature": "s"}]
    events = await hear(*(delta(reasoning=p.get("text"), reasoning_details=[p]) for p in pieces), "Yes")
    said = await sent_back(reasoning_part(events), "Yes")
    assert said["reasoning_details"] == [{**block, "text": "Hm", "signature": "s"}]


async def test_a_calls_signature_and_late_details_go_back_with_it():
    extra, details = {"google": {"thought_signature": "s"}}, [{"type": "reasoning.encrypted", "data": "d"}]
    [call] = only(ToolCall, await hear(piece("look", A, id="x", extra_content=extra), delta(reasoning_details=details)))
    said = await sent_back(tool("x", callProviderMetadata=call.data))
    assert (said["tool_calls"][0]["extra_content"], said["reasoning_details"], said["content"]) == (extra, details, "")


async def test_prefill_flags_are_sent_only_with_a_prefill():
    with FakeChat() as fake:
        flags = {"continue_final_message": True, "add_generation_prompt": False}
        model = fake.model(continuation="prefill", prefill_settings=flags, prefill_message={"prefix": True})
        await collect(model, ask(user("Hi"), assistant("It"), continuation="prefill", prefix="It"))
        await collect(model)
    prefill, plain = (request.body for request in fake.requests)
    assert flags.items() <= prefill.items() and not flags.keys() & plain.keys()
    assert prefill["messages"][-1] == {"role": "assistant", "content": "It", "prefix": True}
    assert plain["messages"] == [{"role": "user", "content": "Hi"}]


def test_prefill_flags_without_prefill_are_refused():
    with pytest.raises(ValueError, match='need continuation="prefill"'):
        OpenAIChat("m", prefill_message={"prefix": True})


async def test_a_setting_of_none_removes_a_default():
    with FakeChat() as fake:
        await collect(fake.model())
        await collect(fake.model(settings={"stream_options": None}))
    assert ["stream_options" in request.body for request in fake.requests] == [True, False]


async def test_an_azure_client_routes_to_the_models_deployment():
    from openai import AsyncAzureOpenAI

    with FakeChat() as fake:
        async with AsyncAzureOpenAI(azure_endpoint=fake.origin, api_key=KEY, api_version="1") as client:
            await collect(OpenAIChat("mine", client=client))
    assert fake.requests[0].path == "/openai/deployments/mine/chat/completions?api-version=1"


DONE = b"data: [DONE]\n\n"


def counted(chunk, tokens):
    return {**chunk, "usage": {"prompt_tokens": 3, "completion_tokens": tokens}}


async def test_usage_and_done_with_no_finish_reason_complete_the_turn():
    with FakeChat(Raw([delta(content="Hi."), counted(delta(content=""), 2), DONE])) as fake:
        result = await agent_of(fake.model()).generate("Go")
    assert (result.text, result.finish_reason, result.usage["output_tokens"], len(fake.requests)) == (
        "Hi.",
        "stop",
        2,
        1,
    )


@pytest.mark.parametrize(
    "events",
    [
        [delta(content="Hi"), DONE],
        [delta(content="Hi"), counted(delta(), 1)],
        [counted(delta(content="Hi"), 1), counted(delta(content=" and"), 2), DONE],
    ],
    ids=["no usage", "no done", "a running count"],
)
async def test_less_than_that_is_a_cut(events):
    with FakeChat(Raw(events)) as fake:
        assert not only(Finish, await collect(fake.model()))


async def test_a_call_that_groq_could_not_parse_is_tried_again():
    error = {"message": "Failed", "type": "invalid_request_error", "code": "tool_use_failed", "status_code": 400}
    with FakeChat([{"error": error}], "Hello.") as fake:
        assert (await agent_of(fake.model()).generate("Go")).text == "Hello."


async def test_a_call_keeps_its_id_for_the_model_that_made_it_and_gets_a_portable_one_for_others():
    [call] = only(ToolCall, await hear(piece("look", A, id="call_long_and_odd")))
    own = await sent_back(tool(call.id, callProviderMetadata=call.data))
    foreign = await sent_back(tool(call.id))
    assert own["tool_calls"][0]["id"] == call.id
    assert len(foreign["tool_calls"][0]["id"]) == 9
