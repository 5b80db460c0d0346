"""An app that only says who the user is, on every route of both servers."""

import json
import uuid

import pytest
from starlette.testclient import TestClient
from websockets.exceptions import ConnectionClosed

from perdure.adapters import App
from perdure.core.prompt import text_of
from tests.adapters.asgi import agents
from tests.adapters.asgi.test_access import AGENTS, bearer, refusal, routes
from tests.support.server import Server
from tests.support.tab import Tab, user

ANN = bearer("ann-1")
BOB = bearer("bob-1")


@pytest.fixture(scope="module", params=["trio", "asgi"])
def server(request, tmp_path_factory):
    store = f"sqlite:///{tmp_path_factory.mktemp('store')}/chat.db"
    with Server(f"{AGENTS}:personal", store, kind=request.param) as server:
        yield server


def every_route(chat):
    one = f"/api/sdk/conversations/{chat}"
    return [
        *routes(chat)[:-1],
        ("GET", f"/agents/sdk/{chat}/get-messages?before=typo", None, {}),
        ("GET", f"{one}/messages", None, {}),
        ("GET", f"{one}/versions?messageId=typo", None, {}),
        ("POST", f"{one}/switch", {"messageId": "typo"}, {}),
        ("POST", f"{one}/fork", {"name": uuid.uuid4().hex}, {}),
        ("PATCH", one, {"title": "Mine"}, {}),
        ("DELETE", one, None, {}),
    ]


def statuses(http, chat, headers):
    return [
        http.request(method, path, json=body, headers=headers | extra).status_code
        for method, path, body, extra in every_route(chat)
    ]


def send(http, chat, messages, headers=ANN, trigger="submit-message"):
    """Returns the history afterwards."""
    body = {"id": chat, "messages": messages, "trigger": trigger}
    http.post("/api/sdk/chat", json=body, headers=headers).raise_for_status()
    return read(http, chat, headers)["messages"]


def read(http, chat, headers=ANN, **query):
    return http.get(f"/api/sdk/conversations/{chat}/messages", params=query, headers=headers).raise_for_status().json()


def listed(http, headers, **query):
    return http.get("/api/sdk/conversations", params=query, headers=headers).raise_for_status().json()


def test_a_conversation_is_its_creators_on_every_route(server):
    http = server.http
    chat = "org/42"
    for method, path, body, _ in routes(chat)[1], routes(chat)[4]:
        http.request(method, path, json=body, headers=ANN).raise_for_status()
    before = read(http, chat)
    assert set(statuses(http, chat, {})) == {401}
    assert set(statuses(http, chat, BOB)) == {403}
    assert refusal(server, chat, query="?token=bob-1")[0] == 403
    send(http, "bobs", [user("short")], BOB)
    assert http.post("/api/sdk/conversations/bobs/fork", json={"name": chat}, headers=BOB).status_code == 403
    assert [one["name"] for one in listed(http, BOB)["conversations"]] == ["bobs"]
    assert read(http, chat) == before
    assert statuses(http, chat, ANN)[-7:] == [404, 200, 404, 400, 204, 204, 204]
    assert read(http, chat)["messages"] == []
    assert set(statuses(http, chat, BOB)) == {403}


def test_a_socket_that_waits_on_a_name_hears_nothing_of_the_user_who_takes_it(server):
    with (
        Tab(server, "sdk", "race", query="?token=bob-1") as bob,
        Tab(server, "sdk", "race", query="?token=ann-1") as ann,
    ):
        bob.until(lambda frame: frame.get("connect"))
        ann.done(ann.ask("instructions"))
        assert json.loads(ann.text) == "ann"
        with pytest.raises(ConnectionClosed):
            bob.receive()
    assert refusal(server, "race", query="?token=bob-1")[0] == 403


def test_regenerate_pick_version_1_in_the_client_and_send(server):
    http = server.http
    asked, first = send(http, "versions", [user("short")])
    _, second = send(http, "versions", [asked], trigger="regenerate-message")
    assert send(http, "versions", [asked, first, user("short")])[:2] == [asked, first]
    about = read(http, "versions")["about"][first["id"]]
    assert (about["version"], about["versions"]) == (1, 2)
    one = "/api/sdk/conversations/versions"
    versions = http.get(f"{one}/versions", params={"messageId": first["id"]}, headers=ANN).json()["versions"]
    assert [version["message"] for version in versions] == [first, second]
    with Tab(server, "sdk", "versions", query="?token=ann-1") as tab:
        tab.until(lambda frame: frame.get("connect"))
        http.post(f"{one}/switch", json={"messageId": first["id"], "version": 2}, headers=ANN).raise_for_status()
        assert tab.until(lambda frame: "messages" in frame)["messages"] == [asked, second]


