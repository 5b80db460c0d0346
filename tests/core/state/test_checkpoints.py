"""A conversation that is loaded from a checkpoint behaves like one that was loaded whole."""

from functools import partial

import pytest

from perdure.core import commands as c
from perdure.core import events as e
from perdure.core import inputs as i
from perdure.core import needs
from perdure.core.log import Recall, Row
from perdure.core.prompt import text_of
from perdure.core.state.fold import PastIsMissing
from perdure.core.state.pages import Page
from perdure.core.state.records import Call
from perdure.core.text import loads
from perdure.core.wire.checks import text_message
from tests.core.rig import Rig


def chat_of(turns, rig=None):
    """A rig that has just been loaded again, after that many turns."""
    rig = rig or Rig(checkpoint_turns=4)
    for number in range(turns):
        rig.send(f"q{number}")
        rig.finish(f"a{number}")
    rig.crash()
    rig.commands.clear()
    return rig


def exchanges(*numbers):
    return [f"{role}{number}" for number in numbers for role in "qa"]


def history(rig):
    rig.meet(needs.branch)
    return rig.history


def read_whole_past(rig):
    return any(recall.spans is None for recall in rig.all(Recall))


def test_a_load_is_as_long_after_400_turns_as_after_40():
    short = chat_of(41)
    long = chat_of(401)
    assert len(long.core.state.transcript.in_memory) == len(short.core.state.transcript.in_memory) == 2
    assert len(long.core.state.transcript) == 802


def test_the_latest_turn_stays_in_the_load_so_that_a_client_can_resume_it():
    rig = chat_of(8)
    assert rig.base
    assert rig.core.resumable() == "request7"


def test_one_large_message_brings_the_next_checkpoint_forward():
    rig = Rig(checkpoint_bytes=10_000)
    rig.send("short")
    rig.finish("x" * 20_000)
    assert chat_of(1, rig).base


def test_a_new_message_is_answered_from_the_whole_history_without_reading_all_of_the_past():
    rig = chat_of(10)
    rig.send("new")
    assert [text_of(loads(body)) for body in rig.attempt.history] == [*exchanges(*range(10)), "new"]
    assert not read_whole_past(rig)


def test_a_page_recalls_only_its_own_messages():
    rig = chat_of(41)
    page = Page(before="q10", limit=4)
    rig.meet(partial(needs.page, wanted=page))
    assert [text_of(loads(body)) for body in page.read(rig.core.state)] == exchanges(8, 9)
    assert len(rig.core.state.transcript.in_memory) == 2 + 1 + 4


def test_a_page_before_a_message_that_is_not_there_is_an_error():
    rig = chat_of(10)
    with pytest.raises(LookupError, match="nowhere"):
        rig.meet(partial(needs.page, wanted=Page(before="nowhere")))


@pytest.mark.parametrize(("request_id", "message_id"), [("request1", "other"), ("other", "q1")])
def test_an_old_request_or_message_sent_again_starts_nothing(request_id, message_id):
    rig = chat_of(10)
    receipt = rig.ask(i.Submit, request_id, text_message(message_id, "q1"))
    assert receipt.request == "request1"
    assert rig.all(c.StartAttempt) == []


def test_an_edit_behind_the_checkpoint_starts_a_branch_that_later_loads_keep():
    rig = chat_of(10)
    rig.ask(i.Submit, "edit", text_message("q2", "changed"))
    rig.finish("again")
    for number in range(20, 26):
        rig.send(f"q{number}")
        rig.finish(f"a{number}")
    rig.crash()
    assert history(rig) == [*exchanges(0, 1), "changed", "again", *exchanges(*range(20, 26))]
    rig.meet(needs.everything)
    transcript = rig.core.state.transcript
    assert [text_of(loads(body)) for body in transcript.archive()] == exchanges(*range(2, 10))
    versions = [message.place for message in transcript.in_memory.values() if message.place.id == "q2"]
    assert [place.parent for place in versions] == [3, 3]


def test_a_stop_does_not_overtake_a_send_that_waits_for_a_recall():
    rig = chat_of(10)
    [recall] = rig.core.handle(e.Asked(rig.now, i.Submit("turn", "new", text_message("new", "new"))))
    assert rig.core.handle(e.Asked(rig.now, i.Stop("stop", "new"))) == []
    rig.recall(recall)
    assert rig.outcome == "stopped"


