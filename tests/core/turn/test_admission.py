import pytest

from perdure.core import commands as c
from perdure.core import events as e
from perdure.core import inputs as i
from perdure.core.state.records import Call
from perdure.core.wire.checks import text_message
from tests.core.rig import Rig


def chatted(*questions, **policy):
    rig = Rig(**policy)
    for question in questions:
        rig.send(question)
        rig.finish(question.upper())
    return rig


@pytest.mark.parametrize(
    ("overlap", "history"),
    [("queue", ["a", "A", "b", "B", "c", "C"]), ("latest", ["a", "A", "b", "c", "C"]), ("drop", ["a", "A"])],
)
def test_overlapping_sends_follow_the_policy_across_a_crash(overlap, history):
    rig = Rig(overlap=overlap)
    refusals = [rig.send(text).refusal for text in "abc"]
    assert refusals == ([None, "busy", "busy"] if overlap == "drop" else [None] * 3)
    assert len(rig.all(c.StartAttempt)) == 1
    rig.crash()
    while rig.core.state.active:
        rig.finish(rig.attempt.turn.message["id"].upper())
    assert rig.history == history


def test_a_full_queue_refuses():
    rig = Rig(max_queued=2)
    assert [rig.send(text).refusal for text in "abcd"] == [None, None, None, "full"]


def test_a_message_sent_twice_starts_one_turn():
    rig = Rig()
    assert rig.send("a").request == rig.send("a").request
    assert len(rig.core.state.turns) == 1


def test_a_stop_ends_only_the_request_that_it_names():
    rig = Rig()
    requests = [rig.send(text).request for text in "abc"]
    rig.ask(i.Stop, requests[1])
    rig.finish("A")
    rig.ask(i.Stop, requests[0])
    rig.finish("C")
    assert rig.history == ["a", "A", "b", "c", "C"]


def test_an_edit_during_a_reply_stops_it_and_archives_the_tail():
    rig = chatted("a")
    rig.send("b")
    rig.say("half")
    rig.ask(i.Submit, "edit", text_message("a", "changed"))
    rig.finish("CHANGED")
    rig.crash()
    assert (rig.history, len(rig.core.state.transcript.archive())) == (["changed", "CHANGED"], 4)


def test_a_user_message_cannot_take_the_id_of_a_reply():
    rig = chatted("a")
    assert rig.ask(i.Submit, "forged", text_message(rig.turn.id, "mine")).refusal == "invalid"
    assert rig.history == ["a", "A"]


def test_set_messages_removes_and_reorders_but_writes_only_for_the_user():
    rig = chatted("a", "b")
    reply = rig.turn.id
    rig.ask(i.SetMessages, ["b", text_message(reply, "forged"), "no such id", text_message("new", "mine")])
    assert rig.history == ["b", "B", "mine"]


def test_clear_stops_the_turn_and_erases_its_rows():
    rig = chatted("secret")
    rig.send("b")
    rig.ask(i.Clear)
    rig.crash()
    assert (rig.history, len(rig.all(c.CancelAttempt)), rig.core.state.status) == ([], 1, "empty")
    assert not any(b"secret" in row.body for row in rig.rows)


def test_a_message_sent_again_is_retried_only_if_its_turn_did_not_act():
    rig = Rig("producer")
    rig.send("pay")
    rig.fail("permanent")
    rig.send("pay")
    assert len(rig.all(c.StartAttempt)) == 2
    rig.tell(e.EffectWanted, rig.attempt.attempt, 1, Call("", "charge", "{}"))
    rig.report("charge")
    rig.fail("permanent")
    rig.send("pay")
    assert len(rig.all(c.StartAttempt)) == 2


def test_an_edit_of_a_queued_message_is_refused_rather_than_lost():
    rig = Rig()
    rig.send("first")
    rig.send("send 100")
    receipt = rig.ask(i.Submit, "edit", text_message("send 100", "send 10"))
    assert (receipt.refusal, "still queued" in receipt.reason) == ("invalid", True)


def test_a_client_that_attached_can_stop_under_its_own_name_for_the_run():
    rig = Rig()
    rig.send()
    rig.ask(i.Respond, [], request="alias")
    rig.crash()
    rig.ask(i.Stop, "alias")
    assert rig.outcome == "stopped"


def test_a_decision_records_who_made_it_and_server_code_is_told_when_it_is_too_late():
    rig = Rig()
    rig.send(caller="ann")
    rig.plan(Call("c1", "pay", "{}", approval="needed"))
    assert rig.ask(i.Respond, [i.Answer("typo", True)], insist=True).refusal == "invalid"
    assert rig.ask(i.Respond, [i.Answer("c1", False)], caller="bob", insist=True).refusal is None
    assert rig.ask(i.Respond, [i.Answer("c1", True)], caller="eve", insist=True).refusal == "invalid"
    rig.crash()
    assert [(entry.approved, entry.decided_by) for entry in rig.turn.ledger.entries.values()] == [(False, "bob")]
