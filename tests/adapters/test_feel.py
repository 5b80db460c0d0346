"""What a user's type checker, imports and own tests meet."""

import re
import subprocess
import sys

import pytest
from starlette.testclient import TestClient

from perdure import adapters
from perdure.adapters import App
from tests.adapters.scenes import scripted
from tests.support.server import ROOT

TYPED = """
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import assert_type

from perdure.adapters import Agent, App, Mcp, tool
from perdure.adapters.models import ScriptedModel

@tool
def price(item: str) -> int:
    return 1

@tool(idempotent=True)
async def stock(item: str, *, shelf: int = 0) -> float:
    return 1

@asynccontextmanager
async def pool() -> AsyncIterator[str]:
    yield "pool"

async def main() -> None:
    assert_type(price("tea"), int)
    assert_type(await stock("tea", shelf=2), float)
    assert_type(price.name, str)
    price(3)  # wrong
    await stock("tea", shlef=2)  # wrong

model = ScriptedModel("Hi.")
agent = Agent("a", model=model, tools=[price, stock, Mcp(["files"])], vocabulary="ag-ui", lifespan=pool)
Agent("a", model=model, vocabulary="aisdk")  # wrong
Agent("a", model=model, tools=[main])  # wrong
Agent("a", model=model, lifespan=pool())  # wrong
tool(idempotnet=True)  # wrong
App(agent, graec=3)  # wrong
"""


def run(*arguments, cwd):
    return subprocess.run([sys.executable, "-m", *arguments], cwd=cwd, capture_output=True, text=True).stdout


@pytest.mark.timeout(600)
def test_mypy_finds_each_mistake_and_nothing_else(tmp_path):
    (tmp_path / "sample.py").write_text(TYPED)
    printed = run("mypy", tmp_path / "sample.py", cwd=ROOT)  # from the root, for its settings and its cache
    found = {int(line) for line in re.findall(r"sample\.py:(\d+): error", printed)}
    assert found == {at for at, line in enumerate(TYPED.splitlines(), 1) if line.endswith("# wrong")}, printed


def test_the_tests_in_the_docs_pass(tmp_path):
    samples = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/testing.md").read_text(), re.M | re.S)
    for number, sample in enumerate(samples):
        (tmp_path / f"test_{number}.py").write_text(sample)
    printed = run("pytest", "-q", "--disable-plugin-autoload", cwd=tmp_path)
    assert re.search(rf"^{''.join(samples).count('def test_')} passed", printed, re.M), printed


def test_each_exception_that_the_docs_name_is_exported():
    docs = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    modules = [module for name, module in sys.modules.items() if name.startswith("perdure.")]
    classes = {value for module in modules for value in vars(module).values() if isinstance(value, type)}
    ours = [kind for kind in classes if issubclass(kind, Exception) and kind.__module__.startswith("perdure.")]
    named = {kind.__name__ for kind in ours if re.search(rf"`{kind.__name__}\b", docs)}
    assert "TurnFailed" in named
    assert named <= {*adapters.__all__, *adapters.models.__all__}


def test_a_forwarded_request_is_not_taken_for_the_test_client():
    with TestClient(App(scripted("Hi."), "sqlite://")) as client:
        assert client.get("/agents/test/c/get-messages").status_code == 200
        assert client.get("/agents/test/c/get-messages", headers={"x-forwarded-for": "testclient"}).status_code == 403
