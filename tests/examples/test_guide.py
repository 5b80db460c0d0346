"""Follows docs/guide.md in an empty folder: saves its files, types its commands into one shell, and uses the page.

Only the ports are changed. The provider is a fake on loopback, and nginx and Postgres are the test's own.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import threading
from contextlib import suppress

import httpx2
import pytest
from playwright.sync_api import expect

from perdure.adapters.models import Call
from perdure.core.request import NOTE
from tests.support.nginx import nginx_with
from tests.support.node import find_node
from tests.support.ports import free_port
from tests.support.programs import missing
from tests.support.providers import KEY, FakeResponses
from tests.support.server import ROOT, until
from tests.support.source import copy_of_the_source

OPENING = "The shop stood by the harbour. Its keeper lit one lantern"
ENDING = " each night, and every boat came home."


class Reader:
    """Takes the guide's code blocks in order, so that none can be skipped."""

    def __init__(self, folder, env):
        self.ports = {port: free_port() for port in (8000, 8001, 8002, 8080)}
        guide = (ROOT / "docs/guide.md").read_text()
        guide = re.sub(r"\b(800[012]|8080)\b", lambda port: str(self.ports[int(port[0])]), guide)
        self.blocks = re.findall(r"^```(\w+)\n(.*?)^```", guide, re.M | re.S)
        self.shop = folder / "shop"
        self._terminal = folder / "terminal"
        with self._terminal.open("a") as terminal:
            streams = {"stdin": subprocess.PIPE, "stdout": terminal, "stderr": terminal}
            self._shell = subprocess.Popen(["bash"], cwd=folder, env=env, text=True, start_new_session=True, **streams)

    def close(self):
        with suppress(ProcessLookupError):
            os.killpg(self._shell.pid, signal.SIGKILL)
        self._shell.communicate()
        print(self.terminal)

    @property
    def terminal(self):
        return self._terminal.read_text()

    def save(self, name):
        _, code = self.blocks.pop(0)
        assert name in code.splitlines()[0].split()
        (self.shop / name).write_text(code)
        return code

    def type(self):
        """Start the next block of commands. Returns a function that waits for them, and gives what they printed."""
        language, commands = self.blocks.pop(0)
        assert language == "sh"
        start = len(self.terminal)
        prompt = f"[{len(self.blocks)} blocks left]"
        self._shell.stdin.write(f"{{\n{commands}}} </dev/null; echo '{prompt}'\n")
        self._shell.stdin.flush()

        def finish():
            until(lambda: prompt in self.terminal, commands, timeout=240)
            return self.terminal[start:]

        return finish

    def run(self):
        return self.type()()

    def url(self, port):
        return f"http://127.0.0.1:{self.ports[port]}"


class Assistant:
    """What the fake provider says. A story stops in mid-sentence until `go_on` is set."""

    def __init__(self):
        self.go_on = threading.Event()

    def __call__(self, request):
        last = request.body["input"][-1]
        if last.get("type") == "function_call_output":
            return "It is cancelled." if "cancelled" in last["output"] else Call("cancel_order", {"order": 1042})
        _, text = request.turns[-1]
        if NOTE in text:
            return text.partition(NOTE)[2].strip() + ENDING
        if "story" in text:
            return [OPENING, self.go_on, ENDING]
        return Call("list_orders") if "order" in text else "Welcome."


@pytest.fixture
def provider():
    with FakeResponses(Assistant()) as fake:
        yield fake


@pytest.fixture
def reader(tmp_path, provider, postgres):
    find_node()
    if not shutil.which("curl"):
        missing("curl", "apt install curl")
    copy_of_the_source(tmp_path / "perdure")
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PG", "PERDURE_", "DATABASE_"))}
    env |= {"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": provider.url}
    env |= {"PGHOST": "127.0.0.1", "PGPORT": str(postgres.port), "PGUSER": "postgres"}
    env |= {
        "PATH": f"{postgres.binaries}:{env['PATH']}",
        "npm_config_prefer_offline": "true",
        "npm_config_audit": "false",
    }
    reader = Reader(tmp_path, env)
    yield reader
    reader.close()


