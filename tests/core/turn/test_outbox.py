"""A turn's end is delivered at least once."""

import itertools
from math import inf

from perdure.core import commands as c
from perdure.core import events as e
from perdure.core import inputs as i
from perdure.core.turn.outbox import MAX_BACKOFF, MAX_TRIES
from tests.core.rig import Rig


def ended(**policy):
    rig = Rig(delivers_turn_ends=True, **policy)
    rig.send("Hello", caller="ada", fields={"note": "private"})
    rig.finish("A secret.")
    return rig


def answer(rig, *, ok):
    rig.tell(e.Delivered, rig.all(c.Deliver)[-1].debt, ok)


def test_nothing_is_owed_without_a_hook():
    rig = Rig()
    rig.send()
    rig.finish("Hi.")
    assert (rig.all(c.Deliver), rig.due) == ([], None)


def test_a_delivery_that_succeeded_is_not_repeated_by_the_next_owner():
    rig = ended()
    answer(rig, ok=True)
    rig.crash()
    rig.wait(10 * MAX_BACKOFF)
    assert len(rig.all(c.Deliver)) == 1
    assert rig.due == inf


def test_a_delivery_that_was_cut_is_due_again_and_the_store_knows_when():
    rig = ended()
    assert rig.due == rig.now + 1
    rig.crash()
    rig.wait(1)
    first, again = rig.all(c.Deliver)
    assert again == first


def test_a_slow_delivery_is_not_started_twice():
    rig = ended()
    rig.tell(e.Tick)
    rig.now += 100
    rig.tell(e.Tick)
    assert len(rig.all(c.Deliver)) == 1


def test_failures_back_off_and_are_given_up_at_a_stated_end():
    rig = ended()
    times = [rig.now]
    answer(rig, ok=False)
    while not rig.all(c.DeliveryGivenUp):
        rig.wait(rig.due - rig.now)
        times.append(rig.now)
        answer(rig, ok=False)
    waits = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert waits == [min(2**number, MAX_BACKOFF) for number in range(MAX_TRIES - 1)]
    assert rig.due == inf


def test_a_hook_that_kills_its_process_is_given_up_too():
    rig = ended()
    while rig.due < inf:
        rig.crash()
        rig.wait(MAX_BACKOFF if len(rig.all(c.Deliver)) > 12 else rig.due - rig.now)
    assert len(rig.all(c.Deliver)) == MAX_TRIES
    assert len(rig.all(c.DeliveryGivenUp)) == 1


def test_a_debt_behind_a_checkpoint_is_delivered_with_its_reply():
    rig = ended(checkpoint_turns=2)
    [first] = rig.all(c.Deliver)
    for number in range(5):
        rig.send(f"q{number}")
        rig.finish("More.")
        answer(rig, ok=True)
    rig.crash()
    assert first.account.turn not in rig.core.state.turns
    rig.wait(1)
    assert rig.all(c.Deliver)[-1] == first


def test_a_debt_outlives_a_clear_without_the_reply_and_leaves_no_trace_once_done():
    rig = ended()
    rig.ask(i.Clear)
    rig.crash()
    rig.wait(1)
    first, again = rig.all(c.Deliver)
    assert (again.debt, again.account.caller, again.message) == (first.debt, "ada", None)
    assert b"private" not in b"".join(row.body for row in rig.rows)
    answer(rig, ok=True)
    stored = b"".join(row.body for row in rig.rows)
    assert b"secret" not in stored
    assert b"ada" not in stored


def test_a_shutdown_waits_for_a_delivery_unless_it_is_forced():
    rig = ended()
    rig.tell(e.Drain)
    assert rig.all(c.Release) == []
    rig.tell(e.Drain, force=True)
    assert len(rig.all(c.Release)) == 1
