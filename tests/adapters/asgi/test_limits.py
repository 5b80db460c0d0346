"""Too much at once, against a real server whose memory is capped."""

import json
import resource
import socket
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest

from perdure.core.wire.values import MAX_VALUES
from tests.support.server import Server, until
from tests.support.tab import Tab, user

AGENTS = "tests.adapters.asgi.agents"
ANN = {"authorization": "Bearer ann-1"}
BOB = {"authorization": "Bearer bob-1"}
MIB = 2**20
SMALL_VALUES = "[" + "{}," * (32 * MIB // 3) + "{}]"


def kib(server, name):
    lines = Path(f"/proc/{server.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name))


def cap_memory(server, more):
    """Past this, an allocation fails, and the request with it."""
    most = kib(server, "VmData") * 1024 + more
    resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (most, most))


def filled(body, filling=SMALL_VALUES):
    return json.dumps(body).replace('"FILL"', filling)


def post(server, chat, text, headers=ANN):
    """The status of a send whose client leaves as soon as it has one."""
    body = {"id": chat, "messages": [user(text)]}
    with server.http.stream("POST", "/api/sdk/chat", json=body, headers=headers) as response:
        return response.status_code


@pytest.fixture(scope="module")
def capped():
    with Server(f"{AGENTS}:guarded", "sqlite://") as server:
        cap_memory(server, 256 * MIB)
        yield server


def data_message():
    return {"id": "m", "role": "user", "parts": [{"type": "data-x", "data": "FILL"}]}


def run(**members):
    return {"threadId": "ann", "runId": "r", "messages": [{"id": "m", "role": "user", "content": "short"}]} | members


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("sdk/chat", {"id": "ann", "messages": [data_message()]}),
        ("sdk/chat", {"id": "ann", "messages": [user("hi")], "field": "FILL"}),
        ("sdk/chat", {"id": "ann", "messages": "FILL"}),
        ("sdk/chat", {"id": "ann", "messages": [{"id": "a", "role": "assistant", "parts": "FILL"}]}),
        ("agui/ag-ui", run(state="FILL")),
        ("agui/ag-ui", run(messages="FILL")),
    ],
    ids=["message", "field", "history", "reply", "state", "ag-ui history"],
)
def test_a_body_of_small_values_is_refused_without_being_built(capped, route, body):
    content = filled(body)
    assert capped.http.post(f"/api/{route}", content=content, headers=BOB).status_code == 403
    allowed = capped.http.post(f"/api/{route}", content=content, headers=ANN)
    assert allowed.status_code == 400
    assert str(MAX_VALUES) in allowed.json()["error"]


def test_so_is_a_body_of_many_members(capped):
    content = '{"id":"ann",' + "".join(f'"{number}":0,' for number in range(2_500_000)) + '"messages":[]}'
    assert str(MAX_VALUES) in capped.http.post("/api/sdk/chat", content=content, headers=ANN).json()["error"]


def test_so_is_a_body_of_half_characters(capped):
    content = filled({"id": "ann", "messages": [data_message()]}, '"' + "\\ud800" * 5_000_000 + '"')
    assert capped.http.post("/api/sdk/chat", content=content, headers=BOB).status_code == 400


def test_so_is_a_frame_and_its_socket_goes_on(capped):
    with Tab(capped, "sdk", "ann-socket", query="?token=ann-1") as tab:
        tab.send("use_chat_request", id="large", init={"body": filled({"messages": [data_message()]})})
        assert str(MAX_VALUES) in tab.done("large")["body"]
        tab.socket.send(filled({"type": "cf_agent_tool_result", "toolCallId": "c", "output": "FILL"}))
        assert str(MAX_VALUES) in tab.until(lambda frame: frame["type"] == "cf_agent_error")["error"]
        assert tab.done(tab.ask("short"))["outcome"] == "completed"


def test_small_values_in_a_resent_tool_result_do_not_keep_a_message_from_being_answered(capped):
    call = {"type": "tool-rows", "toolCallId": "c", "state": "output-available", "output": "FILL"}
    body = {"id": "ann-rows", "messages": [{"id": "a", "role": "assistant", "parts": [call]}, user("short")]}
    assert "Hello" in capped.http.post("/api/sdk/chat", content=filled(body), headers=ANN).text
    result = {"id": "t", "role": "tool", "toolCallId": "c", "content": SMALL_VALUES}
    assert (
        "Hello"
        in capped.http.post("/api/agui/ag-ui", json=run(messages=[result, *run()["messages"]]), headers=ANN).text
    )


