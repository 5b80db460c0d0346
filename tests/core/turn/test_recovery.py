import pytest

from perdure.core import commands as c
from perdure.core import events as e
from perdure.core import inputs as i
from perdure.core.model import Reasoning, ToolInput
from perdure.core.policy import Budget
from perdure.core.state.records import Call
from tests.core.rig import VOCABULARIES, Rig

SENTENCE = "This sentence is long enough that streaming it counts as progress. "


def started(*items, **policy):
    rig = Rig(**{"continuation": "prefill"} | policy)
    rig.send()
    rig.say(*items)
    return rig


def with_a_settled_tool(**policy):
    rig = started("Looking. ", **policy)
    rig.plan("look")
    rig.report("look", output=7)
    return rig


@pytest.mark.parametrize("codec", VOCABULARIES)
class TestWhatTheLogDecides:
    def test_nothing_said_is_retried(self, codec):
        rig = started(codec=codec)
        rig.crash()
        assert (rig.attempt.action, rig.attempt.number, rig.attempt.prefix) == ("retry", 2, "")

    def test_text_is_continued_in_the_same_part(self, codec):
        rig = started("one two ", codec=codec)
        rig.crash()
        assert (rig.attempt.action, rig.attempt.prefix) == ("continue", "one two ")
        rig.finish(" three.")
        assert [part["text"] for part in rig.parts] == ["one two three."]

    @pytest.mark.parametrize("cut", [Reasoning("hmm"), ToolInput(0, "c", "look", '{"q": 1')])
    def test_cut_reasoning_or_arguments_are_generated_again(self, codec, cut):
        rig = started("Well. ", cut, codec=codec)
        rig.crash()
        assert (rig.attempt.action, rig.attempt.partial.parts[1:]) == ("retry", [])
        rig.finish("Fresh.")
        assert ([part["type"] for part in rig.parts], rig.text, rig.all(c.RunTool)) == (["text"], "Fresh.", [])

    def test_without_persist_text_is_dropped(self, codec):
        rig = started("one two ", codec=codec, persist=False)
        rig.crash()
        assert (rig.attempt.action, rig.attempt.partial.text) == ("retry", "")
        rig.finish("Fresh.")
        assert rig.text == "Fresh."

    def test_without_persist_a_settled_tool_keeps_the_partial(self, codec):
        rig = with_a_settled_tool(codec=codec, persist=False)
        rig.say("It is ")
        rig.crash()
        rig.finish(" seven.")
        assert (rig.text, rig.parts[1]["output"], len(rig.all(c.RunTool))) == ("Looking. It is seven.", 7, 1)

    @pytest.mark.parametrize("outcome", ["completed", "stopped"])
    def test_an_ended_turn_calls_no_model(self, codec, outcome):
        rig = started("one two", codec=codec)
        rig.finish() if outcome == "completed" else rig.ask(i.Stop)
        rig.crash()
        assert (rig.outcome, rig.text, len(rig.all(c.StartAttempt))) == (outcome, "one two", 1)


def test_the_policy_is_the_one_stored_with_the_turn():
    rig = Rig(continuation="prefill")
    rig.send(persist=False)
    rig.say("one two ")
    rig.crash()
    assert rig.attempt.action == "retry"


@pytest.mark.parametrize("continuation", ["prefill", "restart"])
def test_a_turn_that_kills_the_process_after_one_token_each_time_ends(continuation):
    rig = started(continuation=continuation)
    for _ in range(100):
        if rig.outcome is None:
            rig.say(" token")
            rig.crash()
            rig.wait(2)
    assert (rig.outcome, len(rig.all(c.StartAttempt))) == ("failed", Budget().crashes)
    rig.crash()
    assert "stopped 20 times in a row" in rig.turn.run.ending.reason


def test_a_deadly_turn_that_does_make_progress_ends_too():
    rig = started()
    while rig.outcome is None:
        rig.say(f" number {rig.attempt.number}: {SENTENCE * 2}")
        rig.crash()
    assert (rig.outcome, len(rig.all(c.StartAttempt))) == ("failed", Budget().interruptions)


@pytest.mark.parametrize("restarts", [15, 40])
def test_a_long_healthy_turn_survives_many_restarts_with_the_same_settings(restarts):
    rig = started("Counting")
    for number in range(restarts):
        rig.say(f" x{number}y")
        rig.wait(5)
        rig.say("z")
        rig.crash()
    rig.finish(".")
    assert (rig.outcome, rig.text) == (
        "completed",
        f"Counting {' '.join(f'x{number}yz' for number in range(restarts))}.",
    )


def test_deltas_credit_progress_through_a_throttle_and_milestones_at_once():
    rig = started("Start")
    rig.crash()
    rig.say(" a")
    assert rig.turn.spent.crashes == 1
    rig.say(" " + SENTENCE * 2)
    assert rig.turn.spent.crashes == 0
    rig.crash()
    rig.say(" b", Reasoning("a new part"))
    assert rig.turn.spent.crashes == 0


