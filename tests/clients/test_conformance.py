"""Each unmodified npm client against each server. A scenario ends with the client holding the stored messages."""

import re
import subprocess

import pytest

from tests.clients.scripts import once, prepare, result, run_script
from tests.support.node import find_node
from tests.support.server import ROOT, Server

pytestmark = pytest.mark.timeout(400)

ALL = ("useAgentChat", "useChat", "ChatClient", "bridge", "HttpAgent")
SOCKETS = ("useAgentChat", "bridge")
SCENARIOS = {
    "two plain turns": ALL,
    "a reload mid-stream": ALL,
    "a reload after the end": ALL,
    "a late probe": SOCKETS,
    "two tabs": ALL,
    "a kill and a continuation": ALL,
    "a kill and an end before the client is back": ALL,
    "a kill and a replacement": ALL,
    "a stall and a replacement": ALL,
    "a stop": ALL,
    "a stop after a reload": ALL,
    "a stop during a tool": ALL,
    "a tool call": ALL,
    "no text after a tool": ALL,
    "a catch-up from an answered message": ("HttpAgent",),
    "a client-side tool": ALL,
    "a client-side tool after a reload": ALL,
    "an approval": ALL,
    "a denial": ALL,
    "an approval after a kill and a reload": ALL,
    "an approval while a probe is late": SOCKETS,
    "a denial while a probe is late": SOCKETS,
    "a client-side tool in two tabs": SOCKETS,
    "an approval while the server is down": SOCKETS,
    "a send while the server is down": (*SOCKETS, "useChat", "HttpAgent"),
    "a kill after an approval": ALL,
    "a kill after an approval, and an end before the client is back": ALL,
    "an approval beside a client-side tool": ALL,
    "a failure": ALL,
    "a failure while away": ALL,
    "the wrong vocabulary": ALL,
    "a new tab at every point": ALL,
    "a regenerate": ("useAgentChat", "useChat", "ChatClient", "bridge"),
    "an edit": ("useAgentChat", "useChat"),
    "a clear": ("useAgentChat",),
    "a queued send": SOCKETS,
    "a queued send from another tab": SOCKETS,
    "a return during a later turn": ("bridge",),
    "a refused message": ("bridge",),
    "a repeated POST": ("ChatClient",),
    "a broken link at every cursor": ("ChatClient",),
}
CASES = [(client, scenario) for scenario, clients in SCENARIOS.items() for client in clients]


@pytest.fixture(scope="module", params=["trio", "asgi"])
def outcomes(request, tmp_path_factory):
    selected = {
        (item.callspec.params["client"], item.callspec.params["scenario"])
        for item in request.session.items
        if getattr(item, "function", None) is test_the_client_ends_with_the_stored_messages
    }

    def run(folder):
        store, env = f"sqlite:///{folder}/chat.db", {"GATES": str(folder)}
        prefix = "/chat" if request.param == "asgi" else ""
        env |= {"TEST_PREFIX": prefix, "TEST_MIDDLEWARES": "1"}
        with Server("tests.clients.agents:agents", store, kind=request.param, env=env) as server:
            server.http.base_url = server.url = server.url + prefix
            return run_script("conformance.mjs", folder, server, gates=str(folder), cases=sorted(selected))

    find_node()
    return once(tmp_path_factory, f"conformance-{request.param}", run)


@pytest.mark.parametrize(("client", "scenario"), CASES)
def test_the_client_ends_with_the_stored_messages(outcomes, client, scenario):
    result(outcomes[f"{client}: {scenario}"])


def test_the_bridge_passes_the_strict_type_check(tmp_path):
    command = [prepare(tmp_path), "node_modules/typescript/bin/tsc", "--project", "bridge"]
    checked = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_the_documented_samples_pass_the_strict_type_check(tmp_path):
    node = prepare(tmp_path)
    samples = re.findall(r"^```(tsx?)\n(.*?)^```", (ROOT / "docs/clients.md").read_text(), re.DOTALL | re.MULTILINE)
    assert len(samples) >= 5
    (tmp_path / "package.json").write_text('{"type": "module"}')
    files = [f"sample{index}.{suffix}" for index, (suffix, _) in enumerate(samples)]
    for name, (_, code) in zip(files, samples, strict=True):
        code = code.replace('"perdure-tanstack-bridge"', '"./bridge/index.ts"')
        (tmp_path / name).write_text(f"{code}declare const server: string, conversation: string;\n")
    options = "--strict --noEmit --skipLibCheck --allowImportingTsExtensions --target es2023 --module preserve"
    command = [node, "node_modules/typescript/bin/tsc", *options.split(), *files]
    checked = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
