"""On Postgres a first send presumes that its conversation is new, and loses nothing when it is not."""

import anyio
import pytest

from perdure.adapters import Runtime
from perdure.core.prompt import text_of
from perdure.storage import open_store
from tests.adapters.scenes import chatting, scripted

AGENT = scripted(lambda request: f"Re {request.user_text}")


@pytest.fixture
def url(postgres):
    return postgres.create_database()


async def test_it_makes_no_claim(url, postgres):
    async with chatting(AGENT, url) as chat:
        assert (await chat.result(await chat.send("Hi"))).text == "Re Hi"
    assert postgres.sql(url, "SELECT is_called FROM perdure.conversations_id_seq").strip() == "f"


async def test_two_nodes_that_both_presume_store_both_messages(url):
    async def converse(runtime, name, text):
        chat = runtime.chat(AGENT, name)
        assert (await chat.result(await chat.send(text))).text == f"Re {text}"

    async with Runtime(AGENT, url) as one, Runtime(AGENT, url) as other:
        for name in "abcde":
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(converse, one, name, "one")
                tasks.start_soon(converse, other, name, "other")
            texts = [text_of(message) for message in await one.chat(AGENT, name).messages()]
            assert sorted(texts) == ["Re one", "Re other", "one", "other"]


async def test_a_name_that_was_claimed_and_never_written_is_answered(url):
    async with open_store(url) as store:
        await store.claim({("test", "chat"): 0})
    async with chatting(AGENT, url) as chat:
        assert (await chat.result(await chat.send("Hi"))).text == "Re Hi"
