"""The expected messages are those that `HttpAgent` and TanStack's `ChatClient` build from the same events."""

import pytest

from perdure.core.codecs import AGUICodec
from perdure.core.codecs.ag_ui.messages import tanstack_interrupts, to_ag_ui, to_tanstack, user_message
from perdure.core.codecs.codec import Ending, Role, RunIds
from perdure.core.codecs.draft import Draft
from perdure.core.text import dumps
from perdure.core.wire.ag_ui import ag_ui_request

codec = AGUICodec()
RUN = RunIds("chat", "request", "m")
TEXT, THOUGHT = ("text", "t"), ("reasoning", "r")


def message(chunks):
    draft = Draft()
    codec.fold(draft, chunks)
    return draft.message("m")


def adopted(*chunks):
    adopt = codec.adopter()
    return [kept for chunk in chunks for kept in adopt(chunk)]


def said(lane, text):
    return [*codec.open(lane), codec.delta(lane, text), *codec.close(lane)]


def call(id, parent):
    return [
        *codec.call_start(id, "find", parent),
        codec.delta(("tool", id), '{"q": 1}'),
        *codec.call_end(id, "find", {}),
    ]


def wire_call(id):
    return {"id": id, "type": "function", "function": {"name": "find", "arguments": '{"q": 1}'}}


TWO_STEPS = [
    *said(THOUGHT, "Hm."),
    *said(TEXT, "Wait."),
    *call("a", "t"),
    {"type": "TOOL_CALL_RESULT", "messageId": "theirs", "toolCallId": "a", "content": '{"hits": 2}'},
    *call("b", "later"),
    *codec.output_error("b", "find", "broke"),
]
FAILED = {"content": '{"error":"broke"}', "metadata": {"tanstack": {"state": "output-error"}}}


def test_a_reply_gives_back_the_messages_of_http_agent():
    assert to_ag_ui([message(TWO_STEPS)]) == [
        {"id": "r", "role": "reasoning", "content": "Hm."},
        {"id": "t", "role": "assistant", "content": "Wait.", "toolCalls": [wire_call("a")]},
        {"id": "theirs", "role": "tool", "toolCallId": "a", "content": '{"hits": 2}'},
        {"id": "later", "role": "assistant", "toolCalls": [wire_call("b")]},
        {"id": "tool-b", "role": "tool", "toolCallId": "b", **FAILED},
    ]


def test_a_reply_gives_back_the_messages_of_tanstack():
    first, second = to_tanstack([message(TWO_STEPS)])
    call = {"type": "tool-call", "name": "find", "arguments": '{"q": 1}', "input": {"q": 1}}
    assert (first["id"], second["id"]) == ("t", "later")
    assert first["parts"] == [
        {"type": "thinking", "content": "Hm."},
        {"type": "text", "content": "Wait."},
        {**call, "id": "a", "state": "complete", "output": {"hits": 2}},
        {"type": "tool-result", "toolCallId": "a", "state": "complete", "content": '{"hits": 2}'},
    ]
    assert second["parts"] == [
        {**call, "id": "b", "state": "error", "output": {"error": "broke"}},
        {"type": "tool-result", "toolCallId": "b", "state": "error", "error": "broke", **FAILED},
    ]


def test_an_imported_reply_becomes_a_message_for_each_step():
    tool = {"type": "tool-find", "toolCallId": "a", "state": "output-available", "input": {"q": 1}, "output": [1]}
    parts = [{"type": "step-start"}, tool, {"type": "step-start"}, {"type": "text", "text": "Done."}]
    held = to_ag_ui([{"id": "m", "role": "assistant", "parts": parts}])
    assert [(m["id"], m.get("content")) for m in held] == [("m", None), ("tool-a", "[1]"), ("m-2", "Done.")]


def test_activity_is_patched_whole_or_not_at_all():
    activity = {"messageId": "p", "activityType": "plan"}
    good = [{"op": "add", "path": "/to~1do/-", "value": 2}, {"op": "move", "from": "/to~1do/0", "path": "/done"}]
    bad = [{"op": "remove", "path": "/done"}, {"op": "replace", "path": "/missing", "value": 1}]
    chunks = [{"type": "ACTIVITY_SNAPSHOT", **activity, "content": {"to/do": [1]}}]
    chunks += [{"type": "ACTIVITY_DELTA", **activity, "patch": patch} for patch in (good, bad)]
    expected = {"id": "p", "role": "activity", "activityType": "plan", "content": {"to/do": [2], "done": 1}}
    assert to_ag_ui([message(chunks)]) == [expected]


def test_shorthand_is_spelled_out():
    shorthand = [
        {"type": "TEXT_MESSAGE_CHUNK", "messageId": "t", "delta": "Wait."},
        {"type": "TOOL_CALL_CHUNK", "toolCallId": "a", "toolCallName": "find", "parentMessageId": "t", "delta": None},
        {"type": "TOOL_CALL_CHUNK", "delta": '{"q": 1}'},
        {"type": "RUN_FINISHED"},
    ]
    assert adopted(*shorthand) == [*said(TEXT, "Wait."), *call("a", "t")]
    with pytest.raises(ValueError, match="needs a `messageId`"):
        adopted({"type": "TEXT_MESSAGE_CHUNK", "delta": "a"})


def test_the_adopter_ends_a_call_once_and_before_its_result():
    *started, end = call("a", "t")
    result = codec.output("a", "find", 1)
    assert adopted(*started, *result, end) == [*started, end, *result]


