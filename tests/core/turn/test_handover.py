"""Where a conversation is given up."""

import pytest

from perdure.core import commands as c
from perdure.core import events as e
from perdure.core.log import Row
from perdure.core.state.records import Call
from perdure.core.turn.from_model import whole_call
from tests.core.rig import Rig


def draining(source):
    rig = Rig(source)
    rig.send()
    rig.say("One moment.")
    rig.tell(e.Drain, until=rig.now + 20)
    return rig


def ask_for_effect(rig, id):
    rig.tell(e.EffectWanted, rig.attempt.attempt, 1, Call(id, "save", "{}"))


def test_a_models_calls_are_left_for_the_next_owner():
    rig = draining("model")
    assert rig.all(c.Release) == []
    rig.plan("charge")
    assert (len(rig.all(c.Release)), rig.all(c.RunTool)) == (1, [])


def test_a_producer_that_shows_its_call_is_handed_over_once_that_has_its_result():
    rig = draining("producer")
    rig.say(*whole_call(rig.policy.codec, "shown", "save", {}, "stem"))
    ask_for_effect(rig, "shown")
    rig.report("save")
    assert (len(rig.all(c.Release)), rig.all(c.SettleEffect)) == (1, [])


def test_a_producer_that_does_not_show_its_call_runs_on_since_its_successor_might_ask_for_another():
    rig = draining("producer")
    ask_for_effect(rig, "")
    rig.report("save")
    assert (rig.all(c.Release), len(rig.all(c.SettleEffect))) == ([], 1)
    rig.finish()
    assert (rig.outcome, len(rig.all(c.Release))) == ("completed", 1)


def test_no_side_effect_starts_in_the_second_half_of_the_grace():
    rig = draining("producer")
    rig.now += 11
    ask_for_effect(rig, "")
    assert (len(rig.all(c.Release)), rig.all(c.RunTool)) == (1, [])


@pytest.mark.parametrize("row", [b'{"is":"teleported"}', b'{"is":"owed","id":"i","kind":"send","turn":"","due":0}'])
def test_a_waiting_turn_or_a_debt_that_needs_a_newer_node_is_let_go_and_not_failed(row):
    rig = Rig()
    rig.send()
    rig.plan(Call("call", "refund", "{}", approval="needed"))
    rig.rows.append(Row(rig.rows[-1].seq + 1, True, row))
    rig.crash()
    for _ in range(3):
        rig.wait(100)
        assert not rig.core.owned
        rig.tell(e.Acquired)
    assert rig.outcome == "waiting"


def test_an_owner_that_could_not_read_an_input_makes_way_for_the_retry():
    rig = Rig()
    rig.tell(e.Posted, [b'{"is":"teleport","id":"newer"}'])
    rig.wait(1)
    assert rig.core.state.receipts["newer"].refusal == "busy"
    assert not rig.core.owned
