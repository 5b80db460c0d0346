"""Metrics, logs and settings of a real server."""

import json
import signal

from tests.nodes.cluster import Cluster, hear, metric, say, start
from tests.support.server import until
from tests.support.tab import Tab


def test_metrics_count_turns_recoveries_unknown_outcomes_commits_and_viewers(tmp_path):
    with Cluster(f"sqlite:///{tmp_path}/store.db", tmp_path) as cluster:
        node = cluster.node()
        start(node, "work", "tool")
        until(lambda: cluster.notes("effects", "tool"))
        with Tab(node, "count", "c") as tab:
            tab.ask("go")
            hear(tab, node)
            node.restart()
        with Tab(node, "count", "c") as tab:
            hear(tab.probe(), node)
            assert metric(node, "viewers") == 1
            node.http.post("/api/count/chat/c/stop").raise_for_status()
        until(lambda: metric(node, "viewers") == 0)
        until(lambda: metric(node, "turns_total", agent="work", outcome="completed") == 1)
        assert metric(node, "turns_total", agent="count", outcome="stopped") == 1
        assert metric(node, "recoveries_total") == metric(node, "recoveries_total", agent="count", kind="prefill") == 1
        assert metric(node, "interruptions_total", cause="crash") == 2
        assert metric(node, "unknown_tool_outcomes_total", agent="work", tool="first") == 1
        assert metric(node, "commit_seconds_count") >= metric(node, "viewer_lag_seconds_count") > 0


def test_logs_are_json_lines_that_name_the_turn_and_hold_no_text_or_key(postgres, tmp_path):
    url = postgres.create_database().replace("postgres@", "postgres:secret-password@")
    with Cluster(url, tmp_path) as cluster:
        node = cluster.node()
        node.http.headers["authorization"] = "Bearer secret-key"
        say(node, "echo", "fine", "a secret message")
        start(node, "echo", "c", "raise a secret")
        until(lambda: "turn interrupted" in node.log)
        node.http.post("/api/echo/chat?token=secret-key", content=b'{"messages": "secret"')
        postgres.restart()
        until(lambda: "connected again" in node.log)
        assert node.kill(signal.SIGTERM) == 0
        assert "secret" not in node.log.lower()
        lines = [json.loads(line) for line in node.log.splitlines() if not line.startswith("Perdure is serving")]
        failure = next(line for line in lines if line["event"] == "attempt failed")
        assert failure["turn"] == cluster.stored("echo", "turn")[0]
    assert (failure["level"], failure["conversation"], failure["error"]) == ("error", "c", "RuntimeError")
    assert "in echo" in failure["traceback"]


def test_settings_come_from_the_environment(tmp_path):
    env = {"PERDURE_LOG_FORMAT": "text", "PERDURE_LOG_LEVEL": "debug", "PERDURE_MAX_CONNECTIONS": "1"}
    with Cluster(f"sqlite:///{tmp_path}/store.db", tmp_path) as cluster:
        node = cluster.node(env=env)
        with Tab(node, "echo", "c") as tab:
            tab.done(tab.ask("a"))
            assert node.http.get("/api/echo/chat/c/stream").status_code == 503
        until(lambda: "DEBUG turn ended agent='echo'" in node.log)
