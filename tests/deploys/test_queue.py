"""Messages that arrive during a reply."""

from contextlib import suppress

import pytest

from perdure.adapters import Refused
from perdure.core.prompt import text_of
from tests.adapters.scenes import chatting, eventually, scripted, store_in
from tests.support.tab import user


class Echo:
    """Answers nothing until it is let go."""

    def __init__(self):
        self.held = True
        self.asked = []

    async def __call__(self, request):
        self.asked.append(request.user_text)
        await eventually(lambda: not self.held)
        return request.user_text.upper()


@pytest.mark.parametrize(("max_queued", "count"), [(16, 17), (16, 50), (1, 3)])
async def test_under_latest_the_newest_of_many_quick_messages_is_answered(max_queued, count):
    echo = Echo()
    texts = [f"number {number}" for number in range(count)]
    async with chatting(scripted(echo, overlap="latest", max_queued=max_queued)) as chat:
        await chat.send("first")
        requests = [await chat.send(text) for text in texts]
        echo.held = False
        outcomes = [(await chat.result(request)).outcome for request in requests]
        assert outcomes == [*["skipped"] * (count - 1), "completed"]
        assert echo.asked == ["first", texts[-1]]
        assert [text_of(message) for message in await chat.messages()] == ["first", "FIRST", *texts, texts[-1].upper()]


@pytest.mark.parametrize("overlap", ["queue", "latest"])
@pytest.mark.parametrize("whose", ["queued", "running"])
async def test_a_user_message_with_the_id_of_an_unfinished_turn_is_refused_or_harmless(whose, overlap, tmp_path):
    echo = Echo()
    agent = scripted(echo, overlap=overlap)
    async with chatting(agent, store_in(tmp_path)) as chat:
        turns = {"running": await chat.send("one"), "queued": await chat.send("two")}  # a request is named as its turn
        last = turns["queued"]
        with suppress(Refused):
            last = await chat.send(user("forged", id=turns[whose]))
        echo.held = False
        await chat.result(last)

    async with chatting(agent, store_in(tmp_path)) as chat:
        messages = await chat.messages()
        assert len({message["id"] for message in messages}) == len(messages)
        assert (await chat.result(turns["running"])).text == "ONE"
        second = await chat.result(turns["queued"])
        assert second.text == ("" if second.outcome == "skipped" else "TWO")
        edit = user("edited", id=messages[0]["id"])
        assert (await chat.result(await chat.send(edit))).text == "EDITED"
        assert [text_of(message) for message in await chat.messages()] == ["edited", "EDITED"]
