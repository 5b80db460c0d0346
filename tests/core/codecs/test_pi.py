from perdure.core.codecs import PiCodec
from perdure.core.codecs.codec import Role
from perdure.core.text import dumps
from tests.support.replies import recovered

codec = PiCodec()
CALL = {"type": "toolCall", "id": "c", "name": "find", "arguments": {"q": 1}}
RESULT = {"content": [{"type": "text", "text": "found"}], "details": {}}


def assistant(*content, **fields):
    return {"role": "assistant", "content": list(content), "stopReason": "stop", **fields}


def text(text):
    return {"type": "text", "text": text}


def update(type, message, index=0, **fields):
    event = {"type": type, "contentIndex": index, **fields, "partial": message}
    return {"type": "message_update", "message": message, "assistantMessageEvent": event}


def says(*deltas, restated=None):
    whole = assistant(text(restated or "".join(deltas)))
    return [
        update("text_start", assistant(text(""))),
        *(update("text_delta", whole, delta=delta) for delta in deltas),
        update("text_end", whole, content=whole["content"][0]["text"]),
        {"type": "message_end", "message": whole},
    ]


THINKS = assistant({"type": "thinking", "thinking": "Hm.", "thinkingSignature": "signed"}, CALL)
ANSWER = {"role": "toolResult", "toolCallId": "c", "toolName": "find", "isError": False, **RESULT}
RUN = [
    {"type": "agent_start"},
    {"type": "turn_start"},
    {"type": "message_start", "message": {"role": "user", "content": "hi"}},
    {"type": "message_end", "message": {"role": "user", "content": "hi"}},
    {"type": "message_start", "message": assistant()},
    update("thinking_start", THINKS),
    update("thinking_delta", THINKS, delta="Hm."),
    update("thinking_end", THINKS, content="Hm."),
    update("toolcall_start", THINKS, 1),
    update("toolcall_delta", THINKS, 1, delta='{"q":1}'),
    update("toolcall_end", THINKS, 1, toolCall=CALL),
    {"type": "message_end", "message": THINKS},
    {"type": "tool_execution_start", "toolCallId": "c", "toolName": "find", "args": {"q": 1}},
    {"type": "tool_execution_end", "toolCallId": "c", "toolName": "find", "result": RESULT, "isError": False},
    {"type": "message_end", "message": ANSWER},
    {"type": "turn_end", "message": THINKS, "toolResults": [ANSWER]},
    {"type": "turn_start"},
    *says("It is ", "here."),
    {"type": "agent_end", "messages": [THINKS, ANSWER]},
]


def logged(events):
    adopt = codec.adopter()
    return [kept for event in codec.read(b"\n".join(map(codec.encode, events))) for kept in adopt(event)]


def stored(events):
    return recovered(codec, map(codec.encode, logged(events)))


def test_a_run_is_stored_with_its_steps_signatures_and_results():
    assert stored(RUN).parts == [
        {"type": "step-start"},
        {
            "type": "reasoning",
            "text": "Hm.",
            "state": "done",
            "providerMetadata": {"pi": {"thinkingSignature": "signed"}},
        },
        {"type": "tool-find", "toolCallId": "c", "state": "output-available", "input": {"q": 1}, "output": RESULT},
        {"type": "step-start"},
        {"type": "text", "text": "It is here.", "state": "done"},
    ]


def test_events_are_adopted_alike_whether_or_not_they_were_encoded_first():
    adopt = codec.adopter()
    adopted = [kept for event in RUN for kept in adopt(event)]
    assert recovered(codec, map(codec.encode, adopted)) == stored(RUN)


def test_a_log_of_message_events_alone_keeps_messages_apart_and_settles_tools():
    messages = [event for event in RUN if event["type"] in ("message_update", "message_end")]
    partial = stored([*says("One. "), *messages])
    assert [part["text"] for part in partial.parts if part["type"] == "text"] == ["One. ", "It is here."]
    assert partial.has_settled_tool_results


def test_restated_text_never_overwrites_its_deltas():
    events = says("joined", restated="restated")
    assert stored(events).text == "joined"
    assert b"restated" not in dumps(logged(events))


def test_content_that_was_never_streamed_is_logged_as_deltas():
    events = [{"type": "message_end", "message": assistant(text("Whole."), CALL)}]
    chunks = logged(events)
    assert [codec.sense(chunk)[0] for chunk in chunks[:4]] == [Role.OPEN, Role.DELTA, Role.CLOSE, Role.CLOSE]
    assert stored(events).text == "Whole."


def test_an_update_does_not_grow_with_the_reply():
    short, long = (update("text_delta", assistant(text("a" * size)), delta="a") for size in (1, 10_000))
    assert codec.encode(short) == codec.encode(long)


def test_lanes_differ_between_messages_and_a_calls_lane_is_its_id():
    lanes = [lane for role, lane, _ in map(codec.sense, logged([*says("a"), *RUN])) if role is Role.DELTA]
    assert len({id for _, id in lanes}) == 4
    assert ("tool", "c") in lanes


def test_a_failed_message_is_an_error_and_does_not_complete_its_cut_call():
    failed = assistant(CALL, stopReason="error", errorMessage="overloaded")
    events = [
        update("toolcall_start", failed),
        update("toolcall_delta", failed, delta='{"q":1'),
        {"type": "message_end", "message": failed},
    ]
    assert codec.sense(logged(events)[-1])[::2] == (Role.ERROR, "overloaded")
    [call] = stored(events).parts
    assert (call["state"], call["input"]) == ("input-streaming", '{"q":1')


def test_the_reason_and_the_usage_are_read_from_the_end_of_a_message():
    usage = {"input": 3, "output": 4, "cacheRead": 10, "cacheWrite": 2, "cost": {"total": 0.1}}
    message = assistant(text("Hi"), stopReason="length", usage=usage)
    expected = {"input_tokens": 15, "output_tokens": 4, "cached_tokens": 10, "cache_write_tokens": 2}
    done = {"type": "message_update", "assistantMessageEvent": {"type": "done", "message": message}}
    for event in {"type": "message_end", "message": message}, done:
        [read] = codec.read(codec.encode(event))
        assert (codec.finish_reason(read), codec.usage(read)) == ("length", expected)
    assert codec.usage({"type": "message_end", "message": ANSWER}) is None


def test_a_signature_that_only_the_whole_message_has_is_kept():
    unsigned = assistant({"type": "thinking", "thinking": "Hm."}, CALL)
    signed = assistant(THINKS["content"][0], {**CALL, "thoughtSignature": "also"})
    streamed = [update("thinking_end", unsigned, content="Hm."), update("toolcall_end", unsigned, 1, toolCall=CALL)]
    thought, call = stored([*streamed, {"type": "message_end", "message": signed}]).parts
    assert thought["providerMetadata"] == {"pi": {"thinkingSignature": "signed"}}
    assert call["callProviderMetadata"] == {"pi": {"thoughtSignature": "also"}}


def test_a_late_signature_is_not_put_on_other_text():
    streamed = update("thinking_end", assistant(), content="Something else.")
    thought, _ = stored([streamed, {"type": "message_end", "message": THINKS}]).parts
    assert "providerMetadata" not in thought
