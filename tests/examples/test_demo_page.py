import math
import re
import signal
from contextlib import contextmanager
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect

from perdure.adapters.demo.script import REVIEWS, STORY
from perdure.adapters.models import Finish, Pause
from tests.support.providers import FREE_TEXT, FakeChat, Status
from tests.support.server import Server, until

MARKDOWN = """\
## Title
Some **bold**, *slanted* and `a < b` in snake_case_name, 2 * 3 * 4. <img src=x onerror=alert(1)>

[good](https://example.com/a_(b)) [bad](javascript:alert(1)) ![picture](http://example.com/p.png)

1. one
   - inner
2. two

| a | b |
|---|---|
| 1 | 2 |

```html
<script>**not bold**</script>
```"""


@contextmanager
def serving(page, folder, *args):
    with Server(None, f"sqlite:///{folder}/demo.db", kind="demo", args=args) as server:
        page.goto(server.url)
        yield server
        server.kill(signal.SIGTERM)


@pytest.fixture
def demo(page, tmp_path):
    with serving(page, tmp_path) as server:
        yield server


@pytest.fixture
def provider():
    """A test says what it answers."""
    with FakeChat(strict=False) as fake:
        yield fake


@pytest.fixture
def real_demo(page, tmp_path, provider):
    """The demo with a real adapter."""
    with serving(page, tmp_path, "--base-url", provider.url, "--model", "m") as server:
        yield server


def chat_of(page):
    return parse_qs(urlsplit(page.url).query)["chat"][0]


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def finished(page):
    expect(page.locator("#stop")).to_be_hidden()


@contextmanager
def restart(page, server):
    """Press the button, run the block while the server is away, and wait for another process."""
    status = page.get_by_role("status")
    expect(status).to_have_text(re.compile(r"Process \d+$"))
    pid = status.text_content().split()[1]
    server.process.send_signal(signal.SIGSTOP)  # the supervisor, whose spare process would take over at once
    try:
        with page.expect_websocket():  # the page has lost its socket, and tries another
            press(page, "Kill the server")
        expect(status).to_contain_text("Restarting")
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)
    expect(status).to_have_text(re.compile(rf"Process (?!{pid}$)\d+$"))


def test_a_kill_in_mid_sentence_gives_the_whole_story_once_and_keeps_the_selection(page, demo):
    reply = page.locator(".assistant .body")
    press(page, "How do you survive a crash?")
    expect(reply).to_contain_text("press it now")
    reply.locator("p").evaluate("p => getSelection().setBaseAndExtent(p.firstChild, 0, p.firstChild, 10)")
    with restart(page, demo):
        pass
    finished(page)
    assert reply.locator("p").all_text_contents() == STORY.split("\n\n")
    assert page.evaluate("getSelection().toString()") == "Every word"
    assert [part["text"] for part in demo.messages("demo", chat_of(page))[1]["parts"] if "text" in part] == [STORY]
    page.reload()
    expect(reply.locator(".seam")).to_have_count(1)
    press(page, "Timeline")
    expect(page.locator("#timeline")).to_contain_text(re.compile("server was killed.*Went on from.*Turn completed"))


def test_a_refund_on_a_phone_is_approved_during_a_restart_and_not_run_again_after_a_kill(page, demo):
    page.set_viewport_size({"width": 360, "height": 700})
    calls = page.locator(".tool")
    press(page, "Refund order 1042")
    expect(calls.last.locator("b")).to_have_text("needs approval")
    assert calls.last.locator("code").bounding_box()["height"] < 30, "the tool's name is on one line"
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    with restart(page, demo):
        press(page, "Approve")
    expect(calls.last.locator("b")).to_have_text("running")
    with restart(page, demo):
        pass
    expect(page.locator(".assistant")).to_contain_text("Please check your statement first.")
    expect(calls.locator("b")).to_have_text(["done", "outcome unknown"])
    assert "Do not call this tool again" not in page.content()


