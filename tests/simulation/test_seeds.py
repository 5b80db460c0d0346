import os
import subprocess
import sys
from collections import Counter
from itertools import count, islice
from pathlib import Path

import pytest

from tests.simulation.oracles.tape import Violation
from tests.simulation.planted import BUGS
from tests.simulation.seeds import scenario_of, simulate

ROOT = Path(__file__).parents[2]
LEAST_SEEDS = 300
MOST_SEEDS = 1500
WORTH_SEEING = (
    *(f"recovery: continue {how}" for how in ("prefill", "anchor", "reattach", "by restart")),
    *(f"interruption: {cause}" for cause in ("crash", "handover", "error", "stall", "misfit", "refusal")),
    *(f"turn: {end}" for end in ("completed", "stopped", "failed", "skipped", "waited for a person")),
    *(f"call: {kind}" for kind in ("ok", "error", "unknown", "denied", "not-run", "late ok")),
    *(f"input: {kind}" for kind in ("forge", "resend", "edit", "regenerate", "set", "clear", "repeat", "import")),
    *(f"input: {answer}" for answer in ("busy", "full", "again")),
    *(f"hook: {end}" for end in ("delivered", "run again", "given up")),
    *(f"newer: {what}" for what in ("input refused", "record in a turn", "record outside a turn")),
    *(f"recall: {what}" for what in ("by marks", "all of the past")),
    "deploy: response finished in the grace",
    "deploy: turn went on in another vocabulary",
    "recovery: retry by restart",
    "reply: text withdrawn",
    "node: fenced",
    *(f"child: {kind} run at depth {depth}" for kind in ("errand", "approved errand") for depth in (1, 2)),
    *(f"inner step: {fate}" for fate in ("run", "skipped")),
    *(f"stop: met a commit that {fate}" for fate in ("stands", "was prevented")),
    "call: left to the outside",
    "input: later",
    "request: summary completed",
    "history: branch rejoined",
    "store: chunks expired",
    "store: chunks packed",
    "stream: opened by a send",
    "store: posted input taken",
    "stream: resumed from a cursor",
    "tool: reconciled",
    "tool: run again",
    "tool: thread lingered",
)


def test_the_guarantees_hold_under_faults_and_the_runs_are_not_vacuous():
    counts = Counter()
    for seed in range(MOST_SEEDS):
        if seed >= LEAST_SEEDS and all(counts[name] for name in WORTH_SEEING):
            break
        try:
            counts.update(simulate(seed))
        except Exception as error:
            error.add_note(f"replay it with: python -m tests.simulation --seed {seed}")
            raise
    assert [name for name in WORTH_SEEING if not counts[name]] == []


def test_a_seed_replays_as_the_same_transcript():
    def replay(hash_seed):
        command = [sys.executable, "-m", "tests.simulation", "--seed", "7"]
        return subprocess.check_output(command, cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": hash_seed})

    transcript = replay("1")
    assert b'"is":"ended"' in transcript
    assert replay("2") == transcript


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught_by_the_guarantee_that_it_breaks(bug, monkeypatch):
    guarantee, plant, shows_in = BUGS[bug]
    plant(monkeypatch)
    misses = Counter()
    for seed in islice((seed for seed in count() if shows_in(scenario_of(seed))), 300):
        try:
            simulate(seed)
        except Violation as violation:
            if violation.guarantee == guarantee:
                print(f"{bug}: seed {seed}: {violation}")
                return
            misses[f"guarantee {violation.guarantee}"] += 1
        except Exception as error:  # no guarantee can take credit for that, and the plant itself may be at fault
            misses[repr(error)] += 1
    pytest.fail(f"no seed caught {bug}; they ended with {misses.most_common(3)}")
