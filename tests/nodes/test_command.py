"""`perdure serve`: workers, and the stores that it refuses."""

import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import trio

from perdure.adapters.inspection import report
from tests.nodes.cluster import TARGET, Cluster, metric, say, start, texts, writers
from tests.storage.test_pgbouncer import pgbouncer
from tests.support.server import ROOT, Server, until
from tests.support.tab import Tab


def refusal(url, *options):
    command = [sys.executable, "-m", "perdure.adapters", "serve", TARGET, "--port=0", "--store", url, *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert done.returncode in (1, 2)
    assert "Traceback" not in done.stderr
    assert "serving" not in done.stdout
    return done.stderr


def workers_of(server):
    listing = subprocess.run(["ps", "-A", "-o", "pid=,ppid="], capture_output=True, text=True, check=True).stdout
    return {int(pid) for pid, parent in map(str.split, listing.splitlines()) if int(parent) == server.process.pid}


def serving(cluster, postgres, count):
    """Wait until this many workers are nodes."""
    asked = "SELECT count(*) FROM pg_locks l JOIN pg_database d ON d.oid = l.database AND datname = current_database() "
    asked += "WHERE locktype = 'advisory' AND mode = 'ExclusiveLock' AND objsubid = 1"
    until(lambda: postgres.sql(cluster.url, asked) == str(count), f"{count} nodes")


def test_a_killed_worker_is_replaced_its_turn_goes_on_and_metrics_sum_all_workers(cluster, postgres):
    server = cluster.node(workers=2)
    serving(cluster, postgres, 2)
    server.http.headers["connection"] = "close"
    for number in range(10):
        say(server, "echo", f"c{number}", "a")
    start(server, "count")
    with Tab(server, "count", "c") as tab:
        tab.probe().until(lambda _: tab.text)
    owner, before = int(writers(tab.text)[0]), workers_of(server)
    assert owner in before
    os.kill(owner, signal.SIGKILL)
    until(lambda: len(workers_of(server) - {owner}) == 3, "a new spare")
    cluster.go()
    assert cluster.ended("count") == ["completed"]
    assert len(writers(texts(server, "count")[1])) == 2
    until(lambda: metric(server, "turns_total", outcome="completed") == 11)
    serving(cluster, postgres, 2)
    assert server.kill(signal.SIGTERM) == 0
    serving(cluster, postgres, 0)


def test_a_worker_that_dies_while_postgres_is_down_does_not_stop_the_others(cluster, postgres):
    server = cluster.node(workers=2)
    serving(cluster, postgres, 2)
    until(lambda: postgres.sql(cluster.url, "SELECT count(*) FROM perdure.nodes") == "2")
    say(server, "echo", "c", "a")
    postgres.stop()
    try:
        os.kill(min(workers_of(server)), signal.SIGKILL)
        until(lambda: server.log.count("worker died") >= 2, "its replacement to give up")
    finally:
        postgres.start()
    serving(cluster, postgres, 2)
    server.kill()
    serving(cluster, postgres, 0)  # workers do not outlive their supervisor


def test_a_supervisor_outlives_a_child_that_is_no_worker(cluster):
    """As a container's first process it inherits orphans. Here the shell that it replaces leaves it one."""
    server = Server(TARGET, cluster.url, workers=2)
    server._command = ["sh", "-c", 'sleep 0.1 & exec "$@"', "sh", *server._command]
    with server:
        until(lambda: "is serving" in server.log or server.process.poll() is not None)
        assert say(server, "echo", "c", "a") == "A"
        until(lambda: len(workers_of(server)) == 3, "two workers and a spare")
        assert server.kill(signal.SIGTERM) == 0
        assert server.log.count("is serving") == 1


def test_counters_start_at_zero_and_inspect_finds_a_turn_by_its_request(tmp_path):
    with Cluster(f"sqlite:///{tmp_path}/store.db", tmp_path) as cluster:
        node = cluster.node()
        exposed = node.http.get("/metrics").text
        assert 'perdure_unknown_tool_outcomes_total{agent="work",tool="first"} 0.0' in exposed
        assert 'perdure_turns_total{agent="echo",outcome="failed"} 0.0' in exposed
        with Tab(node, "echo", "c") as tab:
            tab.done(tab.ask("a"))
            tab.done(request := tab.ask("b"))
        shown = []
        trio.run(report, cluster.url, "echo", "c", request, False, shown.append)
        assert [line for line in shown if line.startswith("turn")] == [f"turn {cluster.stored('echo', 'turn')[-1]}"]


def test_a_second_process_on_one_sqlite_file_and_a_newer_file_are_refused(tmp_path):
    with Cluster(f"sqlite:///{tmp_path}/store.db", tmp_path) as cluster:
        node = cluster.node()
        assert "in use by another Perdure process" in refusal(cluster.url)
        assert "--workers needs --store postgresql" in refusal(cluster.url, "--workers=2")
        assert say(node, "echo", "c", "a") == "A"
    with closing(sqlite3.connect(tmp_path / "store.db")) as database:
        database.executescript("PRAGMA user_version = 99; UPDATE compatibility SET oldest = 99")
    assert "version 99" in refusal(cluster.url)


def test_a_newer_postgres_store_is_refused_by_every_worker(cluster, postgres):
    cluster.node().kill()
    postgres.sql(
        cluster.url,
        "INSERT INTO perdure.migrations (version) VALUES (99); UPDATE perdure.compatibility SET oldest = 99",
    )
    assert "version 99" in refusal(cluster.url, "--workers=2")


def test_pgbouncer_in_transaction_mode_is_refused(postgres):
    with pgbouncer(postgres, "transaction") as url:
        assert "pool_mode = session" in refusal(url)
