"""Each npm client against a server. A scenario ends with the client holding the stored messages."""

import re
import subprocess

import pytest

from tests.clients.scripts import once, prepare, result, run_script
from tests.support.node import find_node
from tests.support.server import ROOT, Server

pytestmark = pytest.mark.timeout(400)

OURS = ("usePerdureChat",)
OURS_ON_OLDER_SDKS = ("usePerdureChat 6.0", "usePerdureChat 7.0")
OLDER_SDKS = ("useChat 6.0", "useChat 7.0", *OURS_ON_OLDER_SDKS)
STOCK = ("useAgentChat", "useChat", "ChatClient", "bridge", "HttpAgent")
ALL = (*STOCK, *OURS)
SOCKETS = ("useAgentChat", "bridge")
SCENARIOS = {
    "two plain turns": ALL,
    "turns that bring no list": SOCKETS,
    "a send that crosses a list": ("useAgentChat",),
    "a send from onFinish after a reload": ("useAgentChat",),
    "only the last messages": ("useAgentChat", *OURS),
    "a reload mid-stream": ALL,
    "a reload after the end": ALL,
    "a late probe": SOCKETS,
    "two tabs": ALL,
    "a kill and a continuation": (*ALL, *OLDER_SDKS),
    "a kill and an end before the client is back": ALL,
    "a kill and a replacement": (*ALL, *OLDER_SDKS),
    "a stall and a replacement": (*ALL, *OLDER_SDKS),
    "a stop": ALL,
    "a stop after a reload": ALL,
    "a stop while a probe is late": SOCKETS,
    "a stop during a tool": (*ALL, *OURS_ON_OLDER_SDKS),
    "a tool call": ALL,
    "no text after a tool": ALL,
    "a catch-up from an answered message": ("HttpAgent",),
    "a client-side tool": ALL,
    "a client-side tool after a reload": ALL,
    "an approval": ALL,
    "a denial": (*ALL, *OURS_ON_OLDER_SDKS),
    "an approval after a kill and a reload": ALL,
    "an approval while a probe is late": SOCKETS,
    "a denial while a probe is late": SOCKETS,
    "a client-side tool in two tabs": (*ALL, *OLDER_SDKS),
    "a client-side tool whose tab goes": ALL,
    "a client-side tool, and then a reload": (*ALL, *OLDER_SDKS),
    "an approval just after a client-side tool's answer": ("useAgentChat",),
    "an approval before the socket is greeted": ("useAgentChat",),
    "an approval before a resume is answered": ("useChat",),
    "a send before a resume is answered": ("useChat",),
    "an approval that never arrived is asked for again": ("useChat",),
    "an approval while the server is down": (*SOCKETS, *OURS),
    "a send while the server is down": (*SOCKETS, *OURS, "useChat", "HttpAgent"),
    "a kill after an approval": (*ALL, *OURS_ON_OLDER_SDKS),
    "a kill after an approval, and an end before the client is back": ALL,
    "an approval beside a client-side tool": (*ALL, *OURS_ON_OLDER_SDKS),
    "a failure": (*ALL, *OURS_ON_OLDER_SDKS),
    "a failure while away": ALL,
    "the wrong vocabulary": ALL,
    "a new tab at every point": ALL,
    "a regenerate": ("useAgentChat", "useChat", "ChatClient", "bridge", *OURS, *OURS_ON_OLDER_SDKS),
    "an edit": ("useAgentChat", "useChat", *OURS),
    "a clear": ("useAgentChat",),
    "a queued send": SOCKETS,
    "a queued send from another tab": SOCKETS,
    "a return during a later turn": ("bridge",),
    "a refused message": ("bridge",),
    "an output with forbidden keys": ("useAgentChat", "useChat", "useChat 6.0", *OURS),
    "a send during a reply, then a reload and a kill": ("bridge", *OURS, *OURS_ON_OLDER_SDKS),
    "missed turns": OURS,
    "a link that loses things": OURS,
    "a stop while the server is down": OURS,
    "a stop at once": OURS,
    "callbacks come once": OURS,
    "a blank message": OURS,
    "a repeated POST": ("ChatClient",),
    "a broken link at every cursor": ("ChatClient",),
}
# A batch is one Node process and one server. In a larger one, clients with a deadline of their own miss it.
BATCHES = {"trio": STOCK, "asgi": STOCK, "asgi-ours": (*OURS, *OLDER_SDKS)}
CASES = [
    (batch, client, scenario)
    for batch, members in BATCHES.items()
    for scenario, clients in SCENARIOS.items()
    for client in clients
    if client in members
]


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    selected = {
        (item.callspec.params["client"], item.callspec.params["scenario"])
        for item in request.session.items
        if getattr(item, "function", None) is test_the_client_ends_with_the_stored_messages
        and item.callspec.params["outcomes"] == request.param
    }
    kind = request.param.removesuffix("-ours")

    def run(folder):
        store, env = f"sqlite:///{folder}/chat.db", {"GATES": str(folder)}
        prefix = "/chat" if kind == "asgi" else ""
        env |= {"TEST_PREFIX": prefix, "TEST_MIDDLEWARES": "1"}
        with Server("tests.clients.agents:agents", store, kind=kind, env=env) as server:
            server.http.base_url = server.url = server.url + prefix
            return run_script("conformance.mjs", folder, server, gates=str(folder), cases=sorted(selected))

    find_node()
    return once(tmp_path_factory, f"conformance-{request.param}", run)


@pytest.mark.parametrize(("outcomes", "client", "scenario"), CASES, indirect=["outcomes"])
def test_the_client_ends_with_the_stored_messages(outcomes, client, scenario):
    result(outcomes[f"{client}: {scenario}"])


@pytest.mark.parametrize("package", ["bridge", "perdure-react"])
def test_our_packages_pass_the_strict_type_check(tmp_path, package):
    command = [prepare(tmp_path), "node_modules/typescript/bin/tsc", "--project", package]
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
        code = code.replace('"perdure-react"', '"./perdure-react/index.ts"')
        (tmp_path / name).write_text(f"{code}declare const server: string, conversation: string;\n")
    options = "--strict --noEmit --skipLibCheck --allowImportingTsExtensions --target es2023 --module preserve"
    command = [node, "node_modules/typescript/bin/tsc", *options.split(), *files]
    checked = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
