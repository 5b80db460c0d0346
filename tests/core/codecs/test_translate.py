import itertools

import pytest

from perdure.core.codecs import codec_for
from perdure.core.codecs.draft import Draft
from perdure.core.codecs.translate import Translator
from perdure.core.turn.from_model import whole_call


def reply_in(codec):
    thinking = codec.lane("reasoning", "stem", 0)
    text = codec.lane("text", "stem", 1)
    return [
        *codec.step_start(),
        *codec.open(thinking),
        codec.delta(thinking, "Hmm."),
        *codec.close(thinking, {"provider": {"signature": "s"}}),
        *codec.open(text),
        codec.delta(text, "One "),
        codec.delta(text, "moment."),
        *codec.close(text),
        *whole_call(codec, "paid", "charge", {"cents": 5}, "stem"),
        *whole_call(codec, "denied", "refund", {}, "stem"),
        *whole_call(codec, "failed", "notify", {}, "stem"),
        *codec.approval_request("denied", "approval"),
        *codec.approval_response("denied", "approval", False, "No."),
        *codec.output_denied("denied", "refund"),
        *codec.output("paid", "charge", "half", preliminary=True),
        *codec.output("paid", "charge", {"receipt": 1}),
        *codec.output_error("failed", "notify", "It broke."),
        *codec.data("plan", "first", "id"),
        *codec.data("note", "without an id"),
        *codec.data("plan", "latest", "id"),
        *codec.metadata({"outcome": "stopped"}),
        *codec.step_end(),
    ]


def content(codec, chunks):
    draft = Draft()
    codec.fold(draft, chunks)
    message = draft.message("id")
    fields = ("type", "text", "toolCallId", "state", "input", "output", "errorText", "approval", "providerMetadata")
    fields += ("data",)
    parts = [[part.get(field) for field in fields] for part in message["parts"] if part["type"] != "step-start"]
    return parts, message["metadata"]


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(["ai-sdk", "ag-ui", "pi"], 2)))
def test_a_translated_reply_folds_to_what_the_target_would_have_written(source, target):
    source = codec_for(source)
    target = codec_for(target)
    translated = Translator(source, target, "other").translate(reply_in(source))
    assert content(target, translated) == content(target, reply_in(target))


def test_a_transient_part_is_translated_though_it_is_in_no_message():
    source = codec_for("ai-sdk")
    target = codec_for("pi")
    translated = Translator(source, target, "other").translate(source.data("toast", "Saved", transient=True))
    assert translated == target.data("toast", "Saved", transient=True)


def test_an_activity_is_translated_as_a_data_part_with_each_of_its_patches():
    activity = {"messageId": "a", "activityType": "plan"}
    events = [
        {"type": "ACTIVITY_SNAPSHOT", **activity, "content": {"done": 0}},
        {"type": "ACTIVITY_DELTA", **activity, "patch": [{"op": "replace", "path": "/done", "value": 1}]},
    ]
    translated = Translator(codec_for("ag-ui"), codec_for("ai-sdk"), "other").translate(events)
    assert translated == [{"type": "data-plan", "id": "a", "data": {"done": done}} for done in (0, 1)]