def test_an_ag_ui_client_sends_from_the_version_that_it_shows(server):
    def run(messages, **more):
        body = {"threadId": "agui", "runId": uuid.uuid4().hex, "messages": messages, **more}
        lines = server.http.post("/api/agui/ag-ui", json=body, headers=ANN).text.splitlines()
        [start] = [json.loads(line[5:]) for line in lines if "TEXT_MESSAGE_START" in line]
        return {"id": start["messageId"], "role": "assistant", "content": "Hello."}

    asked = {"id": "u1", "role": "user", "content": "short"}
    first = run([asked])
    run([asked], forwardedProps={"regenerate": True})
    run([asked, first, asked | {"id": "u2"}])
    about = server.http.get("/api/agui/conversations/agui/messages", headers=ANN).json()["about"]
    assert [(each["version"], each["versions"]) for each in about.values()] == [(1, 1), (1, 2), (1, 1), (1, 1)]


def test_lists_and_history_come_in_pages():
    with TestClient(App(agents.personal, "sqlite://")) as http:
        for chat in "abcaa":
            history = send(http, chat, [user("short")])
        http.patch("/api/sdk/conversations/a", json={"title": "A", "metadata": {"pinned": True}}, headers=ANN)
        first = listed(http, ANN, limit=2)
        rest = listed(http, ANN, limit=2, after=first["next"])
        assert [one["name"] for one in first["conversations"] + rest["conversations"]] == ["a", "c", "b"]
        assert (first["conversations"][0]["metadata"], rest["next"]) == ({"pinned": True}, None)
        newer = read(http, "a", limit=3)
        older = read(http, "a", limit=3, before=newer["next"])
        assert (older["messages"] + newer["messages"], older["next"], older["title"]) == (history, None, "A")
        assert http.get("/agents/sdk/a/get-messages?limit=1", headers=ANN).json() == history[-1:]
        assert text_of(history[-1]) == "Hello."


@pytest.mark.parametrize(
    ("method", "path", "body", "cause"),
    [
        ("GET", "conversations?limit=0", None, "`limit`"),
        ("GET", "conversations?after=nan_61", None, "`after`"),
        ("GET", "usage?since=today", None, "`since`"),
        ("PATCH", "conversations/a", {"owner": "bob"}, "`owner`"),
        ("PATCH", "conversations/a", {"title": "x" * 300}, "256"),
        ("POST", "conversations/a/switch", {"messageId": "a", "version": 0}, "from 1"),
        ("POST", "conversations/a/fork", {"name": ""}, "name"),
    ],
)
def test_a_bad_request_is_told_why(method, path, body, cause):
    with TestClient(App(agents.personal, "sqlite://")) as http:
        response = http.request(method, f"/api/sdk/{path}", json=body, headers=ANN)
    assert (response.status_code, cause in response.json()["error"]) == (400, True)


def test_a_user_cannot_erase_their_bill_or_read_the_metrics_unless_a_hook_allows_it():
    with TestClient(App(agents.personal, "sqlite://"), client=("203.0.113.9", 1)) as http:
        assert http.delete("/api/sdk/owner", headers=ANN).status_code == 403
        assert http.get("/metrics", headers=ANN).status_code == 403
    with TestClient(App(agents.personal, "sqlite://", authorize=lambda access: access.user == "ann")) as http:
        send(http, "a", [user("short")])
        assert http.delete("/api/sdk/owner", headers=BOB).status_code == 403
        assert http.delete("/api/sdk/owner", headers=ANN).status_code == 204
        assert listed(http, ANN)["conversations"] == []


@pytest.mark.parametrize("settings", [{"open": True}, {"authorize": lambda access: True}])
def test_an_app_that_relies_on_names_being_secret_lists_none(settings):
    app = App(agents.unguarded, "sqlite://", **settings)
    with TestClient(app, "http://localhost", client=("127.0.0.1", 1)) as http:
        send(http, "secret", [user("short")])
        assert {http.get(f"/api/sdk/{path}").status_code for path in ("conversations", "usage")} == {403}


def test_with_no_hook_only_this_machine_lists_everything():
    for peer, status in {"127.0.0.1": 200, "203.0.113.9": 403}.items():
        with TestClient(App(agents.unguarded, "sqlite://"), "http://localhost", client=(peer, 1)) as http:
            assert http.get("/api/sdk/conversations").status_code == status


def test_a_hook_that_is_older_than_the_new_actions_does_not_allow_them_by_default():
    def read_only(access):
        return access.action not in ("connect", "send", "stop")

    with TestClient(App(agents.unguarded, "sqlite://", authorize=read_only)) as http:
        assert statuses(http, "a", {})[-4:] == [403] * 4


def test_a_user_hook_that_gives_no_string_refuses():
    with TestClient(App(agents.unguarded, "sqlite://", user=lambda request: True)) as http:
        assert set(statuses(http, "a", {})) == {500}
