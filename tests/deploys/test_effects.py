"""A call's record stays true when the producer or the store fails at a bad moment."""

import itertools
from contextlib import asynccontextmanager

import anyio
import pytest

from perdure.adapters import Agent, tool
from perdure.storage import StoreError, open_store
from tests.adapters.scenes import QUICK, chatting, on_both_loops, states, store_in
from tests.deploys.shop import REPLY, Shop

REFUSE_A_RESULT_ONCE = """
CREATE SEQUENCE refusals;  -- a rollback does not undo nextval
CREATE FUNCTION refuse_once() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    IF position('callsettled'::bytea IN NEW.body) > 0 THEN
        IF nextval('public.refusals') = 1 THEN RAISE 'not now'; END IF;
    END IF;
    RETURN NEW;
END $$;
CREATE TRIGGER refuse_once BEFORE INSERT ON perdure.log FOR EACH ROW EXECUTE FUNCTION refuse_once();
"""


@pytest.mark.parametrize("idempotent", [False, True])
@pytest.mark.parametrize("ending", ["raises", "gives up the call"])
@on_both_loops
async def test_a_call_whose_producer_left_while_it_awaited_the_commit_runs_once(ending, idempotent, store_url):
    charges = []

    @tool(idempotent=idempotent)
    async def charge() -> str:
        charges.append("charge")
        return "Charged."

    async def produce(turn):
        if turn.attempt == 1:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(turn.run_tool, charge)
                await anyio.lowlevel.checkpoint()
                if ending == "raises":
                    raise ConnectionError
                tasks.cancel_scope.cancel()
            await anyio.sleep(0.05)
            raise ConnectionError
        yield await turn.run_tool(charge)

    async with chatting(Agent("shop", producer=produce, budget=QUICK), store_url) as chat:
        for turns in range(1, 6):
            result = await chat.result(await chat.send("Pay"))
            assert (result.outcome, result.text) == ("completed", "Charged.")
            assert len(charges) == turns


@pytest.mark.parametrize("source", ["model", "producer"])
async def test_a_result_that_a_trigger_refuses_once_is_stored(source, postgres):
    url = postgres.create_database()
    shop = Shop(source)
    async with chatting(shop.agent(), url) as chat:
        postgres.sql(url, REFUSE_A_RESULT_ONCE)
        await chat.send("Pay")
        result = await chat.result()
    assert int(postgres.sql(url, "SELECT last_value FROM refusals")) > 1
    assert (result.text, states(result)) == (REPLY, ["ok"])
    assert shop.charges == 1


class RefusingOnce:
    """A store that refuses the commit of one number."""

    def __init__(self, url, number):
        self.refused = False
        self._url = url
        self._left = number

    @asynccontextmanager
    async def open(self):
        async with open_store(self._url) as self._store:
            yield self

    async def commit(self, writes):
        self._left -= 1
        if self._left == 0:
            self.refused = True
            raise StoreError("not now")
        return await self._store.commit(writes)

    def __getattr__(self, name):
        return getattr(self._store, name)


@pytest.mark.parametrize("source", ["model", "producer"])
async def test_whichever_write_of_a_turn_is_refused_once_the_turn_is_not_interrupted(source, tmp_path):
    for number in itertools.count(1):
        folder = tmp_path / str(number)
        folder.mkdir()
        store = RefusingOnce(store_in(folder), number)
        shop = Shop(source)
        async with chatting(shop.agent(), store.open) as chat:
            result = await chat.result(await chat.send("Pay"))
        assert (result.text, states(result)) == (REPLY, ["ok"])
        assert shop.charges == 1
        assert shop.steps == ["call", "sentence"]
        if not store.refused:
            break
    assert number > 3
