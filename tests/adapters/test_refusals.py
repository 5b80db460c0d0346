"""Whatever in the history a provider refuses, later messages are answered."""

import json

import pytest

from perdure.adapters import Agent, tool
from perdure.adapters.inspection import report
from perdure.adapters.models import ModelError
from perdure.core.model import File
from tests.adapters.picky import DETAIL, Picky, facts
from tests.adapters.scenes import chatting, store_in

ROLES = ("user", "assistant")
PHOTO = File(b"a photo", "image/png")
SONG = File(b"a song", "audio/mpeg", "song.mp3")


def user(text, *files):
    return {"role": "user", "parts": [{"type": "text", "text": text}, *files]}


def assistant(*parts):
    return {"role": "assistant", "parts": list(parts)}


async def say(chat, message):
    return await chat.result(await chat.send(message))


async def test_a_refused_attachment_fails_its_own_turn_and_only_it_is_left_out_of_later_ones(tmp_path):
    model = Picky(dislikes=[SONG["url"]])
    agent = Agent("test", model=model)
    async with chatting(agent, store_in(tmp_path)) as chat:
        await say(chat, user("F1", PHOTO))
        refused = await say(chat, user("F2", SONG))
        assert (refused.outcome, refused.text) == ("failed", "")
        assert "audio/mpeg" in refused.error
        assert (await say(chat, "F3")).outcome == "completed"
        assert PHOTO["url"] in model.last
        assert "left out here: song.mp3" in model.last
        assert facts(model.taken[-1].messages) == ["F1", "F2", "F3"]
    async with chatting(agent, store_in(tmp_path)) as chat:
        assert [request.outcome for request in (await say(chat, "F4")).requests] == ["completed"]
        assert SONG in (await chat.messages())[2]["parts"]


async def test_refused_text_is_left_out_and_the_rest_stays():
    model = Picky(dislikes=["forbidden"])
    async with chatting(Agent("test", model=model)) as chat:
        await say(chat, "F1")
        assert (await say(chat, "F2 is forbidden")).outcome == "failed"
        assert (await say(chat, "F3")).outcome == "completed"
    assert facts(model.taken[-1].messages) == ["F1", "F3"]
    assert "the provider refused them" in model.last


@pytest.mark.parametrize(
    ("part", "dislike"),
    [
        ({"type": "reasoning", "text": "Hmm.", "providerMetadata": {"other": {"signature": "stale"}}}, "stale"),
        (
            {"type": "tool-look", "toolCallId": "odd:id", "state": "output-available", "input": {}, "output": 1},
            "odd:id",
        ),
        (PHOTO, PHOTO["url"]),
    ],
)
async def test_what_another_provider_left_in_the_history_is_dropped_and_its_text_kept(part, dislike):
    model = Picky(dislikes=[dislike])
    async with chatting(Agent("test", model=model)) as chat:
        await chat.import_messages([user("F1"), assistant(part, {"type": "text", "text": "F2"})])
        result = await say(chat, "F3")
    assert [request.outcome for request in result.requests] == ["refused", "completed"]
    assert facts(model.taken[-1].messages) == ["F1", "F2", "F3"]


async def with_culprits(chat, model, culprits, was_taken=False):
    texts = [f"F{number}" + " forbidden" * (number in culprits) for number in range(32)]
    await chat.import_messages([user(text) | {"role": ROLES[n % 2]} for n, text in enumerate(texts)])
    if was_taken:
        await say(chat, "Hello")
    model.dislikes = ["forbidden"]
    assert (await say(chat, "Go on")).outcome == "completed"


def missing(model):
    return [number for number in range(32) if f"F{number}" not in facts(model.taken[-1].messages)]


@pytest.mark.parametrize("was_taken", [False, True])
@pytest.mark.parametrize(
    ("culprits", "at_first", "turns"), [([0], 9, 5), ([31], 9, 5), ([3, 12], 17, 9), ([3, 30], 32, 12)]
)
async def test_only_the_refused_old_messages_stay_out(culprits, at_first, turns, was_taken):
    model = Picky()
    async with chatting(Agent("test", model=model)) as chat:
        await with_culprits(chat, model, culprits, was_taken)
        assert len(missing(model)) <= at_first
        for _ in range(turns):
            outcomes = [request.outcome for request in (await say(chat, "And on")).requests]
            assert outcomes == ["refused"] * (len(outcomes) - 1) + ["completed"]
            assert len(outcomes) <= 7
        assert len((await say(chat, "And on")).requests) == 1
    assert missing(model) == culprits


