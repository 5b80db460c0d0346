"""Under `perdure serve`, the app's own code runs on asyncio."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from tests.adapters.scenes import results
from tests.support.ports import free_port
from tests.support.server import ROOT, Server, until
from tests.support.tab import Tab

APP = "tests.adapters.trio_server.ordinary"


@contextmanager
def serving(postgres, store="sqlite://", frameworks="", **settings):
    url = postgres.create_database()
    postgres.sql(url, "CREATE TABLE notes (what text)")
    env = {"TEST_DATABASE": url, "TEST_FRAMEWORKS": frameworks}
    with Server(f"{APP}:agents", store, env=env, **settings) as server:
        server.notes = lambda: postgres.sql(url, "SELECT what FROM notes").splitlines()
        yield server


@pytest.fixture(scope="module", params=["one process", "workers"])
def server(request, postgres):
    settings = {"store": postgres.create_database(), "workers": 2} if request.param == "workers" else {}
    with serving(postgres, frameworks="yes", **settings) as server:
        until(lambda: server.notes().count("opened") == settings.get("workers", 1), "the lifespans", timeout=100)
        yield server


def answer(server, agent, text):
    with Tab(server, agent, text) as tab:
        assert tab.done(tab.ask(text))["outcome"] == "completed"
        return tab.text


def output(server, tool):
    answer(server, "tools", tool)
    return results(server.messages("tools", tool)[-1])[0]


def test_a_tool_and_the_hooks_use_the_lifespans_pools(server):
    assert output(server, "query") == [1, 2]
    until(lambda: "query completed for ada" in server.notes())


def test_tasks_threads_subprocesses_and_timeouts_work(server):
    assert output(server, "standard_library") == ["thread", "sleep", "child", "timeout"]


def test_a_model_uses_asyncio(server):
    assert answer(server, "model", "hi") == "From the database."


@pytest.mark.parametrize("framework", ["pydantic_ai", "langgraph"])
def test_a_framework_runs_with_its_tools(server, framework):
    assert answer(server, framework, "hi") == "It is 7."


def test_a_tool_runs_another_agent(server):
    assert output(server, "delegate") == "From within."


def test_each_producers_context_variables_reach_its_own_tools(server):
    with ExitStack() as stack:
        tabs = {name: stack.enter_context(Tab(server, "producer", name)) for name in ("ada", "bo", "cy")}
        requests = {name: tab.ask(name) for name, tab in tabs.items()}
        for name, tab in tabs.items():
            tab.done(requests[name])
            assert tab.text == name


def test_a_stop_rolls_a_transaction_back_and_frees_its_connection(server):
    with Tab(server, "tools", "stopped") as tab:
        request = tab.ask("transaction")
        until(lambda: "began" in server.notes())
        tab.send("chat_request_cancel", id=request)
        tab.done(request)
    until(lambda: "cleaned up" in server.notes())
    assert "uncommitted" not in server.notes()
    assert output(server, "query") == [1, 2], "the engine has only one connection"


def test_a_task_that_exits_fails_only_its_call(server):
    assert output(server, "exits") == "The tool failed with SystemExit."


def test_trio_code_is_told_of_the_option_and_harms_nothing(server):
    assert "--loop trio" in output(server, "on_trio")
    assert server.http.get("/healthz").status_code == 200


def test_trio_code_runs_with_the_option():
    with Server(f"{APP}:trio_agent", "sqlite://", env={"TEST_DATABASE": ""}, loop="trio") as server:
        assert output(server, "on_trio") == "slept"
        assert "needs asyncio" in output(server, "standard_library")


def test_busy_and_stuck_tools_hold_up_neither_the_server_nor_its_shutdown_and_the_lifespan_closes_last(postgres):
    with serving(postgres, grace=0.1) as server, ExitStack() as stack:
        for tool in ("blocks", "spins", "transaction"):
            stack.enter_context(Tab(server, "tools", tool)).ask(tool)
        until(lambda: {"spinning", "began"} <= set(server.notes()))
        assert answer(server, "model", "hi") == "From the database."
        assert server.kill(signal.SIGTERM) == 0
        assert server.notes()[-2:] == ["cleaned up", "closed"]
        assert server.notes().count("opened") == 1, "the agents share it"
        assert "Traceback" not in server.log


def start(target, database):
    command = [sys.executable, "-m", "perdure.adapters", "serve", target, "--store", "sqlite://", "--port", "0"]
    env = os.environ | {"TEST_DATABASE": database}
    return subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_a_lifespan_that_fails_stops_the_server_with_its_own_error():
    with start(f"{APP}:agents", f"postgresql://127.0.0.1:{free_port()}/none") as process:
        printed, _ = process.communicate(timeout=60)
    assert process.returncode == 1
    assert printed.splitlines()[-1].startswith("ConnectionRefusedError")


def test_a_signal_ends_a_lifespan_that_hangs():
    with start(f"{APP}:hanging", "") as process:
        try:
            assert process.stdout.readline() == "opening\n"
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
        finally:
            process.kill()
