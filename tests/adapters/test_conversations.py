"""Owners, details, versions and forks, from server code."""

import math
import time
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import anyio
import pytest
from attrs import evolve

from perdure.adapters import Agent, Details, Refused, Runtime, ToolContext, Totals, tool
from perdure.adapters.chat import new_id
from perdure.adapters.models import Call, Finish, Pause, ScriptedModel
from perdure.core import inputs as i
from perdure.core.prompt import text_of
from perdure.core.wire.checks import text_message
from tests.adapters.scenes import shown, store_in


def counting(name="test", **policy):
    """Each reply has a new number, and the texts that the model was shown."""
    replies = []

    def script(request):
        if request.user_text == "wait":
            return ["Waiting ", Pause(math.inf)]
        replies.append(f"R{len(replies) + 1}")
        agent.saw = [text_of(message) for message in request.messages]
        return replies[-1]

    agent = Agent(name, model=ScriptedModel(script))
    agent.policy = evolve(agent.policy, **policy)
    return agent


class Cold:
    """A conversation that is loaded afresh for each step, so that nothing rests on what happened to be in memory."""

    def __init__(self, folder, checkpoint_turns):
        self.agent = counting(checkpoint_turns=checkpoint_turns)
        self.url = store_in(folder)

    @asynccontextmanager
    async def open(self, name="chat"):
        async with Runtime(self.agent, self.url) as runtime:
            yield runtime.chat(self.agent, name)

    async def call(self, method, *args, **named):
        async with self.open() as chat:
            return await getattr(chat, method)(*args, **named)

    async def send(self, text=None, id=None, **named):
        """As a client would. Returns the reply's id."""
        message = text_message(id or text, text) if text else None
        async with self.open() as chat:
            receipt = await chat._ask(i.Submit(new_id(), new_id(), message, **named))
            return (await chat.result(receipt.request)).turn

    async def texts(self, **page):
        return " ".join(map(text_of, await self.call("messages", **page)))

    async def counts(self):
        return [f"{entry.version}/{entry.versions}" for entry in await self.call("history")]


@pytest.fixture(params=[32, 1], ids=["whole", "behind-a-checkpoint"])
def cold(request, tmp_path):
    return Cold(tmp_path, request.param)


async def test_a_send_goes_on_from_the_version_that_its_client_shows_and_both_are_kept(cold):
    first = await cold.send("a")
    second = await cold.send("a", regenerate_after="a")
    last = await cold.send("b", after=second)
    await cold.send("c", after=last)
    await cold.send("d", after=first)
    assert (cold.agent.saw, await cold.texts()) == (["a", "R1", "d"], "a R1 d R5")
    assert await cold.counts() == ["1/1", "1/2", "1/1", "1/1"]
    assert [text_of(entry.message) for entry in await cold.call("versions", first)] == ["R1", "R2"]
    await cold.call("switch", second)
    assert await cold.texts() == "a R2 b R3 c R4"
    assert list(map(text_of, await cold.call("archived"))) == ["R1", "d", "R5"]
    await cold.send("e")
    assert cold.agent.saw == ["a", "R2", "b", "R3", "c", "R4", "e"]


async def test_a_client_that_has_only_fallen_behind_cuts_nothing(cold):
    first = await cold.send("a")
    for text, after in {"b": first, "c": first, "d": "unknown", "e": first}.items():
        await cold.send(text, after=after)
    assert await cold.texts() == "a R1 b R2 c R3 d R4 e R5"


async def test_edits_that_share_an_id_are_told_apart_by_their_version(cold):
    await cold.send("a")
    old = await cold.send("old", id="b")
    await cold.send("c")
    await cold.send("new", id="b")
    await cold.send("d")
    assert await cold.counts() == ["1/1", "1/1", "2/2", "1/1", "1/1", "1/1"]
    await cold.call("switch", "b", version=1)
    assert await cold.texts() == "a R1 old R2 c R3"
    assert await cold.texts(before="b", limit=1) == "R1"
    assert await cold.send("old", id="b") == old  # a repeat, which attaches to the reply of this version
    await cold.call("switch", "b")
    assert await cold.texts() == "a R1 old R2 c R3"
    await cold.call("switch", "b", version=2)
    assert await cold.texts() == "a R1 new R4 d R5"


async def test_a_message_of_a_branch_that_was_left_can_be_edited_and_regenerated(cold):
    first = await cold.send("a")
    await cold.send("b")
    second = await cold.send("a", regenerate_after="a")
    await cold.send("b", regenerate_after="b", after=first)
    assert await cold.texts() == "a R1 b R4"
    await cold.call("switch", second)
    await cold.send("changed", id="b", after=first)
    assert (await cold.texts(), await cold.counts()) == ("a R1 changed R5", ["1/1", "1/2", "2/2", "1/1"])


