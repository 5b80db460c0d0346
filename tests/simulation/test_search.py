import pytest

from tests.simulation.oracles.tape import Violation
from tests.simulation.planted import BUGS
from tests.simulation.search import search


@pytest.mark.parametrize(("crashes", "joins", "limit"), [(0, 1, 1), (1, 0, None), (2, 0, 1)])
def test_the_guarantees_hold_in_every_interleaving(crashes, joins, limit):
    figures = search(crashes, joins, limit)
    assert figures.endings > 10
    assert figures.transitions >= figures.states > 1000


@pytest.mark.parametrize(
    "bug",
    [
        "send_before_commit",
        "tool_start_before_commit",
        "rerun_of_a_cut_call",
        "fresh_idempotency_key",
        "give_up_at_every_crash",
    ],
)
def test_the_search_finds_a_planted_bug(bug, monkeypatch):
    guarantee, plant, _ = BUGS[bug]
    plant(monkeypatch)
    with pytest.raises(Violation, match=f"guarantee {guarantee}"):
        search(crashes=1, joins=0)
