import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perdure.core.codecs.draft import is_call, is_settled, tool_name
from perdure.core.prompt import repair, steps, text_of

STEP = {"type": "step-start"}
THOUGHT = {"type": "reasoning", "text": "Hm", "state": "done"}


def text(words):
    return {"type": "text", "text": words}


def call(id="a", state="output-available", **fields):
    return {"type": "tool-look", "toolCallId": id, "state": state, "input": {}, **fields}


def assistant(*parts):
    return {"id": "m", "role": "assistant", "parts": list(parts)}


def repaired(*parts):
    return repair([assistant(*parts)])[0]["parts"]


def test_a_sound_history_is_shared_and_not_copied():
    history = [{"role": "user", "parts": [text("Hi")]}, assistant(STEP, THOUGHT, call(output=1), text("Done"))]
    assert all(after is before for after, before in zip(repair(history), history, strict=True))


@pytest.mark.parametrize(
    ("part", "told"),
    [
        (call(state="input-streaming"), "did not run"),
        (call(state="approval-requested", approval={"id": "p"}), "did not run"),
        (call(state="input-available"), "may or may not"),
        (call(state="approval-responded", approval={"approved": True}), "may or may not"),
        (call(output="half", preliminary=True), "may or may not"),
    ],
)
def test_a_call_with_no_final_result_gets_an_honest_error(part, told):
    [answered] = repaired(part)
    assert answered["state"] == "output-error" and told in answered["errorText"]
    assert not answered.keys() & {"output", "preliminary"}


@pytest.mark.parametrize("state", ["output-denied", "approval-responded"])
def test_a_denial_stays_a_denial(state):
    approval = {"approved": False, "reason": "No"}
    assert repaired(call(state=state, approval=approval)) == [call(state="output-denied", approval=approval)]


@pytest.mark.parametrize(("given", "sent"), [('{"a": 1}', {"a": 1}), ('{"a": 1', {}), ("[1]", {}), (None, {}), (3, {})])
def test_input_becomes_an_object(given, sent):
    assert repaired(call(input=given, output=1)) == [call(input=sent, output=1)]


def test_cut_reasoning_and_empty_text_are_dropped_but_signed_empty_reasoning_is_not():
    redacted = {**THOUGHT, "text": "", "providerMetadata": {"anthropic": {"redactedData": "d"}}}
    assert repaired({**THOUGHT, "state": "streaming"}, redacted, text(""), text("Hi")) == [redacted, text("Hi")]


@pytest.mark.parametrize("parts", [[], [STEP], [text(" \n")], [THOUGHT], [{"type": "data-x", "data": 1}]])
def test_a_message_with_nothing_to_say_is_dropped(parts):
    assert repair([assistant(*parts)]) == []


def test_repeated_and_empty_ids_are_replaced_the_same_way_as_the_history_grows():
    history = [assistant(call("a", output=n), call("", output=n), call("call00002", output=n)) for n in range(3)]
    parts = [part for message in repair(history) for part in message["parts"]]
    assert len({part["toolCallId"] for part in parts} - {""}) == 9 and parts[0]["toolCallId"] == "a"
    assert [part["output"] for part in parts] == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert repair(history)[:2] == repair(history[:2])


def test_steps_end_at_a_step_start_and_where_results_are_due():
    theirs = call("p", providerExecuted=True)
    first, second = [THOUGHT, text("a"), theirs, text("b"), call("x"), call("y")], [THOUGHT, call("z")]
    message = assistant(STEP, *first, *second, text("c"), STEP, text("d"), STEP, THOUGHT)
    assert steps(message) == [first, second, [text("c")], [text("d")]]
    assert text_of(message) == "abcd"


junk = st.sampled_from([None, "", "a", 1, [], {}, {"approved": False}, '{"a": 1}'])
kinds = st.sampled_from(["text", "reasoning", "file", "step-start", "tool-x", "dynamic-tool", None])
states = st.sampled_from(["streaming", "input-available", "output-available", "output-denied"]) | junk
fields = dict.fromkeys(["text", "toolCallId", "input", "approval", "preliminary", "url", "mediaType"], junk)
parts = st.fixed_dictionaries({"type": kinds}, optional={"state": states, **fields}) | junk
roles = st.sampled_from(["user", "assistant", "tool"])


@given(st.lists(st.fixed_dictionaries({"role": roles, "parts": st.lists(parts, max_size=5) | junk}), max_size=4))
def test_any_damage_is_repaired_in_one_pass_and_the_input_is_left_alone(history):
    before = copy.deepcopy(history)
    sound = repair(history)
    calls = [part for message in sound for part in message["parts"] if is_call(part)]
    assert all(is_settled(part) and isinstance(part["input"], dict) for part in calls)
    assert len({part["toolCallId"] for part in calls}) == len(calls)
    assert all(steps(message) for message in sound)
    assert history == before and repair(sound) == sound


@pytest.mark.parametrize(
    ("name", "sent"), [("multi.parallel", "multi_parallel"), ("", "unnamed"), ("x" * 70, "x" * 64)]
)
def test_a_tool_name_that_providers_refuse_is_mended(name, sent):
    [message] = repair([assistant(call(type=f"tool-{name}"))])
    assert tool_name(message["parts"][0]) == sent