async def test_a_fork_has_the_messages_up_to_any_one_with_their_times_and_the_details(cold):
    began = time.time()
    await cold.call("update", owner="ann", title="Trip", metadata={"pinned": True})
    first = await cold.send("a")
    before = await cold.call("history")
    assert began <= before[0].created_at <= before[1].created_at <= time.time()
    await cold.send("a", regenerate_after="a")
    await cold.send("b")
    await cold.call("fork", "copy", at=first)
    async with cold.open("copy") as copy:
        assert await copy.history() == before
        assert await copy.details() == Details("ann", "Trip", {"pinned": True})
        await copy.result(await copy.send("c"))
    assert (cold.agent.saw, await cold.texts()) == (["a", "R1", "c"], "a R2 b R3")
    with pytest.raises(Refused, match="exists already"):
        await cold.call("fork", "copy")
    with pytest.raises(LookupError, match="typo"):
        await cold.call("fork", "other", at="typo")


async def test_a_page_behind_a_checkpoint_reads_only_its_own_messages(tmp_path):
    cold = Cold(tmp_path, 1)
    for text in "abcdef":
        await cold.send(text)
    async with cold.open() as chat:
        assert [text_of(entry.message) for entry in await chat.history(before="c", limit=2)] == ["b", "R2"]
        async with chat._node.room(chat._key) as room:
            assert sorted(room.core.state.transcript.in_memory) == [2, 3, 4, 10, 11]


async def test_a_switch_is_refused_with_its_cause_and_stops_no_turn(tmp_path):
    cold = Cold(tmp_path, 32)
    first = await cold.send("a")
    await cold.send("a", regenerate_after="a")
    async with cold.open() as chat:
        await chat.send("wait")
        await shown(chat, "Waiting")
        for id, version, cause in [("typo", None, "no message"), (first, 3, "1 to 2"), (first, None, "unfinished")]:
            with pytest.raises(Refused, match=cause):
                await chat.switch(id, version=version)


async def talk(runtime, user, name, agent="test"):
    chat = runtime.chat(agent, name).as_user(user)
    await chat.result(await chat.send(f"the secret of {user}"))
    return chat


async def names(runtime, **query):
    found = []
    page = await runtime.conversations("test", limit=2, **query)
    while page:
        found += [one.name for one in page]
        page = await runtime.conversations("test", limit=2, after=page[-1], **query)
    return "".join(found)


async def test_an_owners_conversations_are_listed_in_pages():
    async with Runtime([counting(), counting("zoo")], "sqlite://") as runtime:
        for name in "dabcea":
            await talk(runtime, "bob" if name == "e" else "ann", name)
        await talk(runtime, "ann", "z", "zoo")
        await runtime.chat("test", "b").delete()
        await runtime.chat("test", "d").update(title="Renamed")
        assert await names(runtime, owner="ann", order="recent") == "acd"
        assert await names(runtime, order="recent") == "aecd"
        await talk(runtime, "ann", "d")
        assert await names(runtime, owner="ann", order="recent") == "dac"
        assert (await names(runtime, owner="ann"), await names(runtime)) == ("acd", "acde")
        [latest] = await runtime.conversations("test", order="recent", limit=1)
        assert (latest.owner, latest.title) == ("ann", "Renamed")
        with pytest.raises(TypeError, match="not None"):
            await runtime.conversations("test", owner=None)


async def test_nobody_claims_a_conversation_that_is_anothers_was_deleted_or_has_no_owner(cold):
    for text in "abc":
        await cold.send(text)

    async def admitted():
        users = []
        async with cold.open() as chat:
            for user in ("ann", "bob"):
                try:
                    await chat.as_user(user).messages()
                    users.append(user)
                except Refused as refusal:
                    assert refusal.kind == "forbidden"
        return users

    assert await admitted() == []
    await cold.call("update", owner="ann", title="Mine")
    for text in "de":
        await cold.send(text)
    assert await admitted() == ["ann"]
    await cold.call("delete")
    assert (await admitted(), await cold.call("details")) == (["ann"], Details("ann"))


