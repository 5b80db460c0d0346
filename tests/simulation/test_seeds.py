from collections import Counter

import pytest

from tests.simulation.planted import BUGS
from tests.simulation.seeds import simulate
from tests.simulation.tape import Violation

SEEDS = range(1000)
WORTH_SEEING = (
    *(f"recovery: continue {how}" for how in ("prefill", "anchor", "reattach", "by restart")),
    *(f"interruption: {cause}" for cause in ("crash", "handover", "error", "stall", "misfit")),
    *(f"turn: {end}" for end in ("completed", "stopped", "failed", "skipped", "waited for a person")),
    *(f"call: {kind}" for kind in ("ok", "error", "unknown", "denied", "not-run", "late ok")),
    *(f"input: {kind}" for kind in ("forge", "resend", "edit", "regenerate", "set", "clear", "busy", "repeat")),
    "recovery: retry by restart",
    "reply: text withdrawn",
    "node: fenced",
    "store: chunks expired",
    "store: input posted",
    "stream: resumed from a cursor",
    "tool: reconciled",
    "tool: run again",
    "tool: thread lingered",
)


def test_the_guarantees_hold_under_faults_and_the_runs_are_not_vacuous():
    counts = Counter()
    for seed in SEEDS:
        try:
            counts.update(simulate(seed))
        except Exception as error:
            error.add_note(f"replay it with: python -m tests.simulation --seed {seed}")
            raise
    assert [name for name in WORTH_SEEING if not counts[name]] == []


def test_a_seed_replays_as_the_same_transcript():
    first, second = [], []
    simulate(7, first.append)
    simulate(7, second.append)
    assert first == second
    assert not any(" object at 0x" in line for line in first)
    assert any('"is":"ended"' in line for line in first)


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught_by_the_guarantee_that_it_breaks(bug, monkeypatch):
    guarantee, plant = BUGS[bug]
    plant(monkeypatch)
    for seed in SEEDS:
        try:
            simulate(seed)
        except Violation as violation:
            if violation.guarantee == guarantee:
                print(f"{bug}: seed {seed}: {violation}")
                return
    pytest.fail(f"no seed caught {bug}")
