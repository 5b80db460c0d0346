"""Requests that real clients make and a simple server gets wrong. The model answers with the parts that it was sent."""

import gzip
import json
from contextlib import suppress

import httpx2
import pytest

from perdure.core.policy import MAX_MESSAGE_BYTES
from perdure.core.text import dumps
from perdure.core.wire.cloudflare import name_in_url
from perdure.core.wire.sizes import MAX_REQUEST_BYTES
from perdure.core.wire.sse import frame
from tests.support.server import Server, until
from tests.support.tab import Tab, user

API = "/api/SupportBot/chat"
HI = {"type": "text", "text": "hi"}


@pytest.fixture(scope="module", params=["trio", "asgi"])
def server(request, tmp_path_factory):
    store = f"sqlite:///{tmp_path_factory.mktemp('store')}/chat.db"
    args = ["--ws-max-size", str(MAX_REQUEST_BYTES)] if request.param == "asgi" else []
    with Server("tests.clients.odd_agents:agents", store, kind=request.param, args=args) as server:
        yield server


def send(server, chat, *messages):
    return server.http.post(API, json={"id": chat, "messages": messages, "trigger": "submit-message"})


def seen_by_the_model(response):
    assert response.status_code == 200, response.text
    chunks = [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]
    return json.loads("".join(chunk["delta"] for chunk in chunks if chunk["type"] == "text-delta"))


def test_a_client_that_resends_four_large_tool_results_is_answered(server):
    with suppress(httpx2.TransportError):  # a viewer that falls 40 MB behind is dropped
        send(server, "large", user("dump"))
    until(lambda: server.http.get(f"{API}/large/state?limit=1").json()["run"]["ended"], "the turn's end")
    history = server.messages("SupportBot", "large")
    assert len(json.dumps(history)) > MAX_MESSAGE_BYTES
    assert seen_by_the_model(send(server, "large", *history, user("hi"))) == [HI]
    with Tab(server, "SupportBot", "large") as tab:
        assert tab.done(tab.ask([*server.messages("SupportBot", "large"), user("hi")]))["outcome"] == "completed"
        assert json.loads(tab.text) == [HI]
    assert server.messages("SupportBot", "large")[:2] == history


def test_the_new_message_itself_has_the_narrow_limit(server):
    response = send(server, "too-large", user("x" * MAX_MESSAGE_BYTES))
    assert response.status_code == 400
    assert str(MAX_MESSAGE_BYTES) in response.json()["error"]
    assert server.messages("SupportBot", "too-large") == []


IMAGE = {"name": "a.png", "contentType": "image/png", "url": "data:image/png;base64,AAAA"}
FILE = {"type": "file", "mediaType": "image/png", "url": IMAGE["url"], "filename": "a.png"}
OLDER = {
    "an attachment": ({"content": "hi", "parts": [HI], "experimental_attachments": [IMAGE]}, [HI, FILE]),
    "only an attachment": ({"content": "", "parts": [], "experimental_attachments": [IMAGE]}, [FILE]),
    "content and empty parts": ({"content": "hi", "parts": []}, [HI]),
    "only content": ({"content": "hi"}, [HI]),
}


@pytest.mark.parametrize("case", OLDER)
def test_the_fields_of_ai_sdk_4_are_read(server, case):
    fields, parts = OLDER[case]
    assert seen_by_the_model(send(server, case, {"id": "u1", "role": "user", **fields})) == parts


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"parts": []}, "is blank"),
        ({"parts": [{"type": "text", "text": " \n"}]}, "is blank"),
        ({"parts": [], "content": [HI]}, "`content`"),
        ({"parts": [HI], "experimental_attachments": [{"url": IMAGE["url"]}]}, "contentType"),
    ],
)
def test_a_message_that_cannot_be_read_is_refused_with_the_cause(server, fields, cause):
    response = send(server, "refused", {"id": "u1", "role": "user", **fields})
    assert response.status_code == 400
    assert cause in response.json()["error"]
    assert server.messages("SupportBot", "refused") == []


def test_a_blank_ag_ui_message_is_refused(server):
    run = {"threadId": "blank", "runId": "r", "messages": [{"id": "u1", "role": "user", "content": ""}]}
    assert "is blank" in server.http.post("/api/agui/ag-ui", json=run).json()["error"]


@pytest.mark.parametrize("in_url", ["org/42", "org%2F42"])
def test_a_chat_id_with_a_slash_works_on_every_route(server, in_url):
    message = user("hi")
    assert seen_by_the_model(send(server, "org/42", message)) == [HI]
    assert server.messages("SupportBot", in_url)[-2] == message
    assert seen_by_the_model(server.http.get(f"{API}/{in_url}/stream")) == [HI]
    assert server.http.get(f"{API}/{in_url}/state").json()["messages"][-2] == message
    assert server.http.post(f"{API}/{in_url}/stop").status_code == 204
    with Tab(server, "SupportBot", in_url) as tab:
        assert tab.until(lambda frame: frame["type"] == "cf_agent_identity")["name"] == "org/42"


def test_a_chat_id_that_no_url_can_hold_is_refused(server):
    assert "a URL cannot hold" in send(server, "org/../42", user("hi")).json()["error"]


def test_a_compressed_body_is_refused_with_the_cause(server):
    body = gzip.compress(json.dumps({"id": "gzip", "messages": [user("hi")]}).encode())
    response = server.http.post(API, content=body, headers={"content-encoding": "gzip"})
    assert response.status_code == 415
    assert "gzip" in response.json()["error"]


def test_an_agent_is_found_by_the_name_that_cloudflares_client_asks_for(server):
    with Tab(server, "support-bot", "kebab", query="?_pk=1") as tab:
        assert tab.done(tab.ask("hi"))["outcome"] == "completed"
    assert len(server.messages("support-bot", "kebab")) == 2
    assert server.messages("support-bot", "kebab") == server.messages("SupportBot", "kebab")


@pytest.mark.parametrize("name", ["SupportBot", "supportBot", "support_bot", "SUPPORT_BOT", "support-bot"])
def test_the_name_in_the_url_is_kebab_case(name):
    assert name_in_url(name) == "support-bot"


def test_only_keys_that_the_ai_sdk_refuses_are_changed_in_its_stream():
    def as_streamed(output):
        return json.loads(frame("ai-sdk", dumps(output)).removeprefix(b"data: "))

    harmless = {"prototype": "__proto__", "text": '{"constructor":{"prototype":1},"__proto__":2}', 'a,"__proto__': 3}
    assert as_streamed(harmless) == harmless
    assert as_streamed([{"a": 1, "__proto__": {"__proto__": 2}}]) == [{"a": 1, "[__proto__]": {"[__proto__]": 2}}]
    assert as_streamed({"constructor": {"a": 1, "prototype": 2}}) == {"constructor": {"a": 1, "[prototype]": 2}}
