"""Limits, bad input and keep-alives, on both servers."""

import json
import signal
import socket

import httpx2
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from perdure.core.wire.sizes import MAX_REQUEST_BYTES
from tests.adapters.asgi.agents import WORDS
from tests.support.server import Server, until
from tests.support.tab import Tab, user

TARGET = "tests.adapters.asgi.agents:unguarded"


@pytest.fixture(scope="module", params=["trio", "asgi"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def server(kind, tmp_path_factory):
    store = f"sqlite:///{tmp_path_factory.mktemp('store')}/chat.db"
    args = ["--ws-max-size", str(MAX_REQUEST_BYTES)] if kind == "asgi" else []
    with Server(TARGET, store, kind=kind, args=args, keep_alive=0.1) as server:
        yield server


@pytest.fixture
def bystander(server, request):
    """A turn that streams throughout the test, and must come out whole."""
    with Tab(server, "sdk", f"bystander-{abs(hash(request.node.name))}") as tab:
        tab.ask("go")
        yield
        assert tab.done()["outcome"] == "completed"
        assert tab.text == WORDS


def body(chat, message):
    return {"id": chat, "messages": [message], "trigger": "submit-message"}


def nested(depth):
    return "[" * depth + "]" * depth


def test_malformed_frames_get_an_error_and_the_socket_goes_on(server, bystander):
    request = '{"type":"cf_agent_use_chat_request","id":"r","init":{"body":%s}}'
    deep = f'{{"messages":[{json.dumps(user("hi"))}],"field":{nested(100)}}}'
    cases = {
        "not json": "JSON is malformed",
        "[]": "Expected `object`",
        nested(100_000): "Invalid frame",
        b"\x00\x01": "must be text",
        '{"type":"cf_agent_stream_resume_ack"}': "no `id`",
        request % '"{"': "Invalid request body",
        request % json.dumps('{"messages":[]}'): "`messages` is empty",
        request % json.dumps(deep): "more than 64 levels",
        request % json.dumps(json.dumps({"messages": [user("x") | {"role": "system"}]})): "Only a user message",
    }
    with Tab(server, "sdk", "malformed") as tab:
        for frame, cause in cases.items():
            tab.socket.send(frame)
            answer = tab.until(lambda frame: frame.get("error"))
            assert cause in answer.get("body", answer["error"])
        assert server.messages("sdk", "malformed") == []
        assert tab.done(tab.ask("short"))["outcome"] == "completed"


def test_an_oversized_frame_closes_only_its_own_socket(server, bystander):
    with Tab(server, "sdk", "oversized") as tab, pytest.raises(ConnectionClosed) as closed:
        tab.socket.send("x" * (MAX_REQUEST_BYTES + 1))
        tab.done()
    assert closed.value.rcvd.code == 1009


def test_a_message_with_a_large_image_is_stored_whole(server):
    image = {"type": "file", "mediaType": "image/png", "url": "data:image/png;base64," + "A" * 20 * 2**20}
    message = user("short")
    message["parts"].append(image)
    with Tab(server, "sdk", "image") as tab:
        assert tab.done(tab.ask([message]))["outcome"] == "completed"
    assert server.messages("sdk", "image")[0] == message


def test_an_oversized_body_is_refused_before_it_is_sent(server):
    head = f"POST /api/sdk/chat HTTP/1.1\r\nhost: localhost\r\ncontent-length: {MAX_REQUEST_BYTES + 1}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as link:
        link.sendall(head.encode())
        assert link.recv(4096).startswith(b"HTTP/1.1 413")


def test_an_oversized_body_of_undeclared_length_is_refused(server):
    parts = (b" " * 2**20 for _ in range(MAX_REQUEST_BYTES // 2**20 + 1))
    response = server.http.post("/api/sdk/chat", content=parts)
    assert response.status_code == 413
    assert str(MAX_REQUEST_BYTES) in response.json()["error"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "Invalid request body"),
        (b'{"id":"\xff","messages":[{}]}', "UTF-8"),
        (b'{"messages":[{}]}', "chat `id`"),
        (json.dumps(body("a\x00b", user("x"))).encode(), "printable"),
        (json.dumps(body("c" * 257, user("x"))).encode(), "1 to 256"),
        (json.dumps(body("c", {"id": "m", "role": "user", "parts": "x"})).encode(), "parts"),
    ],
)
def test_a_bad_body_gets_a_400_that_names_the_cause(server, content, cause):
    response = server.http.post("/api/sdk/chat", content=content)
    assert response.status_code == 400
    assert cause in response.json()["error"]


def test_a_name_means_the_same_conversation_on_every_route(server):
    server.http.post("/api/sdk/chat", json=body("café 聊天", user("short"))).raise_for_status()
    with Tab(server, "sdk", "caf%C3%A9%20%E8%81%8A%E5%A4%A9") as tab:
        listed = tab.until(lambda frame: frame["type"] == "cf_agent_chat_messages")["messages"]
    assert len(listed) == 2
    assert listed == server.messages("sdk", "café 聊天")


def test_a_stream_sends_its_headers_at_once_and_comments_through_a_silence(server):
    with Tab(server, "sdk", "idle") as tab:
        request = tab.ask("hang")
        tab.until(lambda _: tab.text)
        with server.http.stream("POST", "/api/sdk/chat", json=body("idle", user("silent"))) as queued:
            assert queued.headers["content-type"] == "text/event-stream"
            lines = queued.iter_lines()
            for _ in range(3):
                assert ": keep-alive" in lines
            tab.send("chat_request_cancel", id=request)
            rest = [line for line in lines if line]
    started, ended = (next(i for i, line in enumerate(rest) if name in line) for name in ("input-av", "output-av"))
    assert ": keep-alive" in rest[started:ended]
    assert rest[-1] == "data: [DONE]"


def test_a_full_queue_is_refused_and_the_queued_turns_run(server):
    with Tab(server, "sdk", "queue") as tab:
        first = tab.ask("hang")
        queued = [tab.ask("short") for _ in range(16)]
        assert "16 messages waiting" in tab.done(tab.ask("one too many"))["body"]
        assert server.http.post("/api/sdk/chat", json=body("queue", user("x"))).status_code == 429
        tab.send("chat_request_cancel", id=first)
        assert tab.done(queued[-1])["outcome"] == "completed"
    assert len(server.messages("sdk", "queue")) == 34


def test_connections_past_the_limit_are_refused_until_one_closes(kind, tmp_path):
    with Server(TARGET, f"sqlite:///{tmp_path}/chat.db", kind=kind, max_connections=1) as server:
        with Tab(server, "sdk", "a") as tab:
            with pytest.raises(InvalidStatus, match="503"):
                Tab(server, "sdk", "b")
            assert server.http.post("/api/sdk/chat", json=body("b", user("short"))).status_code == 503
            assert server.messages("sdk", "b") == []
            assert tab.done(tab.ask("short"))["outcome"] == "completed"
        until(lambda: server.http.post("/api/sdk/chat", json=body("b", user("short"))).status_code == 200)


def ag_ui_run(chat, id, text, **members):
    return {"threadId": chat, "runId": id, "messages": [{"id": text, "role": "user", "content": text}], **members}


def test_an_answered_message_is_answered_again_only_for_a_client_that_means_it(server):
    def reply_after(id, headers=None, **members):
        run = ag_ui_run("behind", id, "short", **members)
        assert "RUN_FINISHED" in server.http.post("/api/agui/ag-ui", json=run, headers=headers).text
        return server.messages("agui", "behind")[1]["id"]

    first = reply_after("first")
    assert reply_after("catch-up") == first
    assert len({first, reply_after("a", forwardedProps={"regenerate": True}), reply_after("b", {"x-run-id": "b"})}) == 3


def test_a_cancel_stops_a_run_by_the_id_that_an_attached_client_was_told(server):
    with server.http.stream("POST", "/api/agui/ag-ui", json=ag_ui_run("alias", "first", "hang")) as first:
        assert any("Thinking" in line for line in first.iter_lines())
    attach = {"threadId": "alias", "runId": "second", "messages": []}
    with server.http.stream("POST", "/api/agui/ag-ui", json=attach) as second:
        lines = second.iter_lines()
        assert any('"runId":"second"' in line for line in lines)
        server.http.post("/api/agui/ag-ui/cancel", json={"threadId": "alias", "runId": "second"}).raise_for_status()
        until(lambda: server.messages("agui", "alias")[1:], "the turn to stop")
        assert any("RUN_FINISHED" in line for line in lines)


@pytest.mark.parametrize(("host", "middlewares"), [("trio", 0), ("asgi", 0), ("asgi", 1), ("asgi", 2)])
def test_a_shutdown_breaks_open_streams_and_hands_the_turn_over(host, middlewares, tmp_path):
    env = {"TEST_MIDDLEWARES": str(middlewares)}
    with Server(TARGET, f"sqlite:///{tmp_path}/chat.db", kind=host, env=env) as server:
        with server.http.stream("POST", "/api/sdk/chat", json=body("c", user("hang"))) as response:
            lines = response.iter_lines()
            assert any("Thinking" in line for line in lines)
            server.kill(signal.SIGTERM)  # would wait an hour for the response, were the turn not handed over
            with pytest.raises(httpx2.TransportError):
                list(lines)
        server.start()
        until(lambda: 'kind="prefill"} 1.0\n' in server.http.get("/metrics").text)
        assert 'perdure_interruptions_total{agent="sdk",cause="crash"} 0.0' in server.http.get("/metrics").text