def test_a_producers_interrupt_becomes_an_approval_request_and_its_snapshot_is_dropped():
    outcome = {"type": "interrupt", "interrupts": [{"id": "ask", "reason": "tool_call", "toolCallId": "a"}]}
    chunks = adopted({"type": "MESSAGES_SNAPSHOT", "messages": []}, {"type": "RUN_FINISHED", "outcome": outcome})
    assert chunks == codec.approval_request("a", "ask")


@pytest.mark.parametrize(
    "start",
    [
        {"type": "STEP_STARTED", "stepName": "plan"},
        {"type": "STEP_STARTED", "stepName": "plan", "subagentRunId": "sub"},
        {"type": "REASONING_START", "messageId": "r"},
        {"type": "SUBAGENT_STARTED", "subagentRunId": "sub", "name": "scout"},
    ],
)
def test_steps_spans_and_subagents_are_lanes_that_can_be_closed(start):
    role, lane, _ = codec.sense(start)
    (end,) = codec.close(lane)
    assert (role, codec.sense(end)[:2]) == (Role.OPEN, (Role.CLOSE, lane))
    assert end.get("subagentRunId") == start.get("subagentRunId")


def test_a_timestamp_leaves_a_delta_mergeable_but_metadata_does_not():
    delta = codec.delta(TEXT, "a")
    assert codec.sense({**delta, "timestamp": 1})[0] is Role.DELTA
    assert codec.sense({**delta, "metadata": {}})[0] is Role.RICH_DELTA


def test_retract_closes_withdrawn_lanes_and_reopens_kept_text_before_the_snapshot():
    kept = said(TEXT, "kept")[:-1]
    withdrawn = [*codec.close(TEXT), *call("a", "t")[:-1]]
    history = [message(kept)]
    expected = [call("a", "t")[-1], *codec.open(TEXT), *codec.snapshot(history)]
    assert codec.retract(kept, withdrawn, lambda: history) == expected


def test_retract_restarts_a_kept_call_after_the_snapshot():
    *kept, end = call("a", "t")
    history = [message(kept)]
    assert codec.retract(kept, [], lambda: history) == [end, *codec.snapshot(history), *kept]


def test_retract_removes_reasoning_that_a_snapshot_alone_would_leave():
    snapshots = codec.retract([], said(THOUGHT, "gone"), list)
    assert [snapshot["messages"] for snapshot in snapshots] == [[{"id": "r", "role": "assistant"}], []]


def test_a_waiting_run_names_what_it_waits_for():
    parts = message([*call("a", "t"), *codec.approval_request("a", "ask")])["parts"]
    ending = Ending("waiting", approvals=parts)
    (interrupt,) = codec.end(RUN, ending)[0]["outcome"]["interrupts"]
    assert (interrupt["id"], interrupt["toolCallId"]) == ("ask", "a")
    assert interrupt["metadata"]["tanstack:interruptBinding"]["interruptedRunId"] == "request"
    assert tanstack_interrupts(ending, "request") == {"runId": "request", "pending": [interrupt]}
    ending = Ending("waiting", client_calls=parts)
    assert codec.end(RUN, ending)[0]["outcome"] == {"type": "success", "pendingToolCallIds": ["a"]}
    assert tanstack_interrupts(ending) is None
    assert codec.end(RUN, Ending("stopped"))[0]["outcome"] == {"type": "cancelled"}


IMAGE = {"type": "image", "source": {"type": "data", "value": "AAAA", "mimeType": "image/png"}}


@pytest.mark.parametrize(
    "fields",
    [
        {"content": "hi", "name": "Ann", "metadata": {"a": 1}},
        {"content": [{"type": "text", "text": "hi"}]},
        {"content": [IMAGE, {"type": "document", "source": {"type": "url", "value": "https://example.com/a"}}]},
    ],
)
def test_a_user_message_round_trips(fields):
    wire = {"id": "u", "role": "user", **fields}
    _, submit = ag_ui_request(dumps({"threadId": "t", "runId": "r", "messages": [wire]}), "id", None)
    assert to_ag_ui([submit.message]) == [wire]


def test_a_tanstack_user_message_with_an_image():
    held = {"id": "u", "role": "user", "parts": [{"type": "text", "content": "hi"}, IMAGE]}
    file = {"type": "file", "mediaType": "image/png", "url": "data:image/png;base64,AAAA"}
    assert user_message(held)["parts"] == [{"type": "text", "text": "hi"}, file]
    assert to_tanstack([user_message(held)]) == [held]


@pytest.mark.parametrize(
    "fields",
    [
        {"role": "system"},
        {"id": ""},
        {"content": None},
        {"metadata": 1},
        {"content": ["hi"]},
        {"content": [{"type": "image", "source": {"type": "data", "value": "AAAA"}}]},
    ],
)
def test_a_malformed_user_message_is_refused(fields):
    with pytest.raises(ValueError, match=r"user message|mimeType"):
        user_message({"id": "u", "role": "user", "content": "hi", **fields})


def test_an_imported_output_is_shown_though_its_error_is_null():
    call = {"type": "tool-add", "toolCallId": "c", "state": "output-available", "output": 5, "errorText": None}
    _, result = to_ag_ui([{"id": "m", "role": "assistant", "parts": [call]}])
    assert result["content"] == "5"
