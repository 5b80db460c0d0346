import os
import subprocess
import sys
from contextlib import suppress

import httpx2
import pytest
from playwright.sync_api import expect

from tests.support.ports import free_port
from tests.support.server import ROOT, until
from tests.support.tab import user

API = "/chat/api/support"
PASSWORD = "a long password"
REFUNDED = "Your lantern arrived broken, so I have refunded $49.00 to your card. It takes three days to show."


class Shop:
    def __init__(self, folder):
        self.folder = folder
        self.hold = folder / "hold"
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self):
        env = os.environ | {"PORT": str(self.port), "MODEL": "", "PERDURE_STORE": "sqlite:///support.db"}
        env |= {"HOLD": str(self.hold), "PYTHONPATH": str(ROOT / "tests" / "examples" / "held")}
        command = [sys.executable, ROOT / "examples" / "fastapi_app" / "app.py"]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, env=env, stdout=log)
        until(self._is_up, "the app", timeout=60)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def client(self):
        return httpx2.Client(base_url=self.url, trust_env=False, timeout=30)

    def _is_up(self):
        assert self.process.poll() is None
        with suppress(httpx2.ConnectError), self.client() as http:
            return http.get("/chat/healthz").is_success


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    shop = Shop(tmp_path_factory.mktemp("shop"))
    try:
        shop.start()
        yield shop
    finally:
        shop.kill()


def sign_up(http, name):
    http.post("/account", json={"name": name, "password": PASSWORD}).raise_for_status()


def send(http, chat, text):
    return http.post(f"{API}/chat", json={"id": chat, "messages": [user(text)], "trigger": "submit-message"})


def chats(http):
    return [chat["name"] for chat in http.get(f"{API}/conversations").json()["conversations"]]


def requests(http):
    return http.get(f"{API}/usage").json()["requests"]


def test_two_users_see_nothing_of_each_other(shop):
    with shop.client() as ann, shop.client() as bob:
        assert send(ann, "anns", "Hello").status_code == 401
        sign_up(ann, "ann")
        assert bob.post("/account", json={"name": "Ann", "password": PASSWORD}).status_code == 409
        assert bob.post("/login", json={"name": "ann", "password": "a wrong guess"}).status_code == 403
        sign_up(bob, "bob")
        send(ann, "anns", "Order 7 arrived broken").raise_for_status()
        send(bob, "bobs", "Hello").raise_for_status()
        assert (chats(ann), chats(bob)) == (["anns"], ["bobs"])
        assert (requests(ann), requests(bob)) == (3, 1)
        tries = [
            send(bob, "anns", "Hello"),
            bob.get(f"{API}/conversations/anns/messages"),
            bob.get(f"{API}/chat/anns/stream"),
            bob.get("/chat/agents/support/anns/get-messages"),
            bob.post(f"{API}/conversations/anns/fork", json={"name": "copy"}),
            bob.patch(f"{API}/conversations/anns", json={"title": "Mine"}),
            bob.delete(f"{API}/conversations/anns"),
        ]
        assert {response.status_code for response in tries} == {403}

        bob.delete(f"{API}/conversations/bobs").raise_for_status()
        assert (chats(bob), requests(bob)) == ([], 1)
        bob.delete("/account").raise_for_status()
        assert bob.get(f"{API}/conversations").status_code == 401
        sign_up(bob, "bob")
        assert (requests(bob), chats(ann), requests(ann)) == (0, ["anns"], 3)


def test_the_page_survives_a_sigkill_with_one_refund_and_keeps_each_version(shop, page):
    def click(label):
        page.get_by_role("button", name=label, exact=True).last.click()

    def enter(name):
        page.get_by_label("Name").fill(name)
        page.get_by_label("Password").fill(PASSWORD)
        click("Create an account")
        expect(page.locator("#name")).to_have_text(name)
        expect(page.locator("#title")).to_have_text("New chat")

    messages = page.locator("#messages")
    page.on("dialog", lambda dialog: dialog.accept("<b>Hello</b>"))
    page.goto(shop.url)
    enter("cleo")
    page.get_by_label("Message").fill("Order 1042 arrived broken")
    shop.hold.write_text("lantern")  # the model waits after this word, so the kill cannot come too late
    click("Send")
    expect(page.locator("#live")).to_contain_text("Your lantern")
    shop.kill()
    shop.hold.unlink()
    shop.start()
    expect(messages.get_by_text(REFUNDED, exact=True)).to_be_visible()
    assert (shop.folder / "log").read_text().count("of order 1042") == 1
    expect(page.locator("#usage")).to_contain_text("Model requests this month: 4")

    click("Edit")
    expect(messages).to_contain_text("I am a script")
    expect(messages).to_contain_text("<b>Hello</b>")
    click("Previous version")
    expect(messages).to_contain_text(REFUNDED)
    click("Fork")
    expect(page.get_by_role("link")).to_have_text(["Order 1042 arrived broken"] * 2)
    cleos = page.url

    click("Log out")
    enter("dan")
    page.goto(cleos)
    expect(page.get_by_role("alert")).to_contain_text("not allowed")
    assert "1042" not in page.locator("body").inner_text()
