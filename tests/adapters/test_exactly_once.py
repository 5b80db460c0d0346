"""Exactly-once tools, on a real Postgres."""

import asyncio
import functools
import json
from contextlib import asynccontextmanager

import asyncpg
import pytest

from perdure.adapters import Agent, ToolContext, ToolError, exactly_once
from perdure.adapters.exactly_once import STOPPED
from perdure.adapters.models import Call, ScriptedModel
from tests.adapters.booking import IN_THE_COMMIT, IN_THE_WORK, SCHEMA, book, desk, producing_desk
from tests.adapters.scenes import chatting, results, states, store_in
from tests.support.server import Server, until
from tests.support.tab import Tab

WAITING = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = $1"


@pytest.fixture
def url(postgres):
    url = postgres.create_database()
    postgres.sql(url, SCHEMA)
    return url


def on_asyncio(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(test(**fixtures))

    return run


async def ask(url, query, *arguments):
    connection = await asyncpg.connect(url)
    try:
        return await connection.fetchval(query, *arguments)
    finally:
        await connection.close()


async def booked(url):
    """The numbers of the runs whose writes stand."""
    return await ask(url, "SELECT array(SELECT id FROM bookings)")


async def wait_for(url, query, *arguments):
    async with asyncio.timeout(30):
        while not await ask(url, query, *arguments):
            await asyncio.sleep(0.02)


@asynccontextmanager
async def held(url, point):
    connection = await asyncpg.connect(url)
    try:
        await connection.execute("SELECT pg_advisory_lock($1)", point)
        yield
    finally:
        await connection.close()


def run_directly(pool, function=book):
    """One node's run of a call whose key is always the same."""
    context = ToolContext("key", "desk", "chat", "turn", "call", None, {}, pool)
    return exactly_once(function).function(connection=context, seat="4A")


@on_asyncio
async def test_the_write_and_its_result_are_stored_together(url):
    agent = desk(url)
    result = await agent.generate("Book")
    assert list(agent.tools["book"].schema.parameters["properties"]) == ["seat"]
    assert results(result.message) == await booked(url) == [1]
    assert json.loads(await ask(url, "SELECT result FROM perdure_tool_results")) == {"output": 1}


@pytest.mark.parametrize(("point", "run"), [(IN_THE_WORK, 2), (IN_THE_COMMIT, 1)], ids=["work", "commit"])
@on_asyncio
async def test_after_a_sigkill_the_result_is_found_or_the_tool_runs_again(url, tmp_path, point, run):
    with Server("tests.adapters.booking:agent", store_in(tmp_path), env={"BOOKINGS_URL": url}) as server:
        async with held(url, point):
            with Tab(server, "desk", "chat") as tab:
                tab.ask("Book")
                await wait_for(url, WAITING, "advisory")
                server.restart()
            await wait_for(url, WAITING, "transactionid")  # the new run waits for the dead node's
        [reply] = until(lambda: server.messages("desk", "chat")[1:])
    assert results(reply) == await booked(url) == [run]


@pytest.mark.parametrize(("point", "run"), [(IN_THE_WORK, 2), (IN_THE_COMMIT, 1)], ids=["work", "commit"])
@on_asyncio
async def test_a_lost_connection_gives_the_true_result(url, point, run):
    transports = []

    async def noting(connection, seat: str):
        transports.append(connection._transport)
        return await book(connection, seat)

    async with held(url, point):
        turn = asyncio.create_task(desk(url, noting).generate("Book"))
        await wait_for(url, WAITING, "advisory")
        transports[0].abort()
        await wait_for(url, WAITING, "transactionid")
    assert results((await turn).message) == await booked(url) == [run]


@on_asyncio
async def test_a_regenerate_gets_the_recorded_result(url, tmp_path):
    server = Server("tests.adapters.booking:agent", store_in(tmp_path), env={"BOOKINGS_URL": url})
    with server, Tab(server, "desk", "chat") as tab:
        tab.done(tab.ask("Book"))
        [question, first] = server.messages("desk", "chat")
        tab.done(tab.ask([question], trigger="regenerate-message"))
        [_, second] = server.messages("desk", "chat")
    assert second["id"] != first["id"]
    assert results(second) == await booked(url) == [1]


@on_asyncio
async def test_a_timeout_in_the_work_writes_nothing(url):
    async with held(url, IN_THE_WORK):
        result = await desk(url, timeout=0.5).generate("Book")
    assert results(result.message) == ["The call timed out, and wrote nothing."]
    assert await booked(url) == []


@on_asyncio
async def test_a_timeout_in_a_commit_that_succeeds_gives_the_result(url):
    async with held(url, IN_THE_COMMIT):
        turn = asyncio.create_task(desk(url, timeout=2).generate("Book"))
        await wait_for(url, "SELECT is_called FROM cancellations")
    assert results((await turn).message) == await booked(url) == [1]


@pytest.mark.parametrize("agent_for", [desk, producing_desk])
@on_asyncio
async def test_a_stop_in_the_work_writes_nothing_and_no_later_run_can(url, agent_for):
    async with held(url, IN_THE_WORK), chatting(agent_for(url)) as chat:
        await chat.send("Book")
        await wait_for(url, WAITING, "advisory")
        await chat.stop()
        result = await chat.result()
    assert (result.outcome, results(result.message)) == ("stopped", [STOPPED])
    assert await booked(url) == []
    assert json.loads(await ask(url, "SELECT result FROM perdure_tool_results")) == {"error": STOPPED}


@pytest.mark.parametrize("agent_for", [desk, producing_desk])
@on_asyncio
async def test_a_stop_in_a_commit_that_succeeds_shows_the_result(url, agent_for):
    async with chatting(agent_for(url)) as chat, asyncio.timeout(30):
        async with held(url, IN_THE_COMMIT):
            await chat.send("Book")
            await wait_for(url, WAITING, "advisory")
            await chat.stop()
            await wait_for(url, "SELECT is_called FROM cancellations")
        result = await chat.result()
    assert result.outcome == "stopped"
    assert results(result.message) == await booked(url) == [1]


@on_asyncio
async def test_a_stop_that_waits_for_a_commit_survives_a_sigkill(url, tmp_path):
    with Server("tests.adapters.booking:agent", store_in(tmp_path), env={"BOOKINGS_URL": url}) as server:
        async with held(url, IN_THE_COMMIT):
            with Tab(server, "desk", "chat") as tab:
                tab.ask("Book")
                await wait_for(url, WAITING, "advisory")
                server.http.post("/api/desk/chat/chat/stop").raise_for_status()
                server.kill()
        server.start()
        [reply] = until(lambda: server.messages("desk", "chat")[1:])
    assert reply["metadata"]["outcome"] == "stopped"
    assert results(reply) == await booked(url) == [1]


@on_asyncio
async def test_a_second_stop_does_not_wait_and_the_result_reaches_the_ledger(url):
    async with chatting(desk(url)) as chat, asyncio.timeout(30):
        async with held(url, IN_THE_COMMIT):
            await chat.send("Book")
            await wait_for(url, WAITING, "advisory")
            await chat.stop()
            await wait_for(url, "SELECT is_called FROM cancellations")
            await chat.stop()
            assert states(await chat.result()) == ["unknown"]
        while not (await chat.calls())[0].late:
            await asyncio.sleep(0.02)
        assert [call.late_output for call in await chat.calls()] == await booked(url) == [1]


@on_asyncio
async def test_runs_at_the_same_time_write_once_even_when_serialisable(url):
    settings = {"default_transaction_isolation": "serializable"}
    async with asyncpg.create_pool(url, min_size=4, max_size=4, server_settings=settings) as pool:
        assert await asyncio.gather(*(run_directly(pool) for _ in range(4))) == [1] * 4
    assert await booked(url) == [1]


@on_asyncio
async def test_a_failure_is_rolled_back_and_no_later_run_can_commit(url):
    async def failing(connection, seat: str):
        await book(connection, seat)
        raise ToolError("Sold out.")

    async with asyncpg.create_pool(url, min_size=1) as pool:
        for function in (failing, book):
            with pytest.raises(ToolError, match="Sold out"):
                await run_directly(pool, function)
    assert await booked(url) == []


@pytest.mark.parametrize(("statement", "state", "rows"), [("SELECT 1 / 0", "error", []), ("COMMIT", "unknown", [1])])
@on_asyncio
async def test_a_function_that_spoils_its_transaction_does_not_succeed(url, statement, state, rows):
    async def spoiling(connection, seat: str):
        await book(connection, seat)
        await asyncio.gather(connection.execute(statement), return_exceptions=True)

    assert states(await desk(url, spoiling).generate("Book")) == [state]
    assert await booked(url) == rows


@on_asyncio
async def test_a_missing_pool_is_named():
    agent = Agent("desk", model=ScriptedModel([Call("book", {"seat": "4A"}), "No."]), tools=[exactly_once(book)])
    [error] = results((await agent.generate("Book")).message)
    assert "needs an asyncpg pool, and got NoneType" in error


def test_a_function_that_cannot_take_a_connection_is_refused():
    async def unconnected(seat: str): ...

    with pytest.raises(TypeError, match="named `connection`"):
        exactly_once(unconnected)
    with pytest.raises(TypeError, match="async def"):
        exactly_once(lambda connection: None)