def test_commas_and_quotes_in_a_text_are_not_values(capped):
    assert post(capped, "ann-table", '\\"a",[{\\\\' * MAX_VALUES) == 200


def test_sends_to_a_full_disk_are_refused_in_bounded_memory_and_health_says_so(tmp_path):
    with Server(f"{AGENTS}:unguarded", f"sqlite:///{tmp_path}/chat.db") as server:
        pid = server.process.pid
        cap_memory(server, 400 * MIB)
        _, unlimited = resource.prlimit(pid, resource.RLIMIT_FSIZE)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (MIB, unlimited))  # a write past it fails, as on a full disk
        for number in range(200):
            body = json.dumps({"id": f"c{number}", "messages": [user("x" * 1_300_000)]}).encode()
            head = b"POST /api/sdk/chat HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body)
            with socket.create_connection(("127.0.0.1", server.port)) as link:
                link.sendall(head + body)
        until(lambda: server.http.get("/healthz").status_code == 503, "health to say so")
        until(lambda: "perdure_store_up 0" in server.http.get("/metrics").text, "the metric to say so")
        assert post(server, "late", "short") == 503
        with Tab(server, "sdk", "late") as tab:
            assert "store is unavailable" in tab.done(tab.ask("short"))["body"]
        assert "MemoryError" not in server.log

        resource.prlimit(pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
        until(lambda: server.http.get("/healthz").status_code == 200, "health to return")
        assert post(server, "late", "short") == 200
        assert server.messages("sdk", "c0")[0]["role"] == "user"


def test_unfinished_uploads_are_bounded_and_do_not_shut_out_a_small_message():
    with Server(f"{AGENTS}:unguarded", "sqlite://") as server:
        with ExitStack() as links:
            for _ in range(2):
                link = links.enter_context(socket.create_connection(("127.0.0.1", server.port)))
                link.sendall(b"POST /api/sdk/chat HTTP/1.1\r\nHost: localhost\r\nContent-Length: 134217728\r\n\r\n")
                link.sendall(bytes(128 * MIB - 1))
            until(lambda: post(server, uuid.uuid4().hex, "x" * 100_000) == 503, "the uploads to be read")
            assert post(server, "small", "short") == 200
        until(lambda: post(server, "large", "x" * 100_000) == 200, "the uploads to be dropped")


def test_turns_are_limited_for_each_caller_and_in_all_but_recovery_is_not(tmp_path):
    store = f"sqlite:///{tmp_path}/chat.db"
    with Server(f"{AGENTS}:guarded", store, max_turns=5, max_turns_per_caller=3) as server:
        assert [post(server, f"ann{number}", "hang") for number in range(4)] == [200, 200, 200, 429]
        with Tab(server, "sdk", "ann-socket", query="?token=ann-2") as tab:
            assert "limit of 3 replies" in tab.done(tab.ask("hang"))["body"]
        assert server.messages("sdk", "ann3", headers=ANN) == []
        assert [post(server, f"bob{number}", "hang", BOB) for number in range(3)] == [200, 200, 503]
        assert post(server, "ann0", "hang") == 200  # it only queues
        server.http.post("/api/sdk/chat/ann1/stop", headers=ANN).raise_for_status()
        assert post(server, "ann3", "hang") == 200
    with Server(f"{AGENTS}:guarded", store, max_turns=1) as server:
        cut = 'perdure_interruptions_total{agent="sdk",cause="crash"} 5'
        until(lambda: cut in server.http.get("/metrics", headers=ANN).text, "all five to be recovered")


def test_a_send_with_a_stray_member_counts_towards_the_limit_on_turns():
    with Server(f"{AGENTS}:unguarded", "sqlite://", max_turns=1) as server:
        assert post(server, "first", "hang") == 200
        with Tab(server, "sdk", "second") as tab:
            init = {"body": json.dumps({"messages": [user("short")]})}
            tab.send("use_chat_request", id="request", runId=1, init=init)
            assert "limit of 1 replies" in tab.done("request")["body"]
