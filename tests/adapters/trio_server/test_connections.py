"""The trio server keeps each connection's faults to that connection."""

import os
import socket
import struct

import pytest

from tests.support.server import Server, until
from tests.support.tab import Tab

UPGRADE = (
    b"GET /agents/sdk/raw HTTP/1.1\r\nHost: %b\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\nSec-WebSocket-Version: %b\r\n\r\n"
)
GOOD = UPGRADE % (b"localhost", b"13")
HEALTH = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"


def frame(opcode, payload=b""):
    return bytes([0x80 | opcode, 0x80 | len(payload), 0, 0, 0, 0]) + payload


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    store = f"sqlite:///{tmp_path_factory.mktemp('store')}/chat.db"
    with Server("tests.adapters.asgi.agents:unguarded", store, keep_alive=0.05) as server:
        yield server


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=30)


def read_until(link, wanted, count=1):
    data = b""
    while data.count(wanted) < count:
        more = link.recv(65536)
        assert more, data
        data += more
    return data


@pytest.mark.parametrize(
    "data",
    [
        b"\x16\x03\x01 not http\r\n\r\n",
        b"GET / HTTP/1.1\r\n" + b"x: y\r\n" * 20_000,
        UPGRADE % ("höst".encode(), b"13"),
        UPGRADE % (b"localhost", b"8"),
    ],
    ids=["garbage", "endless headers", "non-ASCII host", "old version"],
)
def test_a_bad_request_is_refused(server, data):
    with connect(server) as link:
        link.sendall(data)
        assert link.recv(4096).startswith(b"HTTP/1.1 4")
    assert server.http.get("/healthz").status_code == 200


@pytest.mark.parametrize(
    "data",
    [frame(8) + frame(9), frame(1, b"\xff\xfe"), frame(3), b"\x81\x01x", frame(0, b"orphan")],
    ids=["ping during close", "not UTF-8", "unknown opcode", "unmasked", "bare continuation"],
)
def test_a_socket_that_breaks_the_protocol_is_closed_and_harms_no_other(server, data):
    with Tab(server, "sdk", "raw") as neighbour, connect(server) as link:
        link.sendall(GOOD)
        read_until(link, b"cf_agent_identity")
        link.sendall(data)
        while link.recv(65536):
            pass
        assert neighbour.done(neighbour.ask("short"))["outcome"] == "completed"
    assert '"level":"error"' not in server.log


def test_reset_connections_leave_no_descriptor_and_no_error(server):
    for data in [b"", GOOD[:40], GOOD, HEALTH] * 25:
        with connect(server) as link:
            link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            link.sendall(data)
    assert server.http.get("/healthz").status_code == 200
    assert '"level":"error"' not in server.log
    if os.path.isdir(descriptors := f"/proc/{server.process.pid}/fd"):
        until(lambda: len(os.listdir(descriptors)) < 25, "the descriptors to close")


def test_pipelined_requests_are_answered_in_order_on_one_connection(server):
    with connect(server) as link:
        link.sendall(HEALTH + HEALTH.replace(b"healthz", b"nowhere") + HEALTH.replace(b"GET", b"HEAD") + HEALTH)
        answers = read_until(link, b"HTTP/1.1 ", 4).split(b"HTTP/1.1 ")[1:]
    assert [answer[:3] for answer in answers] == [b"200", b"404", b"200", b"200"]


def test_an_unread_body_keeps_the_connection_or_says_that_it_closes(server):
    post = b"POST /nowhere HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n"
    with connect(server) as link:
        link.sendall(post + b"{}" + HEALTH)
        assert b"close" not in read_until(link, b'"ok"')
        link.sendall(post)
        assert b"connection: close" in read_until(link, b"no such route").lower()


def test_an_idle_socket_is_pinged(server):
    with connect(server) as link:
        link.sendall(GOOD)
        assert read_until(link, b"\x89\x00", 2).startswith(b"HTTP/1.1 101")
