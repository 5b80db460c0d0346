"""What is stored, read and held grows only with what a conversation needs. Sizes are in rows, bytes and objects."""

import asyncio
import gc
import sys
import time
import weakref

import anyio
import pytest

from perdure.adapters import Agent, Runtime, ToolContext, ToolError, tool
from perdure.adapters.models import Call, Fallback, ModelError, Pause, ScriptedModel
from perdure.adapters.runtime import alarms, node
from perdure.core.model import Finish
from perdure.core.prompt import text_of
from tests.adapters.scenes import chatting, scripted
from tests.storage.tables import Tables

FIELDS = {"rows": [{"id": number, "done": False} for number in range(4500)]}
"""About 107 kB as JSON."""


def bytes_held_by(root):
    seen = {}
    pending = [root]
    while pending:
        value = pending.pop()
        if id(value) not in seen and not callable(value):
            seen[id(value)] = sys.getsizeof(value)
            pending += gc.get_referents(value)
    return sum(seen.values())


async def test_the_same_large_fields_in_every_turn_are_stored_and_held_once(store_url, request):
    agent = scripted(lambda request: "Yes.")
    async with Runtime(agent, store_url) as runtime:
        chat = runtime.chat(agent, "chat")
        first = await chat.send("Hi", fields=FIELDS)
        held = []
        for turns in (10, 20):
            for _ in range(turns):
                await chat.result(await chat.send("Hi", fields=FIELDS))
            held.append(bytes_held_by(runtime.node.rooms["test", "chat"].core.state))
        assert (await chat.result(first)).fields == FIELDS
    assert held[1] - held[0] < 20 * 10_000
    tables = Tables(store_url, request)
    assert tables.size("log") + tables.size("payloads") < 2 * 107_000


async def test_stops_with_nothing_to_stop_store_nothing(store_url, request):
    agent = scripted("Yes.")
    tables = Tables(store_url, request)
    async with Runtime(agent, store_url) as runtime:
        used = runtime.chat(agent, "used")
        await used.result(await used.send("Hi"))
        rows = tables.sql("SELECT count(*) FROM log WHERE kept")
        for number in range(200):
            await runtime.chat(agent, f"unknown-{number}").stop()
            await used.stop(f"unknown-{number}")
        await runtime.chat(agent, "never used").delete()
    assert tables.sql("SELECT count(*) FROM log WHERE kept") == rows
    assert int(tables.sql("SELECT count(*) FROM conversations")) == 1


async def test_a_cold_turn_under_a_summary_recalls_only_what_the_model_is_shown(store_url):
    requests = []

    def answer(request):
        requests.append(request.messages)
        return "Yes, that is so. " * 5

    agent = scripted(answer, context_window=1000, summariser=lambda request: "So far, so good.")
    rule = {"id": "rule", "role": "system", "parts": [{"type": "text", "text": "Be brief."}]}
    async with chatting(agent, store_url) as chat:
        await chat.import_messages([rule])
        for number in range(129):
            await chat.result(await chat.send(f"q{number}"))
    async with Runtime(agent, store_url) as runtime:
        chat = runtime.chat(agent, "chat")
        assert (await chat.result(await chat.send("last"))).outcome == "completed"
        assert len(runtime.node.rooms["test", "chat"].core.state.transcript.in_memory) < 30
        assert len(await chat.messages()) == 1 + 2 * 130
    shown = [text_of(message) for message in requests[-1]]
    assert shown[0] == "Be brief."
    assert "So far, so good." in shown[1]
    questions = shown[3::2]
    assert len(questions) > 2
    assert questions == [*(f"q{number}" for number in range(130 - len(questions), 129)), "last"]


async def test_a_hook_still_gets_the_whole_history_after_a_cold_load(store_url):
    lengths = []
    agent = scripted(
        lambda request: "Yes, that is so. " * 5,
        context_window=1000,
        summariser=lambda request: "So far, so good.",
        prepare_call=lambda turn: lengths.append(len(turn.messages)),
    )
    for turns in (66, 1):
        async with chatting(agent, store_url) as chat:
            for _ in range(turns):
                await chat.result(await chat.send("Hi"))
    assert lengths[-1] == 2 * 66 + 1


async def test_a_call_id_from_a_message_that_was_not_recalled_is_not_used_again(store_url):
    def answer(request):
        calls = request.user_text == "call" and not request.reply
        return Call("missing", {}, id="call_0") if calls else "Yes, that is so. " * 5

    agent = scripted(answer, context_window=1000, summariser=lambda request: "So far, so good.")
    ids = []
    for turns in (66, 0):
        async with chatting(agent, store_url) as chat:
            ids += [call.id for call in (await chat.result(await chat.send("call"))).calls]
            for _ in range(turns):
                await chat.result(await chat.send("Hi"))
    assert ids[0] == "call_0"
    assert ids[1] != "call_0"