def test_a_turn_that_keeps_dying_backs_off():
    rig = started()
    for _ in range(8):
        rig.wait(2)
        rig.crash()
    before = rig.attempt.number
    rig.wait(1.5)
    assert rig.attempt.number == before
    rig.wait(0.5)
    assert rig.attempt.number == before + 1


def test_a_handover_is_free():
    rig = started("Start", budget=Budget(interruptions=1))
    for _ in range(5):
        rig.tell(e.Drain)
        rig.crash()
    rig.finish(" and end.")
    assert (rig.outcome, rig.text) == ("completed", "Start and end.")


def test_errors_back_off_and_then_end_the_turn_with_their_cause():
    rig, waits = started(), []
    while True:
        rig.fail()
        if rig.outcome:
            break
        number, since = rig.attempt.number, rig.now
        while rig.attempt.number == number:
            rig.wait(0.05)
        waits.append(rig.now - since)
    assert len(waits) == 5
    assert waits == sorted(waits)
    assert rig.turn.run.ending.reason == "The reply failed 6 times in a row: it broke."


def test_retry_after_is_honoured():
    rig = started()
    rig.fail(retry_after=20)
    rig.wait(19.9)
    assert rig.attempt.number == 1
    rig.wait(0.2)
    assert rig.attempt.number == 2


def test_finished_results_survive_when_recovery_gives_up():
    rig = started(budget=Budget(crashes=1))
    rig.plan("first", "second")
    rig.report("first", output=1)
    rig.report("second", output=2)
    rig.crash()
    assert rig.outcome == "failed"
    rig.send("And now?")
    assert [part.get("output") for part in rig.core.state.history()[1]["parts"] if "toolCallId" in part] == [1, 2]
    assert rig.attempt.history == rig.core.state.transcript.bodies()


def test_a_stall_is_recovered_like_a_crash():
    rig = started("one ")
    rig.wait(119)
    rig.say("two ")
    rig.wait(119)
    assert rig.attempt.number == 1
    stalled = rig.attempt.attempt
    rig.wait(2)
    assert [cancel.attempt for cancel in rig.all(c.CancelAttempt)] == [stalled]
    rig.tell(e.Produced, stalled, ["too late"])
    rig.finish(" three.")
    assert rig.text == "one two three."


def test_a_provider_that_never_speaks_ends_the_turn():
    rig = started()
    rig.wait(3600)
    assert "nothing arrived for 120 seconds" in rig.turn.run.ending.reason
    assert len(rig.all(c.TurnEnded)) == 1


def test_a_running_tool_suspends_the_watchdog():
    rig = started()
    rig.plan("slow")
    rig.wait(3600)
    rig.report("slow")
    assert (rig.all(c.TurnRecovering), len(rig.all(c.RunTool)), rig.attempt.action) == ([], 1, "step")


def test_waiting_for_a_person_costs_no_budget():
    rig = started(budget=Budget(interruptions=1))
    rig.plan(Call("c", "charge", "{}", approval="needed"))
    for _ in range(3):
        rig.wait(3600)
        rig.crash()
    rig.ask(i.Respond, [i.Answer("c", True)])
    rig.report("charge")
    rig.finish("Done.")
    assert rig.outcome == "completed"


def test_the_model_is_not_called_until_a_result_is_stored():
    """A write that fails is retried by the adapter, so the core only has to wait for it."""
    rig = started()
    rig.plan("charge")
    commands = rig.core.handle(e.ToolEnded(rig.now, rig.all(c.RunTool)[0].key, i.Report("ok")))
    commands += rig.core.handle(e.Tick(rig.now + 600))
    assert not any(isinstance(command, c.StartAttempt | c.RunTool) for command in commands)
    released = rig.core.handle(e.Committed(rig.now + 600, rig.core.head))
    assert [type(command) for command in released] == [c.StartAttempt]


class TestOnRecovery:
    def choose(self, rig, **choice):
        rig.crash()
        rig.tell(e.RecoveryChosen, rig.all(c.AskRecovery)[-1].question, **choice)

    @pytest.mark.parametrize(("stored", "action"), [(True, "retry"), (False, "continue")])
    def test_it_overrides_the_stored_policy(self, stored, action):
        rig = started("one ", asks_on_recovery=True, persist=stored)
        self.choose(rig, persist=not stored)
        assert rig.attempt.action == action

    def test_it_cannot_drop_a_settled_tool(self):
        rig = with_a_settled_tool(asks_on_recovery=True)
        self.choose(rig, persist=False, resume=False)
        assert (rig.outcome, rig.parts[1]["output"], rig.attempt.number) == ("failed", 7, 2)

    def test_one_that_never_answers_is_passed_over(self):
        rig = started("one ", asks_on_recovery=True)
        rig.crash()
        assert rig.attempt.number == 1
        rig.wait(31)
        assert rig.attempt.action == "continue"


def test_signs_of_life_with_no_output_count_only_up_to_a_cap():
    rig = started("Start")
    first = rig.attempt.attempt
    began = rig.now
    while rig.attempt.attempt == first:
        rig.tell(e.KeptAlive, first)
        rig.wait(60)
    assert 1800 <= rig.now - began <= 1800 + 180