def test_a_result_that_comes_for_a_turn_behind_the_checkpoint_is_recorded():
    rig = Rig(checkpoint_turns=2)
    rig.send("pay")
    rig.plan("charge")
    key = rig.all(c.RunTool)[-1].key
    rig.ask(i.Stop)
    chat_of(5, rig)
    rig.ask(i.LateResult, key, i.Report("ok", "paid"))
    rig.crash()
    rig.meet(needs.everything)
    assert rig.core.state.turns[key.turn].ledger.entries[key].late.output == "paid"


def test_a_tool_with_an_unknown_outcome_stays_barred_across_a_checkpoint():
    rig = Rig(checkpoint_turns=1)
    rig.send("pay")
    rig.plan("charge")
    rig.crash()
    rig.finish("I do not know.")
    rig.ask(i.Submit, "again", regenerate_after="pay")
    rig.crash()
    assert rig.base
    rig.commands.clear()
    assert list(rig.core.state.barred) == ["charge"]


def test_a_call_id_from_behind_the_checkpoint_is_not_used_again():
    rig = Rig(checkpoint_turns=2)
    rig.send("first")
    rig.plan("look")
    rig.report("look")
    rig.finish("Done.")
    chat_of(5, rig)
    rig.send("second")
    rig.plan("look")
    assert rig.all(c.RunTool)[-1].call.id != "look"


def test_a_long_import_is_checkpointed_and_read_by_range():
    rig = Rig(checkpoint_bytes=1000)
    rig.ask(i.Import, [text_message(f"m{number}", f"m{number}") for number in range(1000)])
    rig.crash()
    assert rig.core.state.transcript.in_memory == {}
    assert rig.core.state.status == "idle"
    assert history(rig) == [f"m{number}" for number in range(1000)]


def test_a_clear_leaves_nothing_to_recall():
    rig = chat_of(10)
    rig.ask(i.Clear)
    rig.crash()
    assert rig.marks == {}
    assert needs.everything(rig.core.state) is None
    assert history(chat_of(6, rig)) == exchanges(*range(6))


@pytest.mark.parametrize("need", [needs.branch, needs.everything])
def test_a_past_that_the_store_has_lost_is_an_error_and_not_a_shorter_history(need):
    rig = chat_of(10)
    with pytest.raises(PastIsMissing):
        rig.tell(e.Recalled, need(rig.core.state), [])


def test_a_checkpoint_of_a_newer_version_is_not_built_on():
    rig = chat_of(5)
    rig.rows = [row._replace(body=row.body.replace(b'"version":1', b'"version":2')) for row in rig.rows]
    base = rig.base
    rig.crash()
    for number in range(5, 20):
        rig.send(f"q{number}")
        rig.finish(f"a{number}")
    assert rig.base == base
    assert history(rig) == exchanges(*range(20))


def test_a_chat_whose_every_turn_is_left_waiting_gets_checkpoints_too():
    rig = Rig(checkpoint_turns=4)
    for number in range(40):
        rig.send(f"q{number}")
        rig.say(f"a{number}")
        rig.plan(Call(f"call{number}", "refund", "{}", approval="needed"))
        rig.crash()
    assert len(rig.core.state.turns) <= 6
    assert history(rig) == exchanges(*range(40))


def test_a_message_that_a_newer_kind_of_record_brought_is_recalled():
    rig = chat_of(10)
    old = [row._replace(body=row.body.replace(b'"is":"ended"', b'"is":"concluded"')) for row in rig.rows]
    rig.rows = [new if new.seq >= rig.base else changed for new, changed in zip(rig.rows, old, strict=True)]
    rig.crash()
    assert history(rig) == exchanges(*range(10))


def test_a_checkpoint_loads_with_a_refusal_and_carries_a_debt_that_this_version_does_not_know():
    rig = chat_of(1)
    newer = [
        b'{"is":"receipt","input":"newer","refusal":"moonlight"}',
        b'{"is":"owed","id":"later","kind":"send","turn":"","due":9e9,"payload":{"text":"Good morning"}}',
    ]
    rig.rows += [Row(rig.rows[-1].seq + number, True, body) for number, body in enumerate(newer, 1)]
    rig.crash()
    for number in range(1, 10):
        rig.send(f"q{number}")
        rig.finish(f"a{number}")
    rig.crash()
    assert rig.core.state.base
    assert rig.core.state.debts.open["later"].payload == {"text": "Good morning"}
    assert history(rig) == exchanges(*range(10))
