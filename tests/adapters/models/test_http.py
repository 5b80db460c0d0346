"""The way to a provider: certificates, proxies, redirects, headers and the pace of reading. All is on loopback."""

import base64
import hashlib
import json
import math
import os
import select
import socket
import socketserver
import ssl
import subprocess
import sys
import threading
from contextlib import aclosing, contextmanager
from urllib.parse import urlsplit

import anthropic
import anyio
import httpx2
import openai
import pytest
import trustme
from cryptography import x509

from perdure.adapters import Runtime
from perdure.adapters.models import Fallback, Pause, Reasoning
from perdure.adapters.models.http import pump, transfer
from perdure.adapters.models.http.proxies import proxy_for
from tests.adapters.models.talk import agent_of, ask, collect, text, until_failure, user
from tests.support.providers import KEY, FakeAnthropic, FakeChat, FakeResponses, Raw, Status
from tests.support.server import Server

CA = trustme.CA(organization_name="tests", organization_unit_name="tests")
every_api = pytest.mark.parametrize("Fake", [FakeChat, FakeResponses, FakeAnthropic])
both_loops = pytest.mark.parametrize("backend", ["asyncio", "trio"])
both_ways = pytest.mark.parametrize("way", ["direct", "sdk"])


@pytest.fixture(autouse=True)
def trusted(monkeypatch, tmp_path):
    """The file of trusted certificates, in an environment that names no proxy."""
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    CA.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    return tmp_path / "ca.pem"


def certified(host="127.0.0.1", ca=CA):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ca.issue_cert(host).configure_cert(context)
    return context


def model_of(fake, way, **options):
    if way == "direct":
        return fake.model(**options)
    kind = anthropic.AsyncAnthropic if isinstance(fake, FakeAnthropic) else openai.AsyncOpenAI
    return fake.adapter("m", client=kind(base_url=fake.url, api_key=KEY), **options)


def chat_event(content, reason=None):
    return f"data: {json.dumps({'choices': [{'delta': {'content': content}, 'finish_reason': reason}]})}\n\n".encode()


@contextmanager
def proxy_to(fake, status=200):
    """A proxy that leads only to `fake`. Gives its address, and the first request of each connection."""
    heads = []

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            head = self.request.recv(2**16)
            heads.append(head.decode())
            with socket.create_connection(("127.0.0.1", int(fake.origin.rpartition(":")[2]))) as upstream:
                if head.startswith(b"CONNECT"):
                    self.request.sendall(b"HTTP/1.1 %d X\r\nretry-after: 99\r\n\r\n" % status)
                    if status != 200:
                        return
                else:
                    upstream.sendall(head)
                other = {upstream: self.request, self.request: upstream}
                while True:
                    source = select.select(list(other), [], [])[0][0]
                    data = source.recv(2**16)
                    if not data:
                        return
                    other[source].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}", heads
        finally:
            server.shutdown()


# Certificates


@every_api
@both_loops
def test_a_certificate_from_the_named_file_is_trusted(Fake, backend):
    with Fake("One two.", tls=certified()) as fake:
        assert text(anyio.run(collect, fake.model(), backend=backend)) == "One two."


async def test_a_certificate_from_the_named_folder_is_trusted(monkeypatch, tmp_path):
    name = x509.load_pem_x509_certificate(CA.cert_pem.bytes()).subject.public_bytes()[2:]
    CA.cert_pem.write_to_path(tmp_path / f"{hashlib.sha1(name).digest()[3::-1].hex()}.0")  # as `openssl rehash` does
    monkeypatch.delenv("SSL_CERT_FILE")
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
    with FakeChat(tls=certified()) as fake:
        assert text(await collect(fake.model())) == "Hello."


@pytest.mark.parametrize("flaw", ["another CA", "another host", "the system's CAs"])
async def test_no_request_goes_to_a_server_that_cannot_prove_who_it_is(flaw, monkeypatch):
    if flaw == "the system's CAs":
        monkeypatch.delenv("SSL_CERT_FILE")
        monkeypatch.delenv("SSL_CERT_DIR", raising=False)
    tls = certified("other.test" if flaw == "another host" else "127.0.0.1", trustme.CA() if "r CA" in flaw else CA)
    with FakeChat(tls=tls) as fake:
        _, error = await until_failure(fake.model())
    assert "certificate is not trusted" in error.cause and fake.requests == []


