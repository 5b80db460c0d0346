"""A tool whose request may have arrived has an unknown outcome, whichever client it used."""

import asyncio
import socketserver
import threading
import urllib.request

import httpx2
import openai
import pytest
import requests

from perdure.adapters import ToolError, tool
from perdure.adapters.models import Call
from tests.adapters.scenes import results, scripted, states
from tests.support.ports import free_port
from tests.support.server import until

PATIENCE = {"silent": 0.3}


class Payments(socketserver.StreamRequestHandler):
    """Takes the charge, and then answers as the first part of the path says."""

    def handle(self):
        way = self.rfile.readline().split()[1].split(b"/")[1]
        while self.rfile.readline().strip():
            pass
        self.server.charges += 1
        if way == b"silent":
            self.rfile.read()
        elif way == b"half":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nok")
        elif way != b"closed":
            self.wfile.write(b"HTTP/1.1 %b No\r\nContent-Length: 0\r\n\r\n" % way)


@pytest.fixture
def payments():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Payments) as server:
        server.charges = 0
        server.url = f"http://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def with_httpx(url, timeout):
    httpx2.get(url, timeout=timeout, trust_env=False, verify=False).raise_for_status()


def with_requests(url, timeout):
    with requests.Session() as session:
        session.trust_env = False
        session.get(url, timeout=timeout).raise_for_status()


def with_urllib(url, timeout):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=timeout).read()


def with_an_sdk(url, timeout):
    http = httpx2.Client(trust_env=False, verify=False)
    openai.OpenAI(base_url=url, api_key="none", timeout=timeout, max_retries=0, http_client=http).models.list()


CLIENTS = [with_httpx, with_requests, with_urllib, with_an_sdk]


def asked_thrice(function, **terms):
    agent = scripted(*[Call("charge")] * 3, "Done.", tools=[tool(name="charge", **terms)(function)])
    return asyncio.run(agent.generate("Pay"))


@pytest.mark.parametrize("way", ["silent", "closed", "half", "502", "504"])
@pytest.mark.parametrize("client", CLIENTS)
def test_a_charge_whose_answer_is_lost_is_made_once_though_the_model_asks_again(payments, client, way):
    result = asked_thrice(lambda: client(f"{payments.url}/{way}", PATIENCE.get(way, 30)))
    assert states(result) == ["unknown", "not-run", "not-run"]
    until(lambda: payments.charges, "the charge to be taken")  # the client may give up before it is read
    assert payments.charges == 1


@pytest.mark.parametrize("client", CLIENTS)
def test_a_plain_refusal_or_no_connection_is_an_ordinary_error(payments, client):
    for url in (f"{payments.url}/402", f"http://127.0.0.1:{free_port()}"):
        assert states(asked_thrice(lambda url=url: client(url, 30))) == ["error"] * 3


def test_an_idempotent_tool_may_be_asked_again(payments):
    assert states(asked_thrice(lambda: with_httpx(f"{payments.url}/504", 30), idempotent=True)) == ["error"] * 3


def test_a_retry_that_cannot_connect_does_not_hide_the_first_try(payments):
    def charge():
        try:
            with_httpx(f"{payments.url}/closed", 30)
        except httpx2.TransportError:
            with_httpx(f"http://127.0.0.1:{free_port()}", 30)

    assert states(asked_thrice(charge))[0] == "unknown"


def test_a_timeout_counts_behind_a_tool_error_or_in_a_group_unless_the_tool_disowns_it():
    async def slow():
        await asyncio.wait_for(asyncio.Event().wait(), 0.001)

    async def reworded():
        try:
            await slow()
        except TimeoutError:
            raise ToolError("Try again.")  # noqa: B904

    async def disowned():
        try:
            await slow()
        except TimeoutError:
            raise ToolError("Try again.") from None

    async def grouped():
        raise ExceptionGroup("three failed", [ValueError(), ConnectionRefusedError(), TimeoutError()])

    assert [states(asked_thrice(each))[0] for each in (slow, reworded, grouped)] == ["unknown"] * 3
    assert results(asked_thrice(disowned).message) == ["Try again."] * 3
