"""The safe defaults, on every route of both servers."""

import json
import socket
import uuid

import anyio
import httpx2
import pytest
from starlette.applications import Starlette
from starlette.testclient import TestClient
from websockets.exceptions import InvalidStatus

from perdure.adapters import Agent, App, Runtime, tool
from perdure.adapters.models import Call, Pause, ScriptedModel
from perdure.core.viewers import loans
from tests.adapters.asgi import agents
from tests.support.server import Server, until
from tests.support.tab import Tab, user

AGENTS = "tests.adapters.asgi.agents"


@pytest.fixture(scope="module", params=["trio", "asgi"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def guarded(kind, tmp_path_factory):
    with Server(f"{AGENTS}:guarded", f"sqlite:///{tmp_path_factory.mktemp('store')}/chat.db", kind=kind) as server:
        yield server


@pytest.fixture(scope="module")
def local(kind, tmp_path_factory):
    with Server(f"{AGENTS}:unguarded", f"sqlite:///{tmp_path_factory.mktemp('store')}/chat.db", kind=kind) as server:
        yield server


def routes(chat):
    run = {"threadId": chat, "runId": uuid.uuid4().hex, "messages": [{"id": "u", "role": "user", "content": "short"}]}
    return [
        ("GET", f"/agents/sdk/{chat}/get-messages", None, {}),
        ("POST", "/api/sdk/chat", {"id": chat, "messages": [user("short")], "trigger": "submit-message"}, {}),
        ("GET", f"/api/sdk/chat/{chat}/stream", None, {}),
        ("POST", f"/api/sdk/chat/{chat}/stop", None, {}),
        ("POST", "/api/agui/ag-ui", run, {}),
        ("POST", "/api/agui/ag-ui", run, {"last-event-id": "1.0.1"}),
        ("GET", f"/api/agui/ag-ui?threadId={chat}", None, {}),
        ("GET", f"/api/agui/ag-ui?threadId={chat}&runId={run['runId']}&offset=-1", None, {}),
        ("POST", "/api/agui/ag-ui/cancel", {"threadId": chat, "runId": run["runId"]}, {}),
        ("GET", "/metrics", None, {}),
    ]


def statuses(server, chat, headers):
    return [
        server.http.request(method, path, json=body, headers=headers | extra).status_code
        for method, path, body, extra in routes(chat)
    ]


def refusal(server, conversation, **options):
    with pytest.raises(InvalidStatus) as refused:
        Tab(server, "sdk", conversation, **options)
    return refused.value.response.status_code, json.loads(refused.value.response.body)["error"]


def bearer(token):
    return {"authorization": f"Bearer {token}"}


def test_authorize_guards_every_route_before_anything_is_written(guarded):
    assert set(statuses(guarded, "ann-routes", {})) == {403}
    assert set(statuses(guarded, "ann-routes", bearer("bob-1"))[:-1]) == {403}
    assert refusal(guarded, "ann-routes")[0] == 403
    for agent in ("sdk", "agui"):
        assert guarded.messages(agent, "ann-routes", headers=bearer("ann-1")) == []
    assert set(statuses(guarded, "ann-routes", bearer("ann-1"))) == {200, 204}


def test_the_owner_resumes_under_a_rotated_token_and_nobody_else_does(guarded):
    with Tab(guarded, "sdk", "ann-rotate", query="?token=ann-1") as first:
        request = first.ask("go")
        first.until(lambda _: "w3 " in first.text)
    for query in ("", "?token=bob-1"):
        assert refusal(guarded, "ann-rotate", query=query) == (403, "You are not allowed to use this conversation.")
    with Tab(guarded, "sdk", "ann-rotate", query="?token=ann-2") as second:
        assert second.probe(request).done()["outcome"] == "completed"
        assert second.text == agents.WORDS


def test_the_identity_reaches_tools_and_hooks_after_a_crash_and_fields_cannot_forge_it(guarded):
    with Tab(guarded, "sdk", "ann-who", query="?token=ann-1") as tab:
        tab.ask("whoami", caller={"user": "bob"})
        tab.until(lambda _: "w3 " in tab.text)
        guarded.restart()
    reply = until(lambda: guarded.messages("sdk", "ann-who", headers=bearer("ann-1"))[1:])[0]
    [output] = [part["output"] for part in reply["parts"] if part["type"] == "tool-whoami"]
    assert output == {"caller": {"user": "ann"}, "fields": {"caller": {"user": "bob"}}}
    with Tab(guarded, "sdk", "ann-who", query="?token=ann-1") as tab:
        tab.done(tab.ask("instructions"))
        assert json.loads(tab.text) == {"user": "ann"}


def test_a_hook_that_raises_refuses_and_its_text_goes_nowhere(guarded):
    response = guarded.http.get("/agents/sdk/ann-x/get-messages", headers=bearer("boom"))
    assert response.status_code == 500
    assert "authorize failed" in guarded.log
    assert "sk-secret" not in response.text + guarded.log


def test_a_tools_exception_text_reaches_no_client_and_no_log(local):
    with Tab(local, "sdk", "leak") as tab:
        tab.done(tab.ask("leak"))
    assert "The tool failed with RuntimeError." in json.dumps(tab.frames)
    assert "tool failed" in local.log
    assert "sk-secret" not in json.dumps([tab.frames, local.messages("sdk", "leak")]) + local.log


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://evil.example"},
        {"origin": "null"},
        {"origin": "http://localhost.evil.example"},
        {"host": "evil.example"},
        {"host": "evil.example", "origin": "http://evil.example"},
        {"x-forwarded-for": "203.0.113.9"},
    ],
    ids=str,
)
def test_with_no_hook_only_this_machines_own_pages_are_served(local, headers):
    assert set(statuses(local, "foreign", headers)) == {403}
    assert local.messages("sdk", "foreign") == []
    if "host" not in headers:
        assert refusal(local, "foreign", additional_headers=headers)[0] == 403