async def test_the_file_of_certificates_is_read_once_and_named_if_it_is_missing(trusted):
    with FakeChat(tls=certified()) as first, FakeChat(tls=certified()) as second:
        model = first.model()
        await collect(model)
        trusted.unlink()
        assert text(await collect(second.model())) == "Hello."
        await model.aclose()
        _, error = await until_failure(model)
    assert "SSL_CERT_FILE" in error.cause


async def test_a_server_that_never_shakes_hands_times_out(monkeypatch):
    monkeypatch.setattr(transfer, "CONNECT_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        _, error = await until_failure(FakeChat.adapter("m", base_url=f"https://127.0.0.1:{silent.getsockname()[1]}"))
    assert error.transient and "ConnectTimeout" in error.cause


# Proxies and redirects


@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "all_proxy"])
async def test_https_goes_through_the_proxy_which_sees_no_key(variable, monkeypatch):
    with FakeChat(Status(503), "Hi", tls=certified()) as fake, proxy_to(fake) as (address, heads):
        monkeypatch.setenv(variable, f"http://ada:secret@{address}")
        model = fake.model()
        _, error = await until_failure(model)
        assert text(await collect(model)) == "Hi"
        await model.aclose()
    assert (error.detail.status, error.retry_after) == (503, None), "the proxy's headers are not the provider's"
    assert heads[0].startswith("CONNECT") and base64.b64encode(b"ada:secret").decode() in heads[0]
    assert KEY not in heads[0] and "proxy-authorization" not in fake.requests[0].headers


@both_ways
@pytest.mark.parametrize(
    ("host", "no_proxy", "proxied"),
    [
        ("127.0.0.1", "other.test", 1),
        ("127.0.0.1", "other.test, 127.0.0.1", 0),
        ("127.0.0.1", "127.0.0.0/8", 0),
        ("127.0.0.1", "10.0.0.0/8,::1", 1),
        ("localhost", "other.test,*", 0),
        ("localhost", "localhost:{port}", 0),
        ("localhost", "localhost:1", 1),
        ("localhost", "http://localhost", 0),
        ("localhost", "https://localhost", 1),
        ("localhost", "host,,", 1),
        ("localhost", "*.localhost", 1),
    ],
)
async def test_plain_http_goes_through_the_proxy_unless_its_host_is_exempt(way, host, no_proxy, proxied, monkeypatch):
    with FakeChat() as fake, proxy_to(fake) as (address, heads):
        monkeypatch.setenv("HTTP_PROXY", address)
        monkeypatch.setenv("NO_PROXY", no_proxy.format(port=fake.origin.rpartition(":")[2]))
        fake.url = fake.url.replace("127.0.0.1", host)
        model = model_of(fake, way)
        assert text(await collect(model)) == "Hello."
        await model.aclose()
    assert len(heads) == proxied


@pytest.mark.parametrize("no_proxy", ["*.example.test", ".example.test", "Example.test", "example.test:443"])
def test_a_domain_exempts_the_hosts_below_it(no_proxy, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "127.0.0.1:1")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert proxy_for(urlsplit("https://llm.example.test/v1")) == ""
    assert proxy_for(urlsplit("https://another-example.test/v1")) == "127.0.0.1:1"


@pytest.mark.parametrize(("status", "transient"), [(407, False), (502, True)])
async def test_a_proxy_that_refuses_is_named(status, transient, monkeypatch):
    with FakeChat(tls=certified()) as fake, proxy_to(fake, status) as (address, _):
        monkeypatch.setenv("HTTPS_PROXY", address)
        _, error = await until_failure(fake.model())
    assert f"the proxy answered HTTP {status}" in error.cause and error.transient == transient


@every_api
@both_ways
@pytest.mark.parametrize("status", [302, 307])
async def test_a_redirect_to_another_origin_is_not_followed(Fake, way, status):
    with Fake() as other, Fake(Status(status, headers={"location": other.origin + Fake.dialect.path})) as fake:
        _, error = await until_failure(model_of(fake, way, headers={"api-key": KEY}))
    assert other.requests == [] and not error.transient
    assert "base_url" in error.cause and other.origin in error.detail.message


