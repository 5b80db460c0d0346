import os
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx2

from tests.support.postgres import free_port
from tests.support.server import ROOT, until


@contextmanager
def started(folder, log):
    port = free_port()
    env = os.environ | {"PORT": str(port), "MODEL": "", "PERDURE_STORE": "sqlite:///support.db"}
    command = [sys.executable, ROOT / "examples" / "fastapi_app" / "app.py"]
    with (
        subprocess.Popen(command, cwd=folder, env=env, stdout=log) as process,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30) as http,
    ):

        def is_up():
            assert process.poll() is None
            with suppress(httpx2.ConnectError):
                return http.get("/chat/healthz").is_success

        try:
            until(is_up, "the app", timeout=60)
            yield http
        finally:
            process.kill()


def test_a_ticket_is_answered_across_a_sigkill_with_one_refund(tmp_path):
    with (tmp_path / "log").open("a") as log:
        with started(tmp_path, log) as http:
            assert http.get("/tickets/t1").status_code == 404
            http.post("/tickets/t1", json={"text": "Order 1042 arrived broken."}).raise_for_status()
            with http.stream("GET", "/chat/api/support/chat/t1/stream") as stream:
                assert any("text-delta" in line for line in stream.iter_lines())
        with started(tmp_path, log) as http:
            ticket = http.get("/tickets/t1").json()
    assert ticket["outcome"] == "completed"
    assert ticket["text"].count("Your lantern") == ticket["text"].count("three days to show") == 1
    assert (tmp_path / "log").read_text().count("Refunding") == 1
