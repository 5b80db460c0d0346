"""The research example, on a real server, MCP server and Postgres."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from tests.support.server import ROOT, Server, until
from tests.support.tab import Tab

FACTS = {
    "owls": "Owls hunt at night, and the soft edges of their feathers let them fly without a sound.",
    "bats": "Bats find their way in the dark by listening to the echoes of their own calls.",
    "moths": "Moths rest by day, and many of them drink from flowers that open only after dusk.",
}
QUESTION = "owls, bats and moths"
REPORT = "\n\n".join(f"{topic}: {fact} ({topic}.md)" for topic, fact in FACTS.items())
BLOCKED = "SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = '{}'::regclass"


@pytest.fixture
def url(postgres):
    return postgres.create_database()


@pytest.fixture
def env(url, tmp_path):
    for topic, fact in FACTS.items():
        (tmp_path / f"{topic}.md").write_text(f"# {topic}\n\n{fact}\n")
    return {"DATABASE_URL": url, "RESEARCH_LIBRARY": str(tmp_path), "RESEARCH_MODEL": ""}


@contextmanager
def locked(postgres, url, table):
    """Holds up every write to a table."""
    command = [postgres.binaries / "psql", "-XAtq", url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as psql:
        print(f"BEGIN; LOCK {table} IN SHARE MODE; SELECT 'held';", file=psql.stdin, flush=True)
        assert psql.stdout.readline() == "held\n"
        yield


def opened_once_read(pipe):
    with suppress(OSError):  # nobody reads it yet
        return os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
    return None


def watch(server, condition):
    with Tab(server, "editor", "chat") as tab:
        tab.probe().until(lambda _: condition(tab))


def a_child_speaks(tab):
    return any(chunk.get("preliminary") and chunk["output"]["text"] for chunk in tab.chunks)


def questions(server):
    parts = server.messages("editor", "chat")[-1]["parts"]
    return [part["toolCallId"] for part in parts if part.get("state") == "approval-requested"]


@pytest.mark.timeout(300)
def test_killed_at_each_stage_it_finishes_with_each_effect_once(postgres, url, env, tmp_path):
    pipe = tmp_path / "pipe.md"  # holds up each search that reads it
    os.mkfifo(pipe)
    with Server("examples.research.agent:agent", url, env=env) as server:
        with Tab(server, "editor", "chat") as tab:
            tab.ask(QUESTION)
            tab.until(lambda _: tab.text)
            server.restart()  # in the editor's plan

        watch(server, a_child_speaks)
        server.restart()  # in a child's sentence

        writer = until(lambda: opened_once_read(pipe), "a search", timeout=60)
        server.kill()  # in an MCP call
        pipe.unlink()
        os.close(writer)
        server.start()

        until(lambda: len(questions(server)) == 3, "three approvals", timeout=60)
        server.restart()  # while the children wait for a person
        assert postgres.sql(url, "SELECT count(*) FROM findings") == "0"

        with locked(postgres, url, "reports"):
            with locked(postgres, url, "findings"), Tab(server, "editor", "chat") as tab:
                for call in questions(server):
                    tab.send("tool_approval", toolCallId=call, approved=True)
                until(lambda: postgres.sql(url, BLOCKED.format("findings")) == "3", "three transactions")
                server.kill()  # in all three children's transactions
            server.start()
            until(lambda: postgres.sql(url, BLOCKED.format("reports")) == "1", "the report", timeout=60)
            server.kill()  # in the editor's transaction
        server.start()

        watch(server, lambda tab: "Published" in tab.text)
        server.restart()  # in the answer
        until(lambda: server.messages("editor", "chat")[-1]["parts"][-1].get("text", "").endswith("(moths.md)"))
        [_, reply] = server.messages("editor", "chat")

    number = postgres.sql(url, "SELECT id FROM reports")
    assert [part["text"] for part in reply["parts"] if part["type"] == "text"] == [
        "I will give each of these 3 topics to a researcher, and publish what they find.",
        f"Published as report {number}.\n\n{REPORT}",
    ]
    assert [part["state"] for part in reply["parts"] if "toolCallId" in part] == ["output-available"] * 7
    assert postgres.sql(url, "SELECT body FROM reports") == REPORT
    assert postgres.sql(url, "SELECT topic FROM findings ORDER BY topic").split() == sorted(FACTS)


def test_the_command_saves_only_what_is_approved(postgres, url, env):
    command = [sys.executable, "-m", "examples.research", QUESTION]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | env, input="y\nn\ny\n", capture_output=True, text=True)
    assert "Published as report 1." in done.stdout, done.stderr
    assert done.stdout.count("The finding was not saved.") == 1
    assert postgres.sql(url, "SELECT count(*) FROM findings") == "2"
