"""What `perdure serve` refuses, and how it says so."""

import os
import socket
import subprocess
import sys

import pytest

from tests.support.server import ROOT, Server

APP = """
from perdure.adapters import Agent
from perdure.adapters.models import ScriptedModel

agent = Agent("chat", model=ScriptedModel("Hello."))
"""


def serve(folder, *args):
    (folder / "app.py").write_text(APP)
    (folder / "logging.py").write_text(APP)
    command = [sys.executable, "-P", "-m", "perdure.adapters", "serve", *args]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["app:agent", "--host", "0.0.0.0"], "no authorize hook"),
        (["app:agent", "--allow-host", "chat.example"], "no authorize hook"),
        (["nowhere:agent"], "no module 'nowhere'"),
        (["/nowhere/app.py:agent"], "no file /nowhere/app.py"),
        (["logging.py:agent"], "the name of another module"),
        (["my.app.py:agent"], "its name has a dot"),
        ([".app:agent"], "not a module or a file"),
        (["app:missing"], "must be an Agent"),
        (["app:agent", "app.py"], "the same name"),
        (["app:agent", "--workers", "2"], "needs --store postgresql"),
        (["app:agent", "--store", "mysql://db"], "sqlite:///"),
    ],
)
def test_a_bad_command_line_names_its_cause(tmp_path, args, cause):
    result = serve(tmp_path, *args)
    assert result.returncode != 0
    assert cause in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("form", ["absolute", "above", "in a package"])
def test_a_file_outside_the_working_directory_is_served_and_imports_its_neighbours(tmp_path, form):
    (tmp_path / "neighbour.py").write_text(APP)
    file = tmp_path / "app.py"
    if form == "in a package":
        (tmp_path / "__init__.py").touch()
    file.write_text(f"from {'.' * (form == 'in a package')}neighbour import agent")
    path = os.path.relpath(file, ROOT) if form == "above" else file
    with Server(f"{path}:agent", "sqlite://") as server:
        assert server.messages("chat", "c") == []


def test_a_port_in_use_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = serve(tmp_path, "app:agent", "--port", str(taken.getsockname()[1]))
    assert "Cannot listen" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_proxy_on_this_machine_is_served_under_its_allowed_names(tmp_path):
    args = ["--open", "--allow-host", "chat.example", "--allow-origin", "https://app.example"]
    with Server("tests.adapters.asgi.agents:unguarded", f"sqlite:///{tmp_path}/chat.db", args=args) as server:
        proxied = {"host": "chat.example", "origin": "https://app.example", "x-forwarded-for": "203.0.113.9"}
        assert server.messages("sdk", "c", headers=proxied) == []
        assert server.http.get("/healthz", headers=proxied | {"host": "other.example"}).status_code == 403
