"""Pages on `perdure-react`, and on the documented recipe for a stock `useChat`, in Chromium behind nginx."""

import re
import signal
import subprocess

import pytest
from playwright.sync_api import expect

from tests.clients.agents import STORY as STORY_PARTS
from tests.clients.scripts import prepare
from tests.support.nginx import nginx_before
from tests.support.server import ROOT, Server, until
from tests.support.tab import user

pytestmark = pytest.mark.timeout(300)

OURS = ("ai-6.0", "ai-7.0", "ai-latest", "assistant-ui")
TOKEN = {"authorization": "Bearer token"}
STORY = STORY_PARTS[1]
FIRST = "Here is the first."
SECOND = STORY.removesuffix(" The end.")


def recipe():
    """The sample in the docs, as a module."""
    samples = re.findall(r"^```tsx\n(.*?)^```", (ROOT / "docs/clients.md").read_text(), re.DOTALL | re.MULTILINE)
    [sample] = [sample for sample in samples if "DefaultChatTransport" in sample]
    sample = sample.replace("/support/", "/guarded/").replace("const stop", "export const stop")
    sample = sample.replace("const { messages, sendMessage } =", "export const useRecipe = () =>")
    return f'const server = "", conversation = new URLSearchParams(location.search).get("id");\n{sample}'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    node = prepare(folder)
    (folder / "recipe.tsx").write_text(recipe())
    subprocess.run([node, "build_pages.mjs"], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    store = f"sqlite:///{folder}/chat.db"
    with Server("tests.clients.agents:guarded", store, env={"GATES": str(folder)}, grace=0.1) as server:
        yield server


@pytest.fixture(scope="module")
def nginx(server, folder):
    with nginx_before(server, folder) as nginx:
        yield nginx


class Tab:
    def __init__(self, page, url, name, conversation):
        self.conversation = conversation
        self.errors = []
        self.page = page.context.browser.new_page(extra_http_headers=TOKEN if name == "stock" else {})
        self.page.on("pageerror", lambda error: self.errors.append(error.stack))
        self.page.goto(f"{url}/pages/{name}.html?id={conversation}")

    def send(self, text):
        self.page.get_by_label("Message").fill(text)
        self.page.get_by_label("Message").press("Enter")

    def shows(self, *texts, busy):
        expect(self.page.locator("article")).to_have_text(list(texts))
        expect(self.page.locator("main")).to_have_attribute("aria-busy", str(busy).lower())
        assert self.page.get_by_role("alert").all_text_contents() + self.errors == []


def test_a_reply_comes_through_a_reload_a_sigkill_502s_and_a_sigterm(page, server, nginx, folder):
    tabs = [Tab(page, nginx.url, name, f"cut-{name}") for name in (*OURS, "stock")]
    for tab in tabs:
        tab.send("story")
        tab.shows("story", FIRST, busy=True)
        tab.page.reload()
    for tab in tabs:
        tab.shows("story", FIRST, busy=True)

    server.kill()
    for tab in tabs:
        was_refused = re.compile(f'/{tab.conversation}/.*" 502 ').search
        until(lambda: any(map(was_refused, nginx.requests)), "a 502")  # noqa: B023
    server.start()
    for tab in tabs:
        tab.shows("story", SECOND, busy=True)

    server.kill(signal.SIGTERM)
    for tab in tabs:
        (folder / f"{tab.conversation}.second").touch()
    server.start()
    for tab in tabs:
        tab.shows("story", STORY, busy=False)


@pytest.mark.parametrize("name", OURS)
def test_stop_ends_the_turn_and_a_page_that_comes_back_catches_up(page, server, nginx, name):
    tab = Tab(page, nginx.url, name, f"org/{name}")
    tab.send("story")
    tab.shows("story", FIRST, busy=True)
    tab.page.get_by_role("button", name="Stop").click()
    tab.shows("story", FIRST, busy=False)

    for _ in range(2):
        body = {"id": tab.conversation, "messages": [user("hello")]}
        assert "[DONE]" in server.http.post("/api/guarded/chat", json=body, headers=TOKEN).text
    tab.page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    tab.shows("story", FIRST, *["hello", "Hello there."] * 2, busy=False)


def test_assistant_ui_edits_and_regenerates_the_stored_conversation(page, server, nginx):
    tab = Tab(page, nginx.url, "assistant-ui", "edited")
    tab.send("hello")
    tab.shows("hello", "Hello there.", busy=False)
    tab.page.get_by_role("button", name="Edit").first.click()
    tab.page.get_by_label("New text").fill("count")
    tab.page.get_by_label("New text").press("Enter")
    tab.shows("count", re.compile(r"Reply \w+\."), busy=False)
    reply = tab.page.locator("article").last
    old = reply.text_content()
    tab.page.get_by_role("button", name="Again").last.click()
    tab.shows("count", re.compile(rf"(?!{old})Reply \w+\."), busy=False)
    _, stored = server.messages("guarded", "edited", headers=TOKEN)
    assert reply.text_content() == f"Reply {stored['id']}."
