"""`perdure inspect`, beside a running server."""

import json

from click.testing import CliRunner

from perdure.adapters.cli import main
from tests.nodes.cluster import Cluster, hear, say, start
from tests.support.server import until
from tests.support.tab import Tab


def inspect(url, *arguments, status=0):
    result = CliRunner().invoke(main, ["inspect", *arguments], env={"PERDURE_STORE": url}, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def objects(url, *arguments):
    return [json.loads(line) for line in inspect(url, *arguments, "--json").splitlines()]


def test_it_lists_conversations_and_shows_a_turns_attempts_joins_and_tool_calls(store_url, tmp_path):
    with Cluster(store_url, tmp_path) as cluster:
        node = cluster.node()
        start(node, "work", "tool", "private words")
        until(lambda: cluster.notes("effects", "tool"))
        with Tab(node, "count", "c") as tab:
            tab.ask("go")
            hear(tab, node)
            node.restart()
        with Tab(node, "count", "c") as later:
            hear(later.probe(), node)
        cluster.ended("work", "tool")
        cluster.go("tool")
        say(node, "work", "tool", "again")

        listed = [(one["agent"], one["conversation"], one["status"]) for one in objects(store_url)]
        assert listed == [("count", "c", "running"), ("work", "tool", "idle")]
        assert inspect(store_url, "count").split()[1:] == ["running", "count", "c"]

        *_, cut, joined = objects(store_url, "count", "c")
        assert (cut["event"], cut["cause"]) == ("interrupted", "crash")
        assert (joined["event"], joined["action"], joined["join"]) == ("attempt", "continue", "prefill")
        assert joined["kept_chars"] >= len(tab.text)

        turn = objects(store_url, "work", "tool")[0]["turn"]
        assert [(e["event"], e.get("tool"), e.get("result")) for e in objects(store_url, "work", "tool", turn)] == [
            ("submitted", None, None),
            ("began", None, None),
            ("attempt", None, None),
            ("request", None, None),
            ("planned", None, None),
            ("tool started", "first", None),
            ("interrupted", None, None),
            ("tool settled", "first", "unknown"),
            ("tool settled", "second", "not-run"),
            ("attempt", None, None),
            ("request", None, None),
            ("ended", None, None),
        ]
        readable = inspect(store_url, "work", "tool")
        assert readable.startswith(f"turn {turn}\n")
        assert readable.count("\nturn ") == 1
        assert "result='unknown'" in readable
        assert "private" not in readable
        assert "no conversation 'other'" in inspect(store_url, "work", "other", status=1)
        assert "no turn or request 'other'" in inspect(store_url, "work", "tool", "other", status=1)


def test_it_creates_no_store(tmp_path):
    assert "There is no store" in inspect(f"sqlite:///{tmp_path}/absent.db", status=1)
    assert list(tmp_path.iterdir()) == []
