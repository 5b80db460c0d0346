from perdure.core.codecs import PiCodec
from perdure.core.codecs.codec import Role
from perdure.core.text import dumps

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


def raw(events):
    return codec.replay(map(dumps, events))


def logged(events):
    adopt = codec.adopter()
    return [kept for event in codec.read(b"\n".join(map(codec.encode, events))) for kept in adopt(event)]


def test_raw_encoded_and_adopted_events_give_the_same_reply():
    assert raw(RUN).parts == [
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
    assert codec.replay(map(codec.encode, RUN)) == raw(logged(RUN)) == raw(RUN)


def test_a_log_of_message_events_alone_keeps_messages_apart_and_settles_tools():
    partial = raw([*says("One. "), *(event for event in RUN if event["type"] in ("message_update", "message_end"))])
    assert (partial.text, partial.has_settled_tool_results) == ("One. It is here.", True)
    assert [part["type"] for part in partial.parts].count("step-start") == 2


def test_restated_text_overwrites_raw_deltas_but_never_logged_ones():
    events = says("joined", restated="restated")
    assert raw(events).text == raw(events[:-1]).text == raw([*events[:-2], events[-1]]).text == "restated"
    assert raw(logged(events)).text == "joined"
    assert b"restated" not in dumps(logged(events))


def test_content_that_was_never_streamed_is_logged_as_deltas():
    chunks = logged([{"type": "message_end", "message": assistant(text("Whole."), CALL)}])
    assert [codec.sense(chunk)[0] for chunk in chunks[:4]] == [Role.OPEN, Role.DELTA, Role.CLOSE, Role.CLOSE]
    assert raw(chunks).text == "Whole."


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
    for partial in (raw(events), raw(logged(events))):
        assert (partial.parts[0]["state"], partial.parts[0]["input"]) == ("input-streaming", '{"q":1')
