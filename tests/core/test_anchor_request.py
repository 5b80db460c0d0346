"""What a model or a framework is sent when it is asked to go on from an anchor."""

import pytest

from perdure.core.model import Reasoning, ReasoningEnd
from perdure.core.prompt import text_of
from perdure.core.request import NOTE, framework_messages, model_request
from perdure.core.text import loads
from tests.core.rig import Rig


def for_a_model(attempt):
    return model_request(attempt, [loads(message) for message in attempt.history], None, [])


def for_a_framework(attempt):
    return framework_messages([loads(message) for message in attempt.history], attempt.reply, attempt.anchor)


@pytest.fixture(params=[lambda attempt: for_a_model(attempt).messages, for_a_framework], ids=["model", "framework"])
def sent(request):
    return request.param


def asked(source="model"):
    rig = Rig(source, continuation="anchor")
    rig.send("Tell a story")
    return rig


def test_the_unfinished_sentence_is_in_the_note_and_not_in_the_history(sent):
    rig = asked()
    rig.say("It was late.\n\nThe keeper climbed the ")
    rig.crash()
    assert [(message["role"], text_of(message)) for message in sent(rig.attempt)] == [
        ("user", "Tell a story"),
        ("assistant", "It was late."),
        ("user", f"{NOTE}\nThe keeper climbed the"),
    ]


def test_a_cut_in_the_first_sentence_sends_no_reply(sent):
    rig = asked()
    rig.say(Reasoning("A lighthouse."), ReasoningEnd(), "The keeper climbed")
    rig.crash()
    assert {message["role"] for message in sent(rig.attempt)} == {"user"}
    assert text_of(sent(rig.attempt)[-1]).endswith(f"{NOTE}\nThe keeper climbed")


def test_a_call_before_the_unfinished_sentence_stays(sent):
    rig = asked()
    rig.say("Let me look. ")
    rig.plan("look")
    rig.report("look", output=1)
    rig.say("The keeper climbed")
    rig.crash()
    parts = [part for part in sent(rig.attempt)[1]["parts"] if part["type"] != "step-start"]
    assert [part.get("text") or part["output"] for part in parts] == ["Let me look. ", 1]


def test_an_anchor_may_span_two_parts():
    rig = asked("producer")
    rig.say("It was late. The keeper", {"type": "data-note", "data": 1}, " climbed the")
    rig.crash()
    assert text_of(for_a_framework(rig.attempt)[1]) == "It was late."


@pytest.mark.parametrize("prefix", ["The keeper climbed the ", "It was late. The keeper climbed the "])
def test_the_requests_fields_tell_of_the_whole_cut_text_and_the_users_own_words(prefix):
    rig = asked()
    rig.say(prefix)
    rig.crash()
    request = for_a_model(rig.attempt)
    assert (request.prefix, request.anchor) == (prefix.rstrip(), "The keeper climbed the")
    assert (request.user_text, rig.attempt.partial.text) == ("Tell a story", prefix)