def test_sub_agents_show_their_work_and_survive_a_kill(page, demo):
    calls = page.locator(".tool")
    press(page, "Compare two lanterns")
    expect(calls.first).to_contain_text("read_reviews")
    with restart(page, demo):
        pass
    finished(page)
    expect(calls.locator(".output")).to_have_text(list(REVIEWS.values()))
    press(page, "Timeline")
    expect(page.locator("#timeline li", has_text="researcher 2").last).to_contain_text("Turn completed")


def test_a_silent_or_failing_provider_is_shown_and_can_be_stopped_even_during_a_restart(page, provider, real_demo):
    progress = page.locator("#progress")
    provider.answers = [Pause(math.inf)]
    send(page, "one")
    expect(progress).to_contain_text("Waiting for the model")
    until(lambda: provider.requests)
    press(page, "Stop")
    expect(page.locator(".mark")).to_have_text(["Stopped."])
    until(provider.requests[0].hung_up.is_set)

    provider.answers = [Status(503, headers={"retry-after": "60"})]
    send(page, "two")
    expect(progress).to_contain_text(re.compile("HTTP 503.*Retrying"))
    with restart(page, real_demo):
        press(page, "Stop")
    expect(page.locator(".mark")).to_have_text(["Stopped.", "Stopped."])
    turns = page.evaluate("name => fetch(`/turns?chat=${name}`).then(answer => answer.text())", chat_of(page))
    assert "HTTP 503" in turns
    assert FREE_TEXT[:20] not in turns


def test_each_odd_ending_is_marked_in_its_own_place_in_every_tab_and_markdown_stays_text(page, provider, real_demo):
    other = page.context.browser.new_page()
    other.goto(page.url)
    endings = {
        "HTTP 401": Status(401),
        "empty reply": Finish("stop"),
        "length limit": ["Half a", Finish("length")],
        "content filter": Finish("content-filter"),
    }
    for mark, answer in endings.items():
        provider.answers = [answer]
        send(page, "Go on")
        expect(page.locator(".mark").last).to_contain_text(mark)
    provider.answers = [MARKDOWN]
    send(page, "Write")
    for tab in (page, other):
        reply = tab.locator("article").last
        expect(reply.locator("pre")).to_have_text("<script>**not bold**</script>")
        expect(tab.locator(".mark")).to_contain_text(list(endings))
        expect(reply.locator(".mark, img, script")).to_have_count(0)
        expect(tab.get_by_role("alert", include_hidden=True)).to_be_empty()
    expect(reply.locator("h3, strong, em, p > code, ol ul, td")).to_have_text(
        ["Title", "bold", "slanted", "a < b", "inner", "1", "2"]
    )
    links = reply.locator("a").evaluate_all("links => links.map(link => link.href)")
    assert links == ["https://example.com/a_(b)", "http://example.com/p.png"]


def test_versions_forks_and_the_sidebar(page, provider, real_demo):
    bodies = page.locator("article .body")
    titles = page.locator("#chats .title span")
    provider.answers = ["First.", "Second.", "Third."]
    send(page, "Hello")
    press(page, "Regenerate")
    expect(bodies).to_have_text(["Hello", "Second."])
    press(page, "Previous version")
    expect(bodies).to_have_text(["Hello", "First."])
    press(page, "Edit")
    send(page, "Goodbye")
    expect(bodies).to_have_text(["Goodbye", "Third."])
    expect(page.locator(".user .versions")).to_contain_text("2 / 2")

    press(page, "Fork")
    expect(titles).to_have_text(["Fork of Hello", "Hello"])
    press(page, "Rename")
    page.get_by_label("Title").fill("<b>Copy</b>")
    press(page, "Save")
    expect(titles).to_have_text(["<b>Copy</b>", "Hello"])
    press(page, "Delete")
    press(page, "Delete for good")
    expect(titles).to_have_text(["Hello"])

    press(page, "Hello")
    expect(bodies).to_have_count(2)
    press(page, "New chat")
    expect(bodies).to_have_count(0)
    page.go_back()
    expect(bodies).to_have_text(["Goodbye", "Third."])
