"""A real server process on loopback, to start, kill and start again."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx2

from tests.support.ports import free_port, is_open

ROOT = Path(__file__).parents[2]


def until(condition, what="a condition", timeout=30):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.01)
    return value


class Server:
    """`kind` is "trio" (`perdure serve`), "asgi" (uvicorn and FastAPI) or "demo". `settings` are those of `App`."""

    def __init__(self, target, store, *, kind="trio", env=None, args=(), **settings):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.ws_url = f"ws://127.0.0.1:{self.port}"
        self.process = None
        self.http = httpx2.Client(base_url=self.url, trust_env=False, verify=False, timeout=30)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._env = {**os.environ, **(env or {})}
        if kind == "asgi":
            self._env |= {"TEST_TARGET": target, "TEST_STORE": store, "TEST_SETTINGS": json.dumps(settings)}
            command = ["uvicorn", "--factory", "tests.support.asgi_host:create", "--no-access-log"]
        else:
            command = ["perdure.adapters", *(["demo"] if kind == "demo" else ["serve", target]), "--store", store]
            command += [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        self._command = [sys.executable, "-m", *command, "--port", str(self.port), *args]

    def __enter__(self):
        return self.start()

    def __exit__(self, kind, *_):
        if self.process:
            self.kill()
        if kind:
            print(self.log[-5000:], file=sys.stderr)
        self.http.close()
        self._log.close()

    @property
    def log(self):
        return os.pread(self._log.fileno(), 2**26, 0).decode(errors="replace")

    def start(self):
        self.process = subprocess.Popen(self._command, cwd=ROOT, env=self._env, stdout=self._log, stderr=self._log)
        until(self._listening, "the port to open", timeout=60)
        return self

    def kill(self, number=signal.SIGKILL):
        """Send a signal, and return the exit status."""
        process, self.process = self.process, None
        process.send_signal(number)
        try:
            return process.wait(60)
        finally:
            process.kill()

    def restart(self, number=signal.SIGKILL):
        self.kill(number)
        self.start()

    def messages(self, agent, conversation, **options):
        return self.http.get(f"/agents/{agent}/{conversation}/get-messages", **options).raise_for_status().json()

    def _listening(self):
        assert self.process.poll() is None, f"the server exited:\n{self.log}"
        return is_open(self.port)
