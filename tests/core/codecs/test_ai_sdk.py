"""The expected messages are those that the `ai` package's client builds from the same chunks."""

import pytest

from perdure.core.codecs import AISDKCodec
from perdure.core.codecs.codec import Ending, Role, RunIds
from perdure.core.codecs.draft import Draft

codec = AISDKCodec()
STEP, RESET = {"type": "start-step"}, {"type": "reset-step"}
TEXT = ("text", "t")
CALL = codec.call_end("c", "find", {})


def parts(*chunks):
    draft = Draft()
    codec.fold(draft, chunks)
    return draft.partial().parts


def adopted(*chunks):
    adopt = codec.adopter()
    return [kept for chunk in chunks for kept in adopt(chunk)]


def test_data_parts_are_overwritten_by_type_and_id_and_transient_ones_are_not_kept():
    first, other, anonymous = (
        {"type": "data-a", "id": "1", "data": 1},
        {"type": "data-b", "id": "1", "data": 2},
        {"type": "data-a", "data": 3},
    )
    transient = {**anonymous, "transient": True}
    found = parts(first, other, anonymous, anonymous, transient, {**first, "data": 4})
    assert found == [{**first, "data": 4}, other, anonymous, anonymous]


def test_sources_and_files_keep_only_their_own_fields():
    source = {"type": "source-url", "sourceId": "s", "url": "u"}
    file = {"type": "file", "mediaType": "image/png", "url": "u", "filename": "a.png"}
    assert parts({**source, "extra": 1}, file) == [source, file]


def test_a_dynamic_call_keeps_its_description_through_an_approval():
    call = {"toolCallId": "c", "toolName": "find"}
    assert parts(
        {"type": "tool-input-start", **call, "dynamic": True, "title": "Find", "inputEncoding": "text"},
        {"type": "tool-input-available", **call, "dynamic": True, "input": "x"},
        {"type": "tool-approval-request", "toolCallId": "c", "approvalId": "a", "reason": "dear", "signature": "s"},
        {"type": "tool-approval-response", "approvalId": "a", "approved": True},
        {"type": "tool-output-available", "toolCallId": "c", "output": None, "providerMetadata": {"p": {}}},
    ) == [
        {
            "type": "dynamic-tool",
            **call,
            "title": "Find",
            "state": "output-available",
            "input": "x",
            "output": None,
            "approval": {"id": "a", "requestReason": "dear", "signature": "s", "approved": True},
            "resultProviderMetadata": {"p": {}},
        }
    ]


def test_reset_step_removes_the_step_and_uncovers_what_it_hid():
    data = {"type": "data-a", "id": "1", "data": 1}
    found = parts(STEP, *CALL, STEP, *CALL, data, *codec.open(TEXT), RESET, data, *codec.output("c", "find", 1))
    assert [part["type"] for part in found] == ["step-start", "tool-find", "step-start", "data-a"]
    assert found[1]["output"] == 1
    assert parts(*CALL, RESET) == []


def test_retract_resets_the_step_and_sends_what_is_kept_of_it():
    step = [*codec.open(TEXT), codec.delta(TEXT, "kept")]
    withdrawn = [codec.delta(TEXT, " gone"), *codec.close(TEXT)]
    assert codec.retract([STEP, *CALL, STEP, *step], withdrawn, list) == [RESET, *step]
    assert codec.retract(step, withdrawn, list) == [RESET, *step]


@pytest.mark.parametrize(
    ("kept", "withdrawn"),
    [
        ([STEP], [STEP]),
        ([STEP], codec.metadata({"a": 1})),
        ([STEP, *CALL, STEP], codec.output("c", "find", 1)),
        ([STEP, *codec.open(TEXT), STEP], CALL),
    ],
    ids=["a step", "metadata", "an earlier step's result", "an earlier step's open lane"],
)
def test_retract_gives_up_on_what_reset_step_cannot_undo(kept, withdrawn):
    assert codec.retract(kept, withdrawn, list) is None


def test_the_adopter_keeps_only_the_metadata_of_a_run():
    chunks = [{"type": "start", "messageId": "theirs"}, {"type": "finish", "messageMetadata": {"a": 1}}]
    assert adopted(*chunks, {"type": "done"}) == codec.metadata({"a": 1})


def test_the_adopter_drops_null_options_and_restores_a_null_output():
    chunk = {"type": "tool-output-available", "toolCallId": "c", "preliminary": None}
    assert adopted(chunk) == codec.output("c", "find", None)


def test_an_abort_is_a_failure():
    assert codec.sense(adopted({"type": "abort", "reason": "timed out"})[0])[::2] == (Role.ERROR, "timed out")


def test_a_producers_reset_step_closes_its_lanes_first():
    assert adopted(*codec.open(TEXT), RESET) == [*codec.open(TEXT), *codec.close(TEXT), RESET]
    assert codec.sense(RESET)[0] is Role.OTHER


def test_a_delta_with_provider_data_is_not_mergeable():
    assert codec.sense({**codec.delta(TEXT, "a"), "providerMetadata": {"p": {}}}) == (Role.RICH_DELTA, TEXT, "a")


@pytest.mark.parametrize(
    ("ending", "chunk"),
    [
        (Ending("completed", "content_filter"), {"type": "finish", "finishReason": "content-filter"}),
        (Ending("completed", "refusal"), {"type": "finish", "finishReason": "other"}),
        (Ending("waiting"), {"type": "finish", "finishReason": "tool-calls"}),
        (Ending("stopped"), {"type": "abort"}),
    ],
)
def test_a_run_ends_with_a_chunk_that_the_client_knows(ending, chunk):
    assert codec.end(RunIds("chat", "request", "m"), ending) == [chunk]


def test_a_late_result_is_noted_on_the_step_of_its_call():
    running = {"runningToolResults": [{"toolCallId": "c"}]}
    found = parts(STEP, *CALL, STEP, {"type": "finish-step", **running, "lateToolCallIds": ["c"]})
    assert found[::2] == [{"type": "step-start", **running}, {"type": "step-start", "lateToolCallIds": ["c"]}]