async def test_the_search_for_a_refused_message_outlives_restarts_and_is_not_misled_by_a_new_one(tmp_path):
    model = Picky()
    agent = Agent("test", model=model)
    async with chatting(agent, store_in(tmp_path)) as chat:
        await with_culprits(chat, model, [5])
        assert (await say(chat, "This is forbidden too")).outcome == "failed"
    for _ in range(6):
        async with chatting(agent, store_in(tmp_path)) as chat:
            await say(chat, "And on")
    assert missing(model) == [5]


async def test_attachments_that_were_left_out_with_a_refused_one_come_back():
    model = Picky(dislikes=[SONG["url"]])
    fine = assistant({"type": "text", "text": "Nice."})
    async with chatting(Agent("test", model=model)) as chat:
        await chat.import_messages([user("Look", PHOTO), fine, user("Listen", SONG), fine])
        await say(chat, "Go on")
        assert PHOTO["url"] not in model.last
        for _ in range(3):
            await say(chat, "And on")
    assert PHOTO["url"] in model.last


async def test_a_history_that_is_refused_whatever_is_done_to_it_is_left_out_whole():
    model = Picky()
    async with chatting(Agent("test", model=model)) as chat:
        await say(chat, "F1 is forbidden")
        await say(chat, "F2 is forbidden")
        model.dislikes = ["forbidden"]
        assert (await say(chat, "F3")).outcome == "completed"
    assert facts(model.taken[-1].messages) == ["F3"]


@pytest.mark.parametrize("was_taken", [False, True])
async def test_a_system_message_outlasts_a_refused_dialogue(was_taken):
    model = Picky()
    system = {"role": "system", "parts": [{"type": "text", "text": "F0"}]}
    async with chatting(Agent("test", model=model)) as chat:
        await chat.import_messages([system, user("forbidden"), assistant({"type": "text", "text": "No."})])
        if was_taken:
            await say(chat, "Hello")
        model.dislikes = ["forbidden"]
        assert (await say(chat, "F1")).outcome == "completed"
    assert facts(model.taken[-1].messages) == ["F0", "F1"]


@pytest.mark.parametrize("output", [SONG, "forbidden"])
async def test_a_refused_result_is_not_fetched_again_and_the_turn_goes_on(output):
    pages = []

    @tool
    def fetch(page: int):
        pages.append(page)
        return output if page == 0 else "F7"

    model = Picky(dislikes=[SONG["url"], "forbidden"], calls=2)
    async with chatting(Agent("test", model=model, tools=[fetch])) as chat:
        await chat.import_messages([user("Look", PHOTO), assistant({"type": "text", "text": "Nice."})])
        assert (await say(chat, "F1")).outcome == "completed"
    assert pages == [0, 1]
    assert PHOTO["url"] in model.last or output is SONG
    assert facts(model.taken[-1].messages) == ["F1", "F7"]


@pytest.mark.parametrize("refusal", [None, "content", "too-long"])
async def test_a_wrong_key_or_parameter_costs_the_conversation_no_context(refusal):
    model = Picky()
    async with chatting(Agent("test", model=model)) as chat:
        for number in range(8):
            await say(chat, user(f"F{number} " + "word " * 100, PHOTO))
        before = model.taken[-1].messages
        model.error = ModelError("The provider refused the request.", refusal=refusal)
        failed = await say(chat, "F8")
        assert failed.outcome == "failed"
        assert len(failed.requests) == 1 if refusal is None else len(failed.requests) < 30
        model.error = None
        await say(chat, "F9")
    assert model.taken[-1].messages[: len(before)] == before


async def test_the_providers_words_reach_the_operator_and_no_client(tmp_path):
    ended = []
    agent = Agent("test", model=Picky(dislikes=["forbidden"]), on_turn_end=ended.append)
    async with chatting(agent, store_in(tmp_path)) as chat:
        request = await chat.send("forbidden")
        shown = [[chunk async for chunk in chat.follow(request)], await chat.messages()]
        result = await chat.result(request)
    assert result.provider_error == ended[0].provider_error == DETAIL
    assert DETAIL.message not in json.dumps([shown, result.error])
    lines = []
    await report(store_in(tmp_path), "test", "chat", None, False, lines.append)
    assert any(all(word in line for word in (DETAIL.message, DETAIL.param, DETAIL.request_id)) for line in lines)