@both_ways
async def test_a_redirect_within_the_origin_is_followed_but_not_for_ever(way):
    moved = Status(308, headers={"location": "/v2/chat/completions"})
    with FakeChat(moved, "Hi", moved) as fake:
        assert text(await collect(model_of(fake, way))) == "Hi"
        _, error = await until_failure(model_of(fake, way))
    assert (fake.requests[1].path, fake.requests[1].body) == ("/v2/chat/completions", fake.requests[0].body)
    assert "HTTP 308" in error.cause and len(fake.requests) == 6


# What is sent


@every_api
async def test_a_direct_request_says_what_the_sdks_would(Fake, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "org-1")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "project-1")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-One: 1\nX-Team: b")
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Two: 2\nX-Team: b")
    with Fake() as fake:
        for way in "direct", "sdk":
            await collect(model_of(fake, way, headers={"X-Team": "a", "X-Empty": ""}), ask(user("Long. " * 200_000)))
    about_the_client = ("x-stainless", "user-agent", "accept-encoding", "connection", "content-length")
    direct, sdks = (
        (request.path, request.body, {k: v for k, v in request.headers.items() if not k.startswith(about_the_client)})
        for request in fake.requests
    )
    assert direct == sdks


async def test_a_base_url_keeps_its_query_and_its_login():
    with FakeChat() as fake:
        await collect(fake.adapter("m", base_url=fake.url.replace("//", "//ada:s%40me@") + "/?api-version=1"))
    assert fake.requests[0].path == "/v1/chat/completions?api-version=1"
    assert fake.requests[0].headers["authorization"] == f"Basic {base64.b64encode(b'ada:s@me').decode()}"


async def test_a_space_in_a_base_url_is_escaped_and_a_bad_host_is_not_tried_again():
    with FakeChat() as fake:
        await collect(fake.adapter("m", base_url=f"{fake.url}/my model"))
        _, error = await until_failure(fake.adapter("m", base_url=f"{fake.origin} x/v1"))
    assert [request.path for request in fake.requests] == ["/v1/my%20model/chat/completions"]
    assert "base_url" in error.cause and not error.transient


@both_ways
async def test_a_request_whose_kept_connection_closes_with_no_answer_is_sent_once_for_each_on_record(way):
    kept = 8 if way == "direct" else 1
    together = threading.Barrier(kept, timeout=30)

    def answer(request):
        if request.turns[-1][1] == "Hi":
            together.wait()
        elif request.port in {earlier.port for earlier in fake.requests[:kept]}:
            raise ConnectionAbortedError
        return "Hello."

    with FakeChat(answer) as fake:
        model = model_of(fake, way)
        async with anyio.create_task_group() as tasks:
            for _ in range(kept):
                tasks.start_soon(collect, model)
        result = await agent_of(model).generate("Go")
    assert (result.text, len(fake.requests) - kept, len(result.requests)) == ("Hello.", 2, 2)


async def test_a_key_with_a_line_break_is_refused_and_not_quoted():
    with FakeChat() as fake:
        _, error = await until_failure(fake.adapter("m", base_url=fake.url, api_key=f"{KEY}\n"))
    assert "'authorization' holds a line break" in error.cause and KEY not in error.cause
    assert not error.transient and fake.requests == []


async def test_a_header_that_is_no_string_is_named():
    with FakeChat() as fake:
        _, error = await until_failure(fake.model(headers={"x-count": 1}))
    assert "'x-count' must be a string" in error.cause and not error.transient


def test_with_tracing_on_an_sdk_that_the_app_has_imported_makes_the_request():
    program = """if True:
        import asyncio, sys
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        from perdure.adapters import Agent, models

        trace.set_tracer_provider(TracerProvider())
        agent = Agent("test", model=models.OpenAIChat("m", base_url=sys.argv[1]))
        asyncio.run(agent.generate("Hi"))
        import openai
        asyncio.run(agent.generate("Hi"))
    """
    with FakeChat() as fake:
        subprocess.run([sys.executable, "-c", program, fake.url], check=True)
    assert ["OpenAI" in request.headers["user-agent"] for request in fake.requests] == [False, True]


# Reading


async def test_no_compression_is_asked_for_and_an_unknown_encoding_is_ignored():
    with FakeChat(Raw([chat_event("Hi", "stop")], {"content-encoding": "utf-8"})) as fake:
        assert text(await collect(fake.model())) == "Hi"
    assert fake.requests[0].headers["accept-encoding"] == "identity"