def test_a_foreign_origin_is_refused_even_with_valid_credentials(guarded):
    assert set(statuses(guarded, "ann-origin", bearer("ann-1") | {"origin": "https://evil.example"})) == {403}


def test_a_local_development_origin_passes_with_cors(local):
    origin = {"origin": "http://localhost:5173"}
    asks = {"access-control-request-method": "POST", "access-control-request-headers": "x-run-id, authorization"}
    preflight = local.http.options("/api/agui/ag-ui", headers=origin | asks)
    assert preflight.status_code == 200
    assert "x-run-id" in preflight.headers["access-control-allow-headers"]
    for path in ("/agents/sdk/cors/get-messages", "/agents/nobody/cors/get-messages"):
        assert local.http.get(path, headers=origin).headers["access-control-allow-origin"] == origin["origin"]
    with Tab(local, "sdk", "cors", origin=origin["origin"]) as tab:
        assert tab.receive()["type"] == "cf_agent_identity"


def test_a_mounted_app_serves_other_machines_only_when_told_to():
    def status(headers=None, **settings):
        with TestClient(App(agents.unguarded, "sqlite://", **settings), client=("203.0.113.9", 1)) as client:
            return client.get("http://chat.example/agents/sdk/c/get-messages", headers=headers).status_code

    assert status() == status({"host": "localhost"}) == 403
    assert status(open=True) == status(authorize=lambda access: True) == 200
    assert status(authorize=lambda access: None) == 403
    page = {"origin": "https://app.example"}
    assert status(page, open=True) == status({"origin": "http://localhost:5173"}, open=True) == 403
    assert status(page, open=True, origins=["https://app.example/"]) == 200
    assert status({"origin": "https://chat.example"}, open=True) == 200
    assert status(open=True, hosts=["other.example"]) == 403


def test_an_app_whose_lifespan_was_not_started_says_so():
    response = TestClient(App(agents.unguarded, "sqlite://", open=True)).get("/agents/sdk/c/get-messages")
    assert response.status_code == 503
    assert "lifespan" in response.json()["error"]


def test_authorize_sees_the_hosts_state_and_an_identity_that_is_not_json_is_explained(caplog):
    chat = App(agents.unguarded, "sqlite://", authorize=lambda access: access.request.app.state.user)
    host = Starlette(lifespan=chat.lifespan)
    host.mount("/chat", chat)
    with TestClient(host) as client:
        host.state.user = "ann"
        assert client.get("/chat/agents/sdk/c/get-messages").json() == []
        host.state.user = object()
        assert client.get("/chat/agents/sdk/c/get-messages").status_code == 500
    assert "identity that authorize returns is stored with the turn, so it must be JSON" in caplog.text


