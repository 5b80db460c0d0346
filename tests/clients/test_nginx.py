"""Behind nginx with only `proxy_pass`, which speaks HTTP/1.0, rewrites `Host` and adds no header."""

import signal

import httpx2
import pytest

from tests.support.nginx import nginx_before
from tests.support.server import Server
from tests.support.tab import user


@pytest.fixture(scope="module", params=["trio", "asgi"])
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nginx")
    store = f"sqlite:///{folder}/chat.db"
    env = {"GATES": str(folder)}
    with Server("tests.clients.agents:guarded", store, kind=request.param, env=env, grace=0.1) as server:
        yield server


@pytest.fixture(scope="module")
def proxied(server):
    headers = {"authorization": "Bearer token"}
    with nginx_before(server) as nginx, httpx2.Client(base_url=nginx.url, headers=headers, trust_env=False) as http:
        http.timeout = 30
        yield http


def test_an_agent_with_no_hook_serves_nobody_through_it(server, proxied):
    assert server.messages("ai-sdk", "local") == []
    assert proxied.get("/agents/ai-sdk/local/get-messages").status_code == 403
    assert proxied.post("/api/ai-sdk/chat", json={"id": "local", "messages": [user("hello")]}).status_code == 403


def test_a_whole_reply_ends_cleanly(proxied):
    response = proxied.post("/api/guarded/chat", json={"id": "whole", "messages": [user("hello")]})
    assert response.text.endswith("data: [DONE]\n\n")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_reply_that_is_cut_breaks_the_response(server, proxied, number):
    with proxied.stream("POST", "/api/guarded/chat", json={"id": number.name, "messages": [user("story")]}) as response:
        lines = response.iter_lines()
        next(line for line in lines if "first." in line)
        server.restart(number)
        with pytest.raises(httpx2.TransportError):
            list(lines)