@both_loops
def test_a_reader_that_waits_makes_the_provider_wait_and_loses_nothing(backend):
    pieces = 2000
    written = []

    def events():
        for number in range(pieces):
            written.append(number)
            yield chat_event(f"{number:032768}")
        yield chat_event("", "stop")

    async def read(model):
        async with aclosing(model.stream(ask())) as stream:
            first = await anext(stream)
            async with anyio.create_task_group() as others:  # another stream goes on meanwhile
                others.start_soon(collect, model)
            seen = 0
            while seen < len(written):
                seen = len(written)
                await anyio.sleep(0.3)
            assert len(written) < pieces / 2
            return text([first, *[event async for event in stream]])

    with FakeChat(Raw(events()), "Hi", tls=certified()) as fake:
        whole = anyio.run(read, fake.model(), backend=backend)
    assert whole == "".join(f"{number:032768}" for number in range(pieces))


@both_loops
def test_each_token_is_shown_though_none_follows_it_and_a_stop_hangs_up(backend):
    words = ["a", "b", "c", "d", "e"]
    seen = {word: threading.Event() for word in words}

    async def talk(fake):
        agent = agent_of(fake.model())
        async with Runtime(agent, "sqlite://") as runtime:
            chat = runtime.chat(agent, "chat")
            with anyio.fail_after(30):
                async for chunk in chat.follow(await chat.send("Hi")):
                    if chunk["type"] == "text-delta":
                        seen[chunk["delta"]].set()
                    if chunk.get("delta") == words[-1]:
                        await chat.stop()
            assert await anyio.to_thread.run_sync(fake.requests[0].hung_up.wait, 10)

    script = [item for word in words for item in (word, seen[word])]
    with FakeChat([*script, Pause(math.inf)], tls=certified()) as fake:
        anyio.run(talk, fake, backend=backend)


@both_loops
@pytest.mark.parametrize("wrapped", [False, True])
def test_many_streams_each_keep_their_own_events_in_order(backend, wrapped):
    streams = 40 if wrapped else pump.MANY_STREAMS + 20
    all_flowing = threading.Event()
    flowing = set()

    def answer(request):
        name = request.turns[-1][1]
        return [f"{name} ", Pause(0.1), f"{name} ", all_flowing, f"{name} " * 6, Reasoning("Hm hm "), f"{name}! " * 8]

    async def talk(fake):
        agent = agent_of(Fallback(fake.model(), fake.model()) if wrapped else fake.model())
        said = {}

        async def one(name):
            chat = runtime.chat(agent, name)
            request = await chat.send(name)
            shown = ""
            async for chunk in chat.follow(request):
                shown += chunk.get("delta", "")
                if shown.count(name) == 2:
                    flowing.add(name)
                if len(flowing) == streams:
                    all_flowing.set()
            result = await chat.result(request)
            said[name] = [part["text"] for part in result.message["parts"] if "text" in part]

        async with Runtime(agent, "sqlite://") as runtime, anyio.create_task_group() as tasks:
            for number in range(streams):
                tasks.start_soon(one, f"n{number}")
        return said

    with FakeChat(answer, rate=100, tls=certified()) as fake:
        said = anyio.run(talk, fake, backend=backend)
    assert said == {f"n{n}": [f"n{n} " * 8, "Hm hm ", f"n{n}! " * 8] for n in range(streams)}
    assert len(fake.requests) == streams


def test_tokens_come_over_https_under_uvicorn(trusted, tmp_path):
    with FakeChat("One two three.", rate=100, tls=certified()) as fake:
        env = {"OPENAI_BASE_URL": fake.url, "OPENAI_API_KEY": KEY, "BENCHMARK_MODEL": "OpenAIChat"}
        with Server("benchmarks.https_agent:agent", f"sqlite:///{tmp_path}/chat.db", kind="asgi", env=env) as server:
            body = httpx2.post(
                f"{server.url}/api/chat/chat", json={"id": "c", "messages": [user("Hi")]}, timeout=30
            ).text
    chunks = [json.loads(line[6:]) for line in body.splitlines() if line.startswith("data: {")]
    assert "".join(chunk.get("delta", "") for chunk in chunks) == "One two three."
