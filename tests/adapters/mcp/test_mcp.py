"""MCP tools, against real servers: over stdio, over HTTP, and over HTTP with the sessions of the older protocol."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from perdure.adapters import CallSettings, File, Mcp, Runtime, tool
from perdure.adapters.mcp import connections
from tests.adapters.frameworks.scripted import on_asyncio
from tests.adapters.mcp.agents import SHOP, agent_with
from tests.adapters.scenes import chatting, eventually, results, states
from tests.support.ports import free_port, is_open
from tests.support.server import Server, until
from tests.support.tab import Tab

KEY = {"authorization": "Bearer open sesame"}


class Shop:
    def __init__(self, folder, transport):
        self.folder = folder
        self.transport = transport
        self.port = free_port()
        self.process = None

    def mcp(self, **terms):
        if self.transport == "stdio":
            return Mcp([sys.executable, SHOP, self.folder], **terms)
        return Mcp(f"http://127.0.0.1:{self.port}/mcp", **{"headers": KEY} | terms)

    def start(self):
        if self.transport != "stdio" and (self.process is None or self.process.poll() is not None):
            self.process = subprocess.Popen([sys.executable, SHOP, self.folder, str(self.port), self.transport])
            until(lambda: is_open(self.port), timeout=60)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def notes(self, kind):
        path = self.folder / "notes"
        return [line for line in path.read_text().splitlines() if line.startswith(kind)] if path.exists() else []

    @property
    def pid(self):
        return int((self.folder / "pid").read_text())


@pytest.fixture(scope="module")
def shops(tmp_path_factory):
    shops = {transport: Shop(tmp_path_factory.mktemp("shop"), transport) for transport in ("stdio", "http", "legacy")}
    yield shops
    for shop in shops.values():
        shop.kill()


@pytest.fixture
def shop(request, shops):
    shop = shops[getattr(request, "param", "http")]
    for name in ("notes", "go on", "status"):
        (shop.folder / name).unlink(missing_ok=True)
    shop.start()
    return shop


on_each_transport = pytest.mark.parametrize("shop", ["stdio", "http", "legacy"], indirect=True)


async def ask(chat, text):
    return await chat.result(await chat.send(text))


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@on_each_transport
@on_asyncio
async def test_results_images_errors_progress_and_a_stop_come_through(shop):
    async with chatting(agent_with(shop.mcp())) as chat:
        assert results((await ask(chat, 'charge {"cents": 5}')).message) == ["5 paid"]
        photographed = await ask(chat, 'photo {"size": 2000000}')
        assert results(photographed.message) == [["The shelf.", File(b"\x89" * 2_000_000, "image/png")]]
        assert results((await ask(chat, 'structured {"with_image": true}')).message) == [File(b"\x89", "image/png")]
        assert results((await ask(chat, 'structured {"with_image": false}')).message) == [{"data": "iQ=="}]

        refused = await ask(chat, "refuse")
        assert states(refused) == ["error", "error"]
        assert "The shop is closed." in results(refused.message)[0]

        invalid = await ask(chat, 'charge {"cents": "five"}')
        assert "$.cents: 'five' is not of type 'integer'" in results(invalid.message)[0]
        assert len(shop.notes("charged")) == 1

        chunks = chat.follow(await chat.send("pack"))
        while (await anext(chunks)).get("output") != {"progress": 50, "total": 50, "message": "box 50"}:
            pass
        await chunks.aclose()
        await chat.stop()
        await eventually(lambda: shop.notes("cancelled"))
        assert states(await chat.result()) == ["unknown"]


@on_each_transport
@on_asyncio
async def test_a_server_that_dies_in_a_call_leaves_it_unknown_and_one_that_dies_between_calls_costs_none(shop):
    async with chatting(agent_with(shop.mcp())) as chat:
        assert states(await ask(chat, 'charge {"cents": 5, "then": "die"}')) == ["unknown", "not-run"]
        assert len(shop.notes("charged")) == 1

        await eventually(lambda: not is_running(shop.pid))
        shop.kill()  # this waits until it is reaped, or `start` could take it for alive
        shop.start()
        assert states(await ask(chat, 'charge {"cents": 5}')) == ["ok"]

        os.kill(shop.pid, signal.SIGKILL)
        shop.kill()
        await eventually(lambda: not Path(f"/proc/{shop.pid}").exists())
        await anyio.wait_all_tasks_blocked()
        shop.start()
        assert states(await ask(chat, 'charge {"cents": 5}')) == ["ok"]
        assert len(set(shop.notes("charged"))) == len(shop.notes("charged")) == 3


@pytest.mark.parametrize("shop", ["stdio"], indirect=True)
@on_asyncio
async def test_a_server_that_hangs_is_killed_and_started_again(shop, monkeypatch):
    async with chatting(agent_with(shop.mcp())) as chat:
        await ask(chat, "whoami")
        hung = shop.pid
        monkeypatch.setattr(connections, "LIST_SECONDS", 0.5)
        await chat.send('charge {"cents": 5, "then": "freeze"}')
        await eventually(lambda: shop.notes("charged"))
        await chat.stop()
        await eventually(lambda: not is_running(hung))
        monkeypatch.undo()
        assert results((await ask(chat, 'charge {"cents": 6}')).message) == ["6 paid"]
        assert [call.state for call in await chat.calls()] == ["ok", "unknown", "ok"]
    assert shop.pid != hung
    assert len(shop.notes("charged")) == 2


@pytest.mark.parametrize("shop", ["stdio"], indirect=True)
@on_asyncio
async def test_a_server_that_is_silent_during_a_call_is_kept(shop, monkeypatch):
    monkeypatch.setattr(connections, "LIST_FRESH_SECONDS", 0)
    agent = agent_with(shop.mcp())
    async with Runtime(agent, "sqlite://") as runtime:
        chat = runtime.chat(agent, "chat")
        before = await ask(chat, "whoami")
        blocked = await chat.send('charge {"cents": 5, "then": "block"}')
        await eventually(lambda: shop.notes("charged"))
        monkeypatch.setattr(connections, "LIST_SECONDS", 0.2)
        await ask(runtime.chat(agent, "other"), "no-such-tool")  # its turn asks for the list, in vain
        monkeypatch.undo()
        (shop.folder / "go on").touch()
        assert results((await chat.result(blocked)).message) == ["5 paid"]
        assert results((await ask(chat, "whoami")).message) == results(before.message)


@on_asyncio
async def test_a_server_that_is_down_fails_only_its_own_calls(shop, caplog):
    @tool
    def local():
        return "here"

    never_up = [Mcp(["no-such-program"]), Mcp(f"http://127.0.0.1:{free_port()}/secret")]
    async with chatting(agent_with(local, shop.mcp(), *never_up)) as chat:
        assert states(await ask(chat, "stock_level")) == ["ok"]
        shop.kill()
        down = await ask(chat, 'charge {"cents": 5}')
        assert states(down) == ["error", "error"]
        assert "cannot be reached" in results(down.message)[0]
        assert results((await ask(chat, "local")).message) == ["here"]
    assert "no-such-program" in caplog.text
    assert "secret" not in caplog.text


@pytest.mark.parametrize(("status", "expected"), [(429, ["error", "error"]), (502, ["unknown", "not-run"])])
@on_asyncio
async def test_a_refusal_over_http_is_an_error_and_a_gateways_error_is_unknown(shop, status, expected):
    async with chatting(agent_with(shop.mcp())) as chat:
        await ask(chat, "stock_level")
        (shop.folder / "status").write_text(str(status))
        result = await ask(chat, 'charge {"cents": 5}')
    assert states(result) == expected
    assert str(status) in result.calls[0].error


@on_asyncio
async def test_a_wrong_key_is_logged_with_its_status(shop, caplog):
    await agent_with(shop.mcp(headers={"authorization": "Bearer wrong"})).generate("stock_level")
    assert "401" in caplog.text


@pytest.mark.parametrize(
    ("terms", "state"), [({}, "unknown"), ({"trust_hints": True}, "error"), ({"idempotent": ["stock.level"]}, "error")]
)
@on_asyncio
async def test_a_hint_counts_only_if_it_is_trusted(shop, terms, state):
    result = await agent_with(shop.mcp(timeout=0.05, **terms)).generate('stock_level {"wait": true}')
    assert states(result)[0] == state


async def test_only_the_chosen_tools_are_offered_under_their_prefix_and_on_trio_too(shop):
    @tool
    def shop_refuse():
        return "the agent's own"

    agent = agent_with(shop.mcp(tools=["stock.level", "refuse"], prefix="shop_"), shop_refuse)
    async with chatting(agent) as chat:
        assert results((await ask(chat, "shop_stock_level")).message) == ["7"]
        assert results((await ask(chat, "shop_refuse")).message) == ["the agent's own"]
        [hidden, _] = results((await ask(chat, 'shop_charge {"cents": 5}')).message)
        assert hidden.endswith("The tools are: shop_refuse, shop_stock_level.")


@pytest.mark.parametrize(
    ("gate", "looking"),
    [
        (["charge"], "completed"),
        (lambda name, arguments: name == "charge" and arguments["cents"] > 1, "completed"),
        (["chrage"], "waiting"),
    ],
    ids=["names", "function", "a misspelt name gates every tool"],
)
@on_asyncio
async def test_a_gated_call_waits_for_its_approval_across_a_restart(shop, tmp_path, gate, looking):
    agent = agent_with(shop.mcp(needs_approval=gate))
    async with chatting(agent, f"sqlite:///{tmp_path}/db") as chat:
        assert (await ask(chat, "stock_level")).outcome == looking
        waiting = await ask(chat, 'charge {"cents": 5}')
        assert waiting.outcome == "waiting"
    assert not shop.notes("charged")
    async with chatting(agent, f"sqlite:///{tmp_path}/db") as chat:
        assert states(await chat.result(await chat.approve(waiting.calls[0].id))) == ["ok"]


@pytest.mark.parametrize("shop", ["stdio"], indirect=True)
@on_asyncio
async def test_a_server_chosen_for_a_turn_is_shared_gets_only_its_own_environment_and_is_let_go(shop, monkeypatch):
    monkeypatch.setenv("PERDURE_TEST_SECRET", "hunter2")
    monkeypatch.setattr("perdure.adapters.mcp.connections.UNUSED_SECONDS", 2)
    agent = agent_with(prepare_call=lambda turn: CallSettings(tools=[shop.mcp(env={"SHOP_KEY": "ada"})]))
    async with chatting(agent) as chat:
        answers = [results((await ask(chat, "whoami")).message) for _ in range(2)]
        assert answers == [[f"{shop.pid} ada None"]] * 2
        await eventually(lambda: not is_running(shop.pid))


def test_a_kill_of_perdure_repeats_only_the_idempotent_call_and_leaves_no_server_behind(tmp_path):
    shop = Shop(tmp_path, "stdio")
    env = {"TEST_FOLDER": str(tmp_path)}
    with Server("tests.adapters.mcp.agents:served", f"sqlite:///{tmp_path}/db", env=env) as server:
        with Tab(server, "test", "pay") as paying, Tab(server, "test", "look") as looking:
            paying.ask('charge {"cents": 5, "then": "hang"}')
            looking.ask('stock_level {"wait": true}')
            until(lambda: shop.notes("charged") and shop.notes("looked"), timeout=60)
            first = shop.pid
            server.kill()
        (tmp_path / "go on").touch()
        server.start()
        [paid] = until(lambda: server.messages("test", "pay")[1:], timeout=60)
        [looked] = until(lambda: server.messages("test", "look")[1:], timeout=60)
        assert "unknown" in results(paid)[0]
        assert len(shop.notes("charged")) == 1
        assert results(looked) == ["7"]
        [look, again] = shop.notes("looked")
        assert look == again, "it has the same idempotency key"
        assert server.kill(signal.SIGTERM) == 0
    assert not is_running(shop.pid)
    until(lambda: not is_running(first))


@pytest.mark.parametrize(
    ("server", "terms", "cause"),
    [
        ("python files.py", {}, "a command as a list"),
        ([], {}, "a list of strings"),
        (["server"], {"headers": KEY}, "given as a URL"),
        (["server"], {"env": {"KEY": None}}, "the value of 'KEY'"),
        (["server"], {"needs_approval": "charge"}, "takes a list"),
        (["server"], {"prefix": "shop."}, "prefix="),
    ],
)
def test_bad_settings_name_their_cause(server, terms, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        Mcp(server, **terms)