def is_up(url):
    with suppress(httpx2.TransportError):
        return httpx2.get(f"{url}/chat/healthz", trust_env=False).is_success


def log_in(page, name, password):
    page.get_by_placeholder("Name").fill(name)
    page.get_by_placeholder("Password").fill(password)
    page.get_by_role("button", name="Log in").click()


def send(page, text):
    page.get_by_placeholder("Message").fill(text)
    page.get_by_role("button", name="Send").click()


def expect_reply(page, text):
    expect(page.locator(".assistant").last).to_have_text(f"assistant: {text}")


def status_of_history(url, name, password, headers=None):
    with httpx2.Client(base_url=url, trust_env=False) as client:
        client.post("/login", json={"name": name, "password": password})
        return client.get("/chat/agents/support/lantern/get-messages", headers=headers).status_code


def serve_a_first_agent(reader):
    reader.run()
    reader.save("agent.py")
    assert '"delta":"Welcome."' in reader.run()


def approve_a_call(reader, page):
    for name in ("agent.py", "app.py", "web/index.html", "web/main.jsx"):
        reader.save(name)
    reader.run()
    url = reader.url(8000)
    until(lambda: is_up(url), "the app")
    page.goto(f"{url}/#lantern")
    log_in(page, "ann", "apple")
    send(page, "Cancel my order")
    expect(page.get_by_role("button", name="Approve")).to_be_visible()
    page.reload()
    assert "cancelled order" not in reader.terminal
    page.get_by_role("button", name="Approve").click()
    expect(page.locator(".assistant")).to_contain_text("It is cancelled.")
    assert "ann cancelled order 1042" in reader.terminal

    assert status_of_history(url, "ann", "apple") == 200
    assert status_of_history(url, "ann", "banana") == 401
    assert status_of_history(url, "bob", "banana") == 403
    assert page.request.delete(f"{url}/chat/api/support/conversations/lantern").status == 403


def kill_it_in_mid_reply(reader, page):
    send(page, "Tell me a long story")
    expect_reply(page, OPENING)
    reader.run()
    expect_reply(page, OPENING + ENDING)
    timeline = reader.run()
    assert "cause='crash'" in timeline
    assert "join='anchor'" in timeline
    assert reader.terminal.count("ann cancelled order 1042") == 1


def deploy_in_mid_reply(reader, page, provider):
    page.goto(f"{reader.url(8080)}/#lantern")
    asked_before = len(provider.requests)
    send(page, "Tell me a long story")
    expect_reply(page, OPENING)
    agent = reader.shop / "agent.py"
    agent.write_text(agent.read_text().replace("a shop's assistant", "a poet"))

    with page.expect_websocket(timeout=120_000):  # the page reconnects once the story's process has had its SIGTERM
        finish = reader.type()
    provider.answers[0].go_on.set()
    finish()
    expect_reply(page, OPENING + ENDING)
    assert len(provider.requests) == asked_before + 1

    send(page, "Hello")
    expect_reply(page, "Welcome.")
    assert "a poet" in json.dumps(provider.requests[-1].body)
    expect(page.locator(".user")).to_have_count(2)
    expect(page.get_by_role("alert")).to_have_count(0)


@pytest.mark.timeout(600)
def test_the_guide_leads_from_an_empty_folder_to_a_rolling_deploy(reader, page, provider):
    serve_a_first_agent(reader)
    approve_a_call(reader, page)
    kill_it_in_mid_reply(reader, page)
    reader.run()
    with nginx_with(reader.save("shop.conf"), reader.ports[8080]) as nginx:
        under_its_own_name = {"host": "shop.example", "origin": "https://shop.example"}
        assert status_of_history(nginx.url, "ann", "apple", under_its_own_name) == 200
        deploy_in_mid_reply(reader, page, provider)
    assert not reader.blocks
