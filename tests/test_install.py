"""Installed outside the checkout, the demo runs."""

import shutil
import signal
import subprocess

import httpx2
import pytest

from tests.support.ports import free_port
from tests.support.programs import missing
from tests.support.server import until
from tests.support.source import copy_of_the_source


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.fixture
def source(tmp_path):
    """A repository that holds the working tree's packages."""
    if not shutil.which("git"):
        missing("git", "apt install git")
    folder = copy_of_the_source(tmp_path / "source")
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], ["commit", "-m", "Source"]):
        run(*git, *step, cwd=folder)
    return folder


@pytest.mark.timeout(300)
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_demo_runs_when_installed_from(origin, source, tmp_path):
    requirement = f"git+{source.as_uri()}"
    if origin == "wheel":
        run("uv", "build", "--wheel", "--out-dir", tmp_path, cwd=source)
        [requirement] = tmp_path.glob("*.whl")
    run("uv", "venv", "env", cwd=tmp_path)
    run("uv", "pip", "install", "--python", "env", requirement, cwd=tmp_path)
    shutil.rmtree(source)
    installed = next(tmp_path.glob("env/lib/*/site-packages"))
    assert not any((installed / name).exists() for name in ("core", "storage", "adapters", "tests"))
    port = free_port()
    command = [tmp_path / "env/bin/perdure", "demo", "--port", str(port)]
    client = httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)
    with client, subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as demo:
        try:
            assert str(port) in demo.stdout.readline()
            assert "Kill the server" in client.get("/").text
            assert client.get("/page.js").status_code == client.get("/page.css").status_code == 200
            assert client.post("/start", json={"text": "hi"}).json() == {"started": True}
            until(lambda: client.get("/status").json()["bufferedChars"] > 0)
        finally:
            demo.send_signal(signal.SIGINT)
    assert demo.returncode == 0
