"""A reply's outdated versions leave a real store. `tests/core/turn/test_size.py` has the rules."""

import anyio
import pytest

from perdure.adapters import tool
from perdure.adapters.models import Call
from perdure.core.text import dumps
from tests.adapters.scenes import chatting, doomed, eventually, results, scripted, store_in

LINE = "x" * 999 + "\n"


@pytest.mark.parametrize("vocabulary", ["ai-sdk", "ag-ui", "pi"])
async def test_a_growing_report_is_stored_once_and_survives_a_crash(vocabulary, tmp_path):
    runs = []

    @tool(idempotent=True)
    async def research():
        for lines in range(1, 101):
            yield LINE * lines
        runs.append("whole")
        if len(runs) == 1:
            await anyio.sleep_forever()

    agent = scripted(Call("research"), "Done.", tools=[research], vocabulary=vocabulary)
    async with doomed(agent, store_in(tmp_path)) as chat:
        turn = await chat.send("Go")
        await eventually(lambda: runs)
    async with chatting(agent, store_in(tmp_path)) as chat:
        result = await chat.result(turn)
        replay = [chunk async for chunk in chat.follow()]
    assert results(result.message) == [LINE * 100]
    assert len(LINE * 100) < len(dumps(replay)) < len(LINE * 110)
    assert (tmp_path / "store.db").stat().st_size < len(LINE * 1500)  # all the versions are 10,100 lines
