"""`--workers 1` on SQLite: the spare, and the code that a replacement runs."""

import os
import signal
from pathlib import Path

import pytest

from tests.support.server import Server, until
from tests.support.tab import Tab

APP = """
import os
from contextlib import asynccontextmanager
from pathlib import Path

from perdure.adapters import Agent
from perdure.adapters.models import Pause, ScriptedModel

HERE = Path(__file__).parent
WORD = (HERE / "word").read_text()


class Model(ScriptedModel):
    def warm(self):
        (HERE / f"warm-{os.getpid()}").touch()


@asynccontextmanager
async def lifespan():
    (HERE / f"open-{os.getpid()}").touch()
    yield


def script(request):
    if request.user_text == "who":
        return f"{os.getpid()} {WORD} first-code"
    return ["One ", "two." if request.prefix else Pause(3600)]


agent = Agent("app", model=Model(script), lifespan=lifespan)
"""


def who(server):
    with Tab(server, "app", os.urandom(4).hex()) as tab:
        tab.done(tab.ask("who"))
    pid, *rest = tab.text.split()
    return int(pid), *rest


def has_done(folder, what):
    return {int(path.name.partition("-")[2]) for path in folder.glob(f"{what}-*")}


def waiting_spare(folder):
    [spare] = until(lambda: has_done(folder, "warm") - has_done(folder, "open"), "a spare")
    until(lambda: "futex" in Path(f"/proc/{spare}/wchan").read_text(), "it to wait")
    return spare


@pytest.fixture
def server(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "word").write_text("first-word")
    with Server(f"{tmp_path}/app.py:agent", f"sqlite:///{tmp_path}/chat.db", workers=1) as server:
        yield server


def test_the_spare_opens_no_lifespan_until_it_takes_over_a_killed_workers_turn_and_port(server, tmp_path):
    worker, *_ = who(server)
    spare = waiting_spare(tmp_path)
    assert "perdure_store_up 1.0" in server.http.get("/metrics").text
    with Tab(server, "app", "c") as tab:
        tab.ask("count")
        tab.until(lambda _: tab.text)
        os.kill(worker, signal.SIGKILL)
    assert who(server)[0] == spare  # with no retry
    until(
        lambda: server.messages("app", "c", headers={"connection": "close"})[-1]["parts"][-1].get("text") == "One two.",
        "the turn to finish",
    )
    assert server.kill(signal.SIGTERM) == 0
    assert not any(Path(f"/proc/{pid}").exists() for pid in has_done(tmp_path, "warm"))


def test_a_replacement_runs_the_code_that_is_on_disk(server, tmp_path):
    worker, *_ = who(server)
    waiting_spare(tmp_path)
    (tmp_path / "app.py").write_text(APP.replace("first-code", "second-code"))
    os.kill(worker, signal.SIGKILL)
    assert who(server)[2] == "second-code"


def test_the_replacement_of_a_stopped_worker_reads_its_files_again(server, tmp_path):
    worker, *_ = who(server)
    waiting_spare(tmp_path)
    (tmp_path / "word").write_text("second-word")
    os.kill(worker, signal.SIGTERM)
    until(lambda: "worker died" in server.log)
    assert who(server)[1] == "second-word"


def test_a_spare_that_is_killed_is_replaced(server, tmp_path):
    worker, *_ = who(server)
    spare = waiting_spare(tmp_path)
    os.kill(spare, signal.SIGKILL)
    until(lambda: has_done(tmp_path, "warm") - {worker, spare}, "another spare")
    assert who(server)[0] == worker
