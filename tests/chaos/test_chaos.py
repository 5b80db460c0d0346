"""A short run of the chaos command, and that its audit notices what it is there for."""

import pytest

from tests.chaos.audit import (
    STEP_TOKENS,
    HookRun,
    Token,
    Viewing,
    Withdrawal,
    count_repeats,
    count_tokens,
    count_wrong_keys,
    faulty_viewings,
    is_p99,
    percentile,
    unreported,
)
from tests.chaos.errand_audit import count_differences
from tests.chaos.errands import KINDS
from tests.chaos.run import run
from tests.chaos.stored import Stored

REPLY = [Token("order", step, place, 1, 0) for step in range(2) for place in range(STEP_TOKENS)]
DRAFT = [token._replace(pid=2) for token in REPLY[:STEP_TOKENS]]
UNSTORED = Token("order", 1, 0, 2, 0)


@pytest.mark.usefixtures("postgres")
def test_one_fault_of_each_kind_loses_repeats_and_strands_nothing():
    report = run(conversations=5, errands=len(KINDS), faults=4, lease=1.0, checkpoint_turns=1)
    assert {check: count for check, count in report.failures.items() if count} == {}
    assert len(report.counts["faults"]) == 4
    assert report.counts["interruptions"]
    assert set(report.counts["errands"]) == set(KINDS)
    assert report.counts["errand totals"]["exactly-once rows"] > 0
    assert report.counts["totals"]["conversations that load from a checkpoint"] > 0
    assert report.counts["totals"]["tokens seen"] >= report.counts["totals"]["tokens stored"] > 0


@pytest.mark.parametrize(
    ("stored", "seen", "ended", "expected"),
    [
        pytest.param(REPLY, REPLY[:9], False, (0, 0), id="a viewer that was cut off"),
        pytest.param(REPLY, REPLY[:-1], True, (1, 0), id="an end that came early"),
        pytest.param(REPLY, [], True, (1, 0), id="an end with no token before it"),
        pytest.param(REPLY, REPLY[:3] + REPLY[4:9], False, (1, 0), id="a gap"),
        pytest.param(REPLY, [REPLY[1], REPLY[0]], False, (1, 0), id="out of order"),
        pytest.param(REPLY, [REPLY[0]._replace(pid=2)], False, (1, 0), id="shown and never stored"),
        pytest.param(REPLY, REPLY[:3] + REPLY[2:9], False, (0, 1), id="shown twice"),
        pytest.param(REPLY[1:], [], False, (1, 0), id="missing from the store"),
        pytest.param([*REPLY, REPLY[-1]._replace(pid=2)], [], False, (0, 1), id="stored twice"),
    ],
)
def test_the_audit_counts_lost_and_duplicated_tokens(stored, seen, ended, expected):
    assert count_tokens({"order": stored}, {}, [Viewing(seen, [], ended)]) == expected


@pytest.mark.parametrize(
    ("viewing", "lost"),
    [
        pytest.param(Viewing(DRAFT[:9]), 0, id="cut off before the withdrawal"),
        pytest.param(Viewing(REPLY, ended=True, before_resets=[DRAFT]), 0, id="told to take it back"),
        pytest.param(Viewing([*DRAFT, UNSTORED]), 1, id="a token beyond the draft"),
        pytest.param(Viewing(REPLY, ended=True, before_resets=[[*DRAFT, UNSTORED]]), 1, id="and then taken back"),
        pytest.param(Viewing(DRAFT[:3] + DRAFT[4:9]), 1, id="a gap in the draft"),
        pytest.param(Viewing(DRAFT + REPLY[:2]), 2, id="the replacement after the draft, with no reset"),
        pytest.param(Viewing(DRAFT + REPLY[STEP_TOKENS:], ended=True), STEP_TOKENS, id="an end with the draft"),
    ],
)
def test_the_audit_allows_only_what_was_stored_and_then_visibly_withdrawn(viewing, lost):
    withdrawals = {"order": [Withdrawal(DRAFT, in_a_call=True)]}
    assert count_tokens({"order": REPLY}, withdrawals, [viewing]) == (lost, 0)


def test_the_audit_allows_no_reset_that_the_log_does_not_have():
    assert count_tokens({"order": REPLY}, {}, [Viewing(REPLY, ended=True, before_resets=[REPLY[:4]])]) == (4, 0)


def test_a_faulty_viewing_is_printed_with_its_tokens_and_its_turn():
    stored = Stored(replies={"order": REPLY}, timelines={"order": ["7 a row"]})
    [account] = faulty_viewings(stored, [Viewing(REPLY[:9]), Viewing(REPLY[:3] + REPLY[4:9], link="SSE")])
    assert account.split("\n  ") == [
        "SSE viewing of order, cut",
        "shown: step 0 tokens 0-2 by 1/0, step 0 tokens 4-8 by 1/0",
        "stored: step 0 tokens 0-24 by 1/0, step 1 tokens 0-24 by 1/0",
        "7 a row",
    ]


def test_the_audit_counts_repeated_effects():
    assert count_repeats(["a", "b", "a"]) == 1


def test_the_audit_counts_a_missing_row_a_second_one_and_one_with_no_call():
    assert count_differences({"a", "b", "c"}, ["a", "b", "b", "d"]) == 3


def test_the_audit_finds_turns_whose_hook_never_returned():
    runs = [HookRun("began", "whole", "1"), HookRun("returned", "whole", "1"), HookRun("began", "cut", "2")]
    assert unreported(["whole", "cut", "missed"], runs) == {"cut", "missed"}


@pytest.mark.parametrize(
    ("turn", "key", "expected"),
    [
        pytest.param("a", "1", 0, id="the same key again"),
        pytest.param("b", "2", 0, id="another turn with another key"),
        pytest.param("a", "2", 1, id="a key that changed"),
        pytest.param("b", "1", 1, id="a key that two turns share"),
    ],
)
def test_the_audit_counts_wrong_hook_keys(turn, key, expected):
    assert count_wrong_keys([HookRun("began", "a", "1"), HookRun("began", turn, key)]) == expected


def test_a_p99_that_is_wrong_or_missing_is_noticed_whatever_its_value():
    gaps = list(range(160, 0, -1))
    assert [figure for figure in (None, *gaps) if is_p99(figure, gaps)] == [percentile(gaps, 99)] == [159]
    assert not is_p99(None, [])
