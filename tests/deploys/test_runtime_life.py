"""A `Runtime` at the ends of its life."""

import subprocess
import sys

import anyio
import pytest

from perdure.adapters import Runtime, ShuttingDown, StreamBroken
from tests.adapters.scenes import on_both_loops, scripted, store_in
from tests.deploys.shop import FIRST_HALF, Shop, until_shown


async def follow(chat):
    return [chunk async for chunk in chat.follow()]


CALLS = {
    "send": lambda chat: chat.send("Hi"),
    "approve": lambda chat: chat.approve("call"),
    "answer": lambda chat: chat.answer("call", "output"),
    "stop": lambda chat: chat.stop(),
    "follow": follow,
    "result": lambda chat: chat.result(),
    "messages": lambda chat: chat.messages(),
    "archived": lambda chat: chat.archived(),
    "calls": lambda chat: chat.calls(),
    "import_messages": lambda chat: chat.import_messages([{"role": "user", "parts": [{"type": "text", "text": "a"}]}]),
    "delete": lambda chat: chat.delete(),
}

USES_A_YIELD_FIXTURE = """
import pytest
import pytest_asyncio

from perdure.adapters import Agent, Runtime
from perdure.adapters.models import ScriptedModel

agent = Agent("support", model=ScriptedModel("Hello."))


@pytest_asyncio.fixture(params={urls!r})
async def runtime(request):
    async with Runtime(agent, request.param) as runtime:
        yield runtime


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared():
    async with Runtime(agent, "sqlite://") as runtime:
        yield runtime


async def reply_in(chat):
    return (await chat.result(await chat.send("Hi"))).text


@pytest.mark.asyncio
async def test_with_a_runtime_of_its_own(runtime):
    assert await reply_in(runtime.chat(agent, "c")) == "Hello."


@pytest.mark.asyncio(loop_scope="module")
@pytest.mark.parametrize("conversation", ["first", "second"])
async def test_with_a_shared_runtime(shared, conversation):
    assert await reply_in(shared.chat(agent, conversation)) == "Hello."
"""

PYTEST_INI = """
[pytest]
addopts = --disable-plugin-autoload -p pytest_asyncio.plugin
asyncio_default_fixture_loop_scope = function
filterwarnings = error
"""


async def assert_every_call_raises(*chats):
    for chat in chats:
        for call in CALLS.values():
            with anyio.fail_after(5), pytest.raises(ShuttingDown):
                await call(chat)


@on_both_loops
async def test_every_call_raises_after_a_handover_and_after_the_runtime_has_closed(store_url):
    agent = scripted("Hello.")
    async with Runtime(agent, store_url) as runtime:
        used = runtime.chat(agent, "used")
        unused = runtime.chat(agent, "unused")
        await used.result(await used.send("Hi"))
        before = await used.messages()
        await runtime.hand_over()
        await assert_every_call_raises(used, unused)
    await assert_every_call_raises(used, unused)

    async with Runtime(agent, store_url) as runtime:
        assert await runtime.chat(agent, "used").messages() == before
        assert await runtime.chat(agent, "unused").messages() == []


async def test_a_call_that_waits_for_a_turn_raises_when_the_runtime_closes(store_url):
    async def wait_for_the_result(chat):
        with anyio.fail_after(10), pytest.raises((ShuttingDown, StreamBroken)):
            await chat.result()

    agent = Shop("model", held="sentence").agent()
    async with anyio.create_task_group() as tasks, Runtime(agent, store_url, grace=0.05) as runtime:
        chat = runtime.chat(agent, "c")
        await chat.send("Pay")
        tasks.start_soon(wait_for_the_result, chat)
        await until_shown(chat, FIRST_HALF)


def test_a_runtime_works_in_a_pytest_asyncio_yield_fixture(postgres, tmp_path):
    urls = [store_in(tmp_path), postgres.create_database()]
    (tmp_path / "test_app.py").write_text(USES_A_YIELD_FIXTURE.format(urls=urls))
    (tmp_path / "pytest.ini").write_text(PYTEST_INI)
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "4 passed" in done.stdout
