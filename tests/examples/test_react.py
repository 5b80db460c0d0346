import os
import runpy
import signal
import socket
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.support.node import npm_install
from tests.support.postgres import free_port
from tests.support.server import ROOT, until

FOLDER = ROOT / "examples" / "react"
# `expect` looks only once a second after a while, and the reply would be over before the kill.
BEGINS_WITH = "text => document.querySelector('.assistant')?.textContent.startsWith(text)"


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def url(tmp_path):
    """Where `npm start` serves the page."""
    npm_install(FOLDER)
    port, store = free_port(), f"sqlite:///{tmp_path}/chat.db"
    env = os.environ | {"PYTHON": sys.executable, "PERDURE_PORT": str(free_port()), "PERDURE_STORE": store}
    command = ["npm", "start", "--ignore-scripts", "--", "--host", "127.0.0.1", "--port", str(port), "--strictPort"]
    with subprocess.Popen(command, cwd=FOLDER, env=env, stdin=subprocess.PIPE, start_new_session=True) as npm:
        try:
            until(lambda: is_open(port), "Vite", timeout=60)
            yield f"http://127.0.0.1:{port}"
        finally:
            os.killpg(npm.pid, signal.SIGKILL)


def test_each_client_ends_with_the_whole_reply_once_after_a_reload_and_a_sigkill(page, url):
    story, killed = runpy.run_path(str(FOLDER / "agents.py"))["STORY"], set()
    reply, thread = page.locator(".assistant"), page.locator("main")
    for client in ("agents", "ai-sdk", "tanstack"):
        page.goto(f"{url}/?client={client}")
        page.get_by_label("Message").fill("Hello")
        page.get_by_role("button", name="Send").click()
        page.wait_for_function(BEGINS_WITH, arg="Every word")
        page.reload()
        page.wait_for_function(BEGINS_WITH, arg="Every word of this")
        with page.expect_response("**/kill") as kill:
            page.get_by_role("button", name="Kill the server").click()
        killed.add(kill.value.text())
        assert reply.text_content() != story, "the kill came too late to test anything"
        expect(reply).to_have_text(story)
        expect(thread).to_have_attribute("aria-busy", "false")
        assert thread.locator("p").all_text_contents() == ["Hello", story]
    assert len(killed) == 3
