import os
import runpy
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from functools import partial

import httpx2
import pytest
from playwright.sync_api import expect

from tests.support.node import npm_install
from tests.support.ports import free_port
from tests.support.server import ROOT, until

FOLDER = ROOT / "examples" / "react"
# `expect` looks only once a second after a while, and the reply would be over before the kill.
BEGINS_WITH = "text => document.querySelector('.assistant')?.textContent.startsWith(text)"


def serves_the_page(url):
    """An open port is not enough: Vite opens and closes it once, to see that it is free."""
    try:
        return httpx2.get(url, trust_env=False, verify=False).is_success
    except httpx2.TransportError:
        return False


def npm_start(tmp_path, port, settings, **options):
    npm_install(FOLDER)
    env = os.environ | {"PYTHON": sys.executable, "PERDURE_STORE": f"sqlite:///{tmp_path}/chat.db"} | settings
    command = ["npm", "start", "--ignore-scripts", "--", "--host", "127.0.0.1", "--port", str(port), "--strictPort"]
    return subprocess.Popen(command, cwd=FOLDER, env=env, stdin=subprocess.PIPE, start_new_session=True, **options)


@pytest.fixture
def url(tmp_path):
    """Where `npm start` serves the page."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with npm_start(tmp_path, port, {}, stdout=subprocess.PIPE) as npm:
        try:
            until(lambda: serves_the_page(url), "Vite", timeout=60)
            yield url
        finally:
            os.killpg(npm.pid, signal.SIGTERM)  # so that Vite gives up its lock on the folder
            with suppress(subprocess.TimeoutExpired):
                npm.communicate(timeout=15)
            with suppress(ProcessLookupError):
                os.killpg(npm.pid, signal.SIGKILL)


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()


def is_stored(page, client, text):
    agent = "chat-ag-ui" if client == "tanstack" else "chat"
    history = f"http://{page.evaluate('PERDURE_HOST')}/agents/{agent}/{client}/get-messages"
    return text in page.request.get(history).text()


def test_each_client_ends_with_both_replies_after_a_send_during_one_a_reload_and_a_sigkill(page, url):
    story = runpy.run_path(str(FOLDER / "agents.py"))["STORY"]
    killed = set()
    thread = page.locator("main")
    page.set_viewport_size({"width": 375, "height": 500})
    for client in ("agents", "ai-sdk", "tanstack"):
        page.goto(f"{url}/?client={client}")
        send(page, "Hello")
        page.wait_for_function(BEGINS_WITH, arg="Every word")
        send(page, "Again")
        until(partial(is_stored, page, client, "Again"), "the message")  # a reload drops one that is still on its way
        page.wait_for_function(BEGINS_WITH, arg="Every word of this reply is stored")
        page.reload()
        page.wait_for_function(BEGINS_WITH, arg="Every word of this reply is stored")
        expect(page.locator(".user")).to_have_text(["Hello", "Again"])
        with page.expect_response("**/kill") as kill:
            page.get_by_role("button", name="Kill the server").click()
        killed.add(kill.value.text())
        assert page.locator(".assistant").last.text_content() != story, "the kill came too late to test anything"
        expect(thread.locator("p")).to_have_text(["Hello", story, "Again", story])
        expect(thread).to_have_attribute("aria-busy", "false")
        assert thread.evaluate("list => list.scrollTop") > 0
        assert thread.evaluate("list => list.scrollHeight - list.scrollTop - list.clientHeight") < 8
    assert len(killed) == 3


@pytest.mark.parametrize("fault", ["Cannot use port", "perdure serve has stopped"])
def test_it_ends_with_the_cause_if_its_server_cannot_start(tmp_path, fault):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port_is_taken = {"PERDURE_PORT": str(taken.getsockname()[1])}
        settings = port_is_taken if "port" in fault else {"PERDURE_STORE": "nonsense://"}
        with npm_start(tmp_path, free_port(), settings, stderr=subprocess.PIPE, text=True) as npm:
            try:
                assert npm.wait(60) != 0
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(npm.pid, signal.SIGKILL)
            assert fault in npm.stderr.read()
