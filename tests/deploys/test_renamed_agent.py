"""A deploy renames an agent that has a turn under way."""

import anyio

from tests.adapters.scenes import chatting, doomed, eventually
from tests.deploys.shop import FIRST_HALF, REPLY, Shop, until_shown


def warnings(caplog):
    lines = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    return [line for line in lines if "turns that no agent serves" in line]


async def test_start_up_warns_of_its_turns_and_they_go_on_once_the_name_is_back(store_url, caplog):
    shop = Shop("model")
    async with chatting(shop.agent(name="retired"), store_url) as chat:
        await chat.result(await chat.send("Pay"))
    shop.held = "sentence"
    async with doomed(shop.agent(name="support"), store_url) as chat:
        await chat.send("Pay")
        await until_shown(chat, FIRST_HALF)
    assert warnings(caplog) == []

    shop.held = None
    async with chatting(shop.agent(name="helpdesk"), store_url):
        with anyio.fail_after(10):
            await eventually(lambda: warnings(caplog))
    [warning] = warnings(caplog)
    assert "support" in warning
    assert "retired" not in warning

    async with chatting(shop.agent(name="support"), store_url) as chat:
        assert (await chat.result()).text == REPLY
    assert warnings(caplog) == [warning]
