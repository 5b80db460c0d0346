import re
import signal

import pytest
from playwright.sync_api import expect

from perdure.adapters.demo.agent import STORY
from tests.support.server import Server


@pytest.fixture
def demo(page, tmp_path):
    with Server(None, f"sqlite:///{tmp_path}/demo.db", kind="demo") as server:
        page.goto(server.url)
        yield server
        server.kill(signal.SIGTERM)


def kill(page):
    """Press the button, and wait for another process."""
    status = page.get_by_role("status")
    expect(status).to_have_text(re.compile(r"Process \d+$"))
    pid = status.text_content().split()[1]
    page.get_by_role("button", name="Kill the server").click()
    expect(status).to_have_text(re.compile(rf"Process (?!{pid}$)\d+$"))


def test_the_kill_button_in_mid_sentence_gives_the_whole_story_once(page, demo):
    reply = page.locator(".assistant")
    page.get_by_role("button", name="How do you survive").click()
    expect(reply).to_contain_text("press it now")
    kill(page)
    expect(page.locator("#stop")).to_be_hidden()
    assert reply.all_text_contents() == [STORY]
    assert reply.locator(".seam").count() == 1
    assert [part["text"] for part in demo.messages("demo", "default")[1]["parts"] if "text" in part] == [STORY]


def test_a_refund_that_is_approved_and_killed_midway_is_not_run_again(page, demo):
    calls = page.locator(".tool")
    page.get_by_role("button", name="Refund order").click()
    expect(calls.first).to_contain_text("Storm lantern")
    page.get_by_role("button", name="Approve").click()
    expect(calls.last.locator("b")).to_have_text("running")
    kill(page)
    expect(page.locator(".assistant")).to_contain_text("Please check your statement first.")
    assert calls.locator("b").all_text_contents() == ["done", "no result"]
    assert "outcome of this call is unknown" in calls.last.text_content()
