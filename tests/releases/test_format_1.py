"""A store that the release wrote, up to a SIGKILL, opens whole. `scenes.py` says what each conversation holds."""

import pytest
import trio

from perdure.core.prompt import text_of
from perdure.storage import open_store
from tests.releases import stores
from tests.releases.agents import AFTER_THE_CUT, BEFORE_THE_CUT, VOCABULARIES
from tests.releases.upgraded import upgrade
from tests.support.server import until

WHOLE_SENTENCE = BEFORE_THE_CUT + AFTER_THE_CUT
SETTLED = ["finished", "expired", "regenerated", "edited", "imported", "cleared", "cleared-and-used", "attachment"]
DEPLOYS = {
    "sqlite": ("sqlite", 0),
    "sqlite, next vocabulary": ("sqlite", 1),
    "sqlite, previous vocabulary": ("sqlite", 2),
    "postgres": ("postgres", 0),
    "postgres, next vocabulary": ("postgres", 1),
}


def restore(kind, request, folder):
    if kind == "sqlite":
        return stores.restore_sqlite(folder)
    return stores.restore_postgres(request.getfixturevalue("postgres"))


@pytest.fixture(scope="module", params=DEPLOYS)
def upgraded(request, tmp_path_factory):
    """Shared by the tests below, each of which has conversations of its own."""
    kind, shift = DEPLOYS[request.param]
    with upgrade(kind, restore(kind, request, tmp_path_factory.mktemp("released")), shift=shift) as upgraded:
        yield upgraded


def assert_a_new_turn_sees_the_history(scene):
    history = [text_of(message) for message in scene.messages()]
    assert scene.say("recite").text == " | ".join([*history, "recite"])


@pytest.mark.parametrize("name", SETTLED)
def test_a_settled_conversation_reads_as_it_did_and_takes_a_new_turn(upgraded, name):
    for scene in upgraded.scenes(name):
        assert scene.read() == scene.as_released
        assert_a_new_turn_sees_the_history(scene)
        assert scene.effects_since == []


def test_a_producers_conversation_reads_as_it_did_and_takes_a_new_turn(upgraded):
    for scene in upgraded.scenes("finished", "producer"):
        assert scene.read() == scene.as_released
        assert scene.say("more").text == "You said: more"


def test_a_turn_that_waits_for_an_approval_can_be_approved(upgraded):
    for scene in upgraded.scenes("approval"):
        assert scene.read() == scene.as_released
        [call] = scene.last_result().calls
        result = scene.result(scene.approve(call.id))
        assert (result.outcome, result.text) == ("completed", "One moment. Done.")
        assert [(each.id, each.state) for each in result.calls] == [(call.id, "ok")]
        assert [tool for tool, _ in scene.effects_since] == ["refund"]


def test_a_turn_that_waits_for_a_clients_tool_can_be_answered(upgraded):
    for scene in upgraded.scenes("client-tool"):
        assert scene.read() == scene.as_released
        [call] = scene.last_result().calls
        result = scene.result(scene.answer(call.id, "Paris"))
        assert (result.outcome, result.text) == ("completed", "One moment. Done.")
        assert [part["output"] for part in result.message["parts"] if "toolCallId" in part] == ["Paris"]


def test_a_turn_cut_before_its_first_chunk_is_answered(upgraded):
    for scene in upgraded.scenes("cut-before-a-chunk"):
        assert scene.last_result().text.startswith("You said: hesitate")
        scene.assert_it_ends_as_under_the_release()


def test_a_turn_cut_in_text_goes_on_in_mid_sentence(upgraded):
    for scene in upgraded.scenes("cut-in-text"):
        assert scene.last_result().text == WHOLE_SENTENCE
        scene.assert_it_ends_as_under_the_release()
        assert_a_new_turn_sees_the_history(scene)


def test_queued_turns_run_in_order_after_the_cut_one(upgraded):
    for scene in upgraded.scenes("queued"):
        scene.assert_it_ends_as_under_the_release()
        assert [tool for tool, _ in scene.effects_since] == ["charge"]


@pytest.mark.parametrize("source", ["model", "producer"])
def test_a_turn_cut_after_a_charge_goes_on_with_no_second_charge(upgraded, source):
    for scene in upgraded.scenes("cut-after-a-charge", source):
        assert scene.last_result().text.endswith(WHOLE_SENTENCE)
        assert scene.read()["calls"] == scene.as_released["calls"]
        scene.assert_it_ends_as_under_the_release()
        assert len(scene.effects_before) == 1
        assert scene.effects_since == []


@pytest.mark.parametrize("source", ["model", "producer"])
def test_a_plain_tool_that_was_cut_has_an_unknown_outcome_and_does_not_run_again(upgraded, source):
    for scene in upgraded.scenes("cut-in-a-plain-tool", source):
        assert [call.state for call in scene.last_result().calls] == ["unknown"]
        scene.assert_it_ends_as_under_the_release()
        assert len(scene.effects_before) == 1
        assert scene.effects_since == []


@pytest.mark.parametrize("source", ["model", "producer"])
def test_an_idempotent_tool_that_was_cut_runs_again_with_the_same_key(upgraded, source):
    for scene in upgraded.scenes("cut-in-an-idempotent-tool", source):
        assert scene.last_result().calls[-1].state == "ok"
        scene.assert_it_ends_as_under_the_release()
        assert len(scene.effects_before) == 1
        assert scene.effects_since == scene.effects_before


def test_an_input_left_in_the_inbox_is_answered_once(upgraded):
    for scene in upgraded.scenes("inbox", "mail"):
        until(lambda scene=scene: len(scene.messages()) == 4, "the posted message to be answered")
        assert scene.result("posted").outcome == "completed"
        assert [text_of(message) for message in scene.messages()[::2]] == ["first", "posted"]


def test_the_same_conversations_are_listed(upgraded):
    for agent, conversations in upgraded.recorded["requests"].items():
        listed = upgraded.call(upgraded.runtime.conversations, agent)
        # Another test writes to the one that was left empty.
        assert {summary.name for summary in listed} - {"cleared"} == set(conversations) - {"cleared"}


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_a_long_conversation_gets_a_checkpoint_and_reopens_whole_from_it(kind, request, tmp_path):
    url = restore(kind, request, tmp_path)
    with upgrade(kind, url) as upgraded:
        for scene in upgraded.scenes("long"):
            assert scene.read() == scene.as_released
            scene.say("one")
            scene.say("two")

    for vocabulary in VOCABULARIES:
        loaded, kept = trio.run(first_rows, url, (f"model-{vocabulary}", "long"))
        assert loaded.seq > kept.seq, "a load still starts at the first row"

    with upgrade(kind, url, shift=1) as upgraded:
        for scene in upgraded.scenes("long"):
            read = scene.read()
            *old, one, _, two, _ = read["messages"]
            assert read | {"messages": old} == scene.as_released
            assert [text_of(one), text_of(two)] == ["one", "two"]
            assert scene.send("a repeat starts nothing", request=scene.requests[0]) == scene.requests[0]
            assert_a_new_turn_sees_the_history(scene)

            scene.say({"id": "m1", "role": "user", "parts": [{"type": "text", "text": "edited"}]})
            assert [text_of(message) for message in scene.messages()[::2]] == ["number 0", "edited"]
            assert all(message in scene.archived() for message in old[2:])
            assert scene.effects_since == []


async def first_rows(url, key):
    """The first row of a load, and the first that is stored."""
    async with open_store(url, observer=True) as store:
        return (await store.read({key: 0}))[key][0], (await store.read_kept(key))[0]