@pytest.mark.parametrize(("given", "expected"), [(None, "ann"), ({"role": "admin"}, {"role": "admin"})])
async def test_a_user_is_the_caller_unless_another_is_given(given, expected):
    @tool(needs_approval=True)
    def who(context: ToolContext) -> object:
        return context.caller

    agent = Agent("test", model=ScriptedModel([Call("who"), "Done."]), tools=[who])
    async with Runtime(agent, "sqlite://") as runtime:
        chat = runtime.chat(agent, "a").as_user("ann")
        waiting = await chat.result(await chat.send("Hi", caller=given))
        result = await chat.result(await chat.approve(waiting.calls[0].id, caller=given))
    assert [(call.output, call.decided_by) for call in result.calls] == [(expected, expected)]


async def test_erasing_an_owner_leaves_nothing_of_them_in_the_files_and_spares_the_others(tmp_path):
    async with Runtime([counting(), counting("zoo")], store_in(tmp_path)) as runtime:
        await talk(runtime, "annabel", "z", "zoo")
        await talk(runtime, "bob", "b")
        await (await talk(runtime, "annabel", "deleted")).delete()
        running = await talk(runtime, "annabel", "a")
        await running.update(title="annabel's title", metadata={"of": "annabel"})
        await running.send("wait")
        await shown(running, "Waiting")
        await runtime.erase("annabel")
        assert await names(runtime) == "b"
        stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
        assert (b"annabel" in stored, b"the secret of bob" in stored) == (False, True)


async def test_usage_is_summed_by_owner_and_period_outlives_a_deletion_and_goes_with_its_owner():
    counts = {"input_tokens": 100, "output_tokens": 10, "cached_tokens": 60, "cache_write_tokens": 30}

    def script(request):
        return ["Waiting ", Pause(math.inf)] if request.user_text == "wait" else ["Hi.", Finish("stop", usage=counts)]

    async with Runtime(Agent("test", model=ScriptedModel(script)), "sqlite://") as runtime:
        await (await talk(runtime, "ann", "a")).delete()
        middle = datetime.now(UTC)
        await talk(runtime, "bob", "b")
        chat = await talk(runtime, "ann", "c")
        one = Totals(1, 0, 100, 10, 0, 60, 30)
        for period in ({"since": middle}, {"until": middle.timestamp()}):
            assert await runtime.usage("test", owner="ann", **period) == evolve(one, by_model={"scripted": one})
        assert (await runtime.usage("test")).input_tokens == 300

        await chat.send("wait")
        await shown(chat, "Waiting")
        await chat.stop()
        assert (await runtime.usage("test", owner="ann")).estimated_requests == 1

        await chat.send("wait")
        await shown(chat, "Waiting")
        await runtime.erase("ann")
        assert await runtime.usage("test", owner="ann") == Totals()
        assert await runtime.usage("test") == await runtime.usage("test", owner="bob")


async def test_erasing_says_so_if_an_agent_is_missing(tmp_path):
    async with Runtime(counting("zoo"), store_in(tmp_path)) as runtime:
        await talk(runtime, "ann", "z", "zoo")
    async with Runtime(counting(), store_in(tmp_path)) as runtime:
        with pytest.raises(LookupError, match="zoo"):
            await runtime.erase("ann")


@pytest.mark.parametrize(
    ("details", "cause"),
    [
        ({"owner": 7}, "as a string"),
        ({"owner": ""}, "printable"),
        ({"title": "a\0"}, "one line"),
        ({"metadata": []}, "a dict"),
        ({"metadata": {"a": object()}}, "JSON"),
        ({"metadata": {"a": "x" * 9000}}, "8192 bytes"),
    ],
)
async def test_bad_details_are_refused_with_their_cause(details, cause):
    async with Runtime(counting(), "sqlite://") as runtime:
        with pytest.raises((TypeError, ValueError), match=cause):
            await runtime.chat("test", "chat").update(**details)


async def test_of_two_first_sends_on_two_nodes_exactly_one_makes_it_theirs(postgres):
    url = postgres.create_database()

    async def send(runtime, user, name):
        try:
            await talk(runtime, user, name)
            winners.setdefault(name, []).append(user)
        except Refused as refusal:
            assert refusal.kind == "forbidden"

    winners = {}
    async with Runtime(counting(), url) as one, Runtime(counting(), url) as two:
        async with anyio.create_task_group() as tasks:
            for number in range(20):
                tasks.start_soon(send, one, "ann", str(number))
                tasks.start_soon(send, two, "bob", str(number))
        for overview in await two.conversations("test"):
            assert winners.pop(overview.name) == [overview.owner]
            [asked, _] = await one.chat("test", overview.name).messages()
            assert text_of(asked) == f"the secret of {overview.owner}"
        assert not winners
        await one.erase("ann")
        await one.erase("bob")
        assert await two.conversations("test") == []
