"""Runs a Node script of this folder against a server, and answers its questions. See `harness.mjs`."""

import fcntl
import json
import os
import shutil
import subprocess
from pathlib import Path

from perdure.core.codecs.ag_ui.messages import to_ag_ui, to_tanstack
from tests.support.node import npm_install
from tests.support.server import ROOT

HERE = Path(__file__).parent
FORMATS = {"ui": list, "ag-ui": to_ag_ui, "tanstack": to_tanstack}


def prepare(folder):
    """Put the scripts and our packages beside one `node_modules`, as in an app. Returns the path of `node`."""
    node = npm_install(HERE, "--legacy-peer-deps", "--ignore-scripts")
    shutil.copytree(ROOT / "clients" / "tanstack-bridge", folder / "bridge", ignore=lambda *_: ["node_modules"])
    shutil.copytree(ROOT / "clients" / "react", folder / "perdure-react", ignore=lambda *_: ["node_modules"])
    for script in [*HERE.glob("*.mjs"), *HERE.glob("*.jsx")]:
        shutil.copy(script, folder)
    (folder / "node_modules").symlink_to(HERE / "node_modules")
    return node


def run_script(name, folder, server, **settings):
    """The outcome of each case, by name: its `result`, or its `error`."""
    outcomes, log = {}, folder / "node.log"
    answers = {
        "stored": lambda agent, conversation, format: FORMATS[format](server.messages(agent, conversation)),
        "kill": server.kill,
        "start": lambda: server.start().port,
        "report": outcomes.__setitem__,
    }
    command = [prepare(folder), "--experimental-strip-types", name, json.dumps({"url": server.url, **settings})]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": folder}
    with log.open("w") as errors, subprocess.Popen(command, stderr=errors, **pipes) as node:
        try:
            for line in node.stdout:
                question, *arguments = json.loads(line)
                print(json.dumps(answers[question](*arguments)), file=node.stdin, flush=True)
            assert node.wait(30) == 0, log.read_text()[-5000:]
        finally:
            node.kill()
    return outcomes


def once(tmp_path_factory, name, run):
    """`run(folder)`'s result. Of the processes of one test run, only the first to ask runs it."""
    shared = tmp_path_factory.getbasetemp()
    with ((shared.parent if "PYTEST_XDIST_WORKER" in os.environ else shared) / f"{name}.json").open("a+") as kept:
        fcntl.flock(kept, fcntl.LOCK_EX)
        if kept.seek(0, os.SEEK_END) == 0:
            json.dump(run(tmp_path_factory.mktemp(name)), kept)
        kept.seek(0)
        return json.load(kept)


def result(outcome):
    assert "error" not in outcome, outcome["error"]
    return outcome.get("result")