async def test_a_model_that_takes_over_in_a_cold_chat_is_shown_what_it_would_be_in_a_warm_one(tmp_path):
    async def shown_after(*sittings):
        shown = []

        def small(request):
            return ModelError("gone", transient=True) if request.user_text == "last" else "Yes, that is so. " * 5

        large = ScriptedModel(lambda request: shown.extend(map(text_of, request.messages)) or "Here.")
        large.name = "large"
        model = Fallback(ScriptedModel(small), large)
        agent = Agent("test", model=model, context_window=1000, summariser=lambda asked: asked.summary + asked.text[:9])
        for texts in sittings:
            async with chatting(agent, f"sqlite:///{tmp_path}/{len(sittings)}.db") as chat:
                for text in texts:
                    assert (await chat.result(await chat.send(text))).outcome == "completed"
        return shown

    earlier = [f"q{number}" for number in range(66)]
    cold = await shown_after(earlier, ["last"])
    assert cold[-1] == "last"
    assert cold == await shown_after([*earlier, "last"])


@pytest.mark.parametrize(("given", "is_kept"), [("call_Xk29dLq0aB7cT4mZp1Rv8sWe", True), ("call_0", False)])
async def test_a_chat_that_is_partly_loaded_keeps_only_a_call_id_that_is_random(tmp_path, given, is_kept):
    def answer(request):
        wants_a_call = request.user_text == "call" and not request.reply
        return Call("missing", {}, id=given) if wants_a_call else "Yes, that is so. " * 5

    agent = scripted(answer, context_window=1000, summariser=lambda _: "So far.")
    url = f"sqlite:///{tmp_path}/chat.db"
    async with chatting(agent, url) as chat:
        for _ in range(66):
            await chat.result(await chat.send("Hi"))
    async with chatting(agent, url) as chat:
        [call] = (await chat.result(await chat.send("call"))).calls
    assert (call.id == given) == is_kept


async def until_dropped(runtime):
    with anyio.fail_after(10):
        while runtime.node.rooms:
            await anyio.sleep(0.01)


@pytest.mark.parametrize("ending", ["completed", "failed", "stopped", "tool raised"])
def test_a_room_that_is_dropped_is_freed_with_no_collection(ending):
    @tool
    def look(context: ToolContext) -> str:
        raise ToolError("No.")

    def script(request):
        if ending == "failed":
            raise ModelError("No.")
        if ending == "tool raised" and request.messages[-1]["role"] == "user":
            return Call("look")
        return ["Yes.", Pause(60 if ending == "stopped" else 0)]

    async def main():
        async with Runtime(scripted(script, tools=[look]), "sqlite://", idle=0.2) as runtime:
            chat = runtime.chat("test", "chat")
            request = await chat.send("Hi")
            room = weakref.ref(runtime.node.rooms["test", "chat"])
            if ending == "stopped":
                await anyio.sleep(0.1)
                await chat.stop()
            assert (await chat.result(request)).outcome == ("completed" if ending == "tool raised" else ending)
            await until_dropped(runtime)
            assert room() is None

    gc.disable()
    try:
        asyncio.run(main())
    finally:
        gc.enable()


async def test_a_burst_of_conversations_does_not_stay_in_memory_until_the_next_tidying(monkeypatch):
    monkeypatch.setattr(node, "MOST_ROOMS", 10)
    monkeypatch.setattr(node, "ROOMS_BETWEEN_CHECKS", 5)
    monkeypatch.setattr(node, "TIDY_SECONDS", 3600)
    async with Runtime(scripted("Yes."), "sqlite://", idle=3600) as runtime:
        chats = [runtime.chat("test", str(number)) for number in range(50)]
        for chat in chats:
            await chat.result(await chat.send("Hi"))
            assert len(runtime.node.rooms) <= 15
        for chat in chats:
            assert [text_of(message) for message in await chat.messages()] == ["Hi", "Yes."]


async def test_a_dropped_room_leaves_no_alarm_behind(monkeypatch):
    monkeypatch.setattr(alarms, "SPARE_TIMES", 0)
    async with Runtime(scripted("Yes."), "sqlite://", idle=0.02) as runtime:
        for number in range(20):
            await runtime.chat("test", str(number)).send("Later", at=time.time() + 3600)
        while runtime.node.rooms:
            await anyio.sleep(0.02)
        assert runtime.node._alarms._heap == []


async def test_a_turn_that_is_kept_after_its_room_is_dropped_says_that_it_is_over():
    kept = []

    @tool
    def look() -> str: ...

    async def producer(turn):
        kept.append(turn)
        kept.append(await turn.begin_request("model"))
        yield "Yes."

    async with Runtime(Agent("test", producer=producer), "sqlite://", idle=0.05) as runtime:
        chat = runtime.chat("test", "chat")
        await chat.result(await chat.send("Hi"))
        await until_dropped(runtime)
        with pytest.raises(ToolError, match="is over"):
            await kept[0].run_tool(look)
        end_request = kept.pop()
        kept.clear()
        end_request(Finish(usage={"input_tokens": 1}))
        assert not runtime.node.rooms