@pytest.mark.parametrize("link", ["http", "request frame", "approval frame"])
def test_the_ledger_records_who_approved(link):
    @tool(needs_approval=True)
    def pay() -> None:
        """Pay."""

    agent = Agent("a", model=ScriptedModel([Call("pay"), "Paid."]), tools=[pay])
    app = App(agent, "sqlite://", authorize=lambda access: access.request.query_params["as"])
    with TestClient(app) as client:
        client.post("/api/a/chat?as=ann", json={"id": "c", "messages": [user("pay")]})
        reply = client.get("/agents/a/c/get-messages?as=ann").json()[-1]
        (call,) = [part for part in reply["parts"] if "approval" in part]
        call["approval"]["approved"] = True
        body = {"id": "c", "messages": [reply]}
        frames = {
            "request frame": {"type": "cf_agent_use_chat_request", "id": "r", "init": {"body": json.dumps(body)}},
            "approval frame": {"type": "cf_agent_tool_approval", "toolCallId": call["toolCallId"], "approved": True},
        }
        with client.websocket_connect("/agents/a/c?as=bob") as socket:
            if link == "http":
                client.post("/api/a/chat?as=bob", json=body)
            else:
                socket.send_json(frames[link])
            calls = app.runtime.chat("a", "c").calls
            assert until(lambda: client.portal.call(calls)[0].decided_by) == "bob"


def test_with_no_hook_a_proxy_that_adds_no_header_is_known_by_its_http_version(local):
    with socket.create_connection(("127.0.0.1", local.port)) as link:
        link.sendall(b"GET /agents/sdk/c/get-messages HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n")
        assert link.makefile("rb").readline().split()[1] == b"403"


@pytest.mark.parametrize("may_send", [True, False])
async def test_a_reconnecting_post_is_given_a_client_tool_only_if_it_may_send(may_send):
    @tool(client=True)
    def locate() -> str: ...

    agent = Agent("agui", model=ScriptedModel(Call("locate")), tools=[locate], vocabulary="ag-ui")
    app = App(agent, "sqlite://", authorize=lambda access: may_send or access.action == "read")
    async with app.runtime, httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://test") as http:
        chat = app.runtime.chat(agent, "c")
        request = await chat.send("Where am I?")
        await chat.result(request)
        body = {"threadId": "c", "runId": request, "messages": []}
        shown = ""
        with anyio.move_on_after(30 if may_send else 1):  # a stream that is not given the call stays open
            shown = (await http.post("/api/agui/ag-ui", json=body, headers={"last-event-id": "-1"})).text
    assert ("pendingToolCallIds" in shown) is may_send


@pytest.mark.parametrize("may_send", [True, False])
async def test_a_stream_that_joins_before_a_client_tool_is_given_it_only_if_it_may_send(may_send, monkeypatch):
    @tool(client=True)
    def locate() -> str: ...

    monkeypatch.setattr(loans, "FIRST_REFUSAL", 0.0)
    model = ScriptedModel([["Let me see.", Pause(0.3), Call("locate")]])
    agent = Agent("agui", model=model, tools=[locate], vocabulary="ag-ui")
    app = App(agent, "sqlite://", authorize=lambda access: may_send or access.action == "read")
    async with app.runtime, httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://test") as http:
        request = await app.runtime.chat(agent, "c").send("Where am I?")
        shown = ""
        with anyio.move_on_after(30 if may_send else 1.5):
            shown = (await http.get("/api/agui/ag-ui", params={"threadId": "c", "runId": request})).text
    assert ("pendingToolCallIds" in shown) is may_send


async def test_erasing_an_owner_says_when_another_agents_conversations_remain(tmp_path):
    store = f"sqlite:///{tmp_path}/chat.db"
    async with Runtime(Agent("other", model=ScriptedModel("Hi")), store) as runtime:
        await runtime.chat("other", "c").update(owner="ann")
    app = App(Agent("sdk", model=ScriptedModel("Hi")), store, user=lambda _: "ann", authorize=lambda _: True)
    async with app.runtime, httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://test") as http:
        response = await http.delete("/api/sdk/owner")
    assert response.status_code == 409
    assert "were not erased" in response.text
