"""What one reply may grow to, in the store, in memory and in a replay."""

import random

import pytest

from perdure.core import Conversation
from perdure.core import commands as c
from perdure.core import events as e
from perdure.core.state import records as r
from perdure.core.text import dumps
from perdure.core.turn.from_model import whole_call
from tests.core.rig import VOCABULARIES, Rig
from tests.core.viewers.test_streams import Stream
from tests.support.replies import displayed

each_vocabulary = pytest.mark.parametrize("vocabulary", VOCABULARIES)
LINE = "twenty bytes a line\n"


def stored(rig):
    return sum(len(row.body) for row in rig.rows)


class Viewer(Stream):
    """It reads bare chunks, which every vocabulary has."""

    def __init__(self, rig):
        self.rig = rig
        self.viewer = -len(rig.commands)
        rig.tell(e.StreamOpened, self.viewer, "chunks", "request0", "unknown")

    @property
    def events(self):
        return [
            {"data": frame} for send in self.rig.all(c.Send) if self.viewer in send.viewers for frame in send.frames
        ]


def seen(rig, *streams):
    chunks = [chunk for stream in streams for chunk in stream.chunks]
    return [part for part in displayed(rig.policy.codec, chunks).parts if part["type"] != "step-start"]


def running_a_tool(vocabulary, **policy):
    rig = Rig(codec=vocabulary, **policy)
    rig.send()
    rig.plan("research")
    return rig, rig.all(c.RunTool)[-1].key


def producing(vocabulary, **policy):
    rig = Rig("producer", codec=vocabulary, **policy)
    rig.send()
    return rig, rig.policy.codec


def data(rig):
    return [part["data"] for part in rig.parts if "data" in part]


@each_vocabulary
def test_a_report_that_is_yielded_5000_times_is_stored_and_replayed_once(vocabulary):
    rig, key = running_a_tool(vocabulary)
    for lines in range(1, 5001):
        rig.tell(e.ToolYielded, key, LINE * lines)
    report = LINE * 5000
    assert stored(rig) < 1.2 * len(report)
    late = Viewer(rig)
    assert len(dumps(late.chunks)) < 1.2 * len(report)
    assert seen(rig, late)[0]["output"] == report
    follower = Conversation("agent", "chat", rig.policy)
    follower.handle(e.Learned(rig.now, rig.rows))
    assert follower.state.active.reply.chunks() == rig.turn.reply.chunks()
    rig.report("research", output=report)
    assert stored(rig) < 1.2 * len(report)
    rig.finish("Done.")
    assert rig.outcome == "completed"
    assert seen(rig, late) == rig.parts


@each_vocabulary
@pytest.mark.parametrize("between", ["nothing", "text", "a record"])
def test_a_data_part_that_is_sent_again_and_again_keeps_its_place_and_its_latest(vocabulary, between):
    rig, codec = producing(vocabulary)
    rig.say(*codec.data("report", "", "id"), *codec.data("after", "it"))
    for lines in range(1, 301):
        rig.say(*codec.data("report", LINE * 10 * lines, "id"))
        if between == "text":
            rig.say("word ")
        elif between == "a record":
            rig.tell(e.SaveWanted, rig.attempt.attempt, lines, True)
    report = LINE * 3000
    assert stored(rig) < 3 * len(report)  # all the versions are 150 times it
    late = Viewer(rig)
    assert len(dumps(late.chunks)) < 3 * len(report)
    assert seen(rig, late) == rig.parts
    before = rig.parts
    rig.crash()
    assert rig.parts == before
    assert data(rig) == [report, "it"]


@pytest.mark.parametrize(
    "chunk",
    [
        lambda value: {"type": "STATE_SNAPSHOT", "snapshot": value},
        lambda value: {"type": "ACTIVITY_SNAPSHOT", "messageId": "a", "activityType": "plan", "content": value},
    ],
)
def test_ag_ui_snapshots_replace_each_other_unless_a_patch_rests_on_one(chunk):
    rig, _ = producing("ag-ui")
    patch = {"type": "STATE_DELTA", "delta": []}
    for said in [*(chunk({"n": n}) for n in range(4)), patch, *(chunk({"n": n}) for n in range(4, 8))]:
        rig.say(said)
    assert rig.turn.reply.chunks() == [chunk({"n": 0}), chunk({"n": 3}), patch, chunk({"n": 4}), chunk({"n": 7})]


def test_a_part_that_a_reset_removed_takes_its_new_place():
    rig, codec = producing("ai-sdk")
    rig.say(*codec.data("a", 1, "id"), {"type": "reset-step"}, *codec.data("a", 2, "id"), *codec.data("b", "b"))
    rig.say(*codec.data("a", 3, "id"))
    rig.crash()
    assert data(rig) == [3, "b"]


def test_a_cursor_on_an_outdated_version_goes_on_with_the_latest():
    rig, codec = producing("ag-ui")
    first = Stream(rig)
    for version in range(3):
        rig.say(*codec.data("n", version, "id"))
    rig.tell(e.ViewerLeft, first.viewer)
    for version in range(3, 9):
        rig.say("word ", *codec.data("n", version, "id"))
    second = Stream(rig, cursor=first.ids[-1])
    assert [chunk["value"]["data"] for chunk in second.chunks if chunk["type"] == "CUSTOM"] == [8]
    assert seen(rig, first, second) == rig.parts


@each_vocabulary
@pytest.mark.parametrize("stands_by", ["a result", "a save"])
def test_a_step_that_is_replaced_goes_back_to_the_version_that_stood_before_it(vocabulary, stands_by):
    rig, codec = producing(vocabulary)
    for version in range(3):
        rig.say(*codec.data("n", version, "id"))
    if stands_by == "a result":
        rig.say(*whole_call(codec, "call", "pay", {}, "stem"), *codec.output("call", "pay", "paid"))
    else:
        rig.tell(e.SaveWanted, rig.attempt.attempt, "state", True)
    for version in range(3, 6):
        rig.say("cut ", *codec.data("n", version, "id"))
    rig.crash()
    assert [part["data"] for part in rig.attempt.reply["parts"] if "data" in part] == [2]
    rig.finish("Again.")
    assert (data(rig), rig.text) == ([2], "Again.")


@each_vocabulary
def test_a_cut_inside_a_step_leaves_a_part_its_latest_version(vocabulary):
    rig, codec = producing(vocabulary)
    for version in range(6):
        rig.say(*codec.data("n", version, "id"))
    rig.core._writer.write(r.Withdrawn(3))
    rig.tell(e.Tick)
    rig.crash()
    assert data(rig) == [5]


@each_vocabulary
@pytest.mark.parametrize("seed", range(8))
def test_owner_follower_and_a_fresh_load_agree_with_a_fold_of_every_chunk(vocabulary, seed):
    dice = random.Random(seed)
    rig, codec = producing(vocabulary)
    follower = Conversation("agent", "chat", rig.policy)
    live = Viewer(rig)
    said = []
    for number in range(250):
        batch = []
        for _ in range(dice.randint(1, 4)):
            size = 2000 if dice.random() < 0.02 else 1
            batch += ["word "] if dice.random() < 0.4 else codec.data("n", f"{number} " * size, dice.choice("abc"))
        rig.say(*batch)
        said += [item for item in batch if item != "word "]
        if dice.random() < 0.01:
            rig.tell(e.SaveWanted, rig.attempt.attempt, "state", True)
        if dice.random() < 0.1:
            fresh = Conversation("agent", "chat", rig.policy)
            for other in (follower, fresh):
                other.handle(e.Learned(rig.now, rig.rows))
                assert other.state.active.whole
                assert other.state.active.reply.pieces(0) == rig.turn.reply.pieces(0)
                assert other.state.active.reply.size == rig.turn.reply.size
    assert data(rig) == [part["data"] for part in displayed(codec, said).parts]
    assert seen(rig, live) == seen(rig, Viewer(rig)) == rig.parts


# The limit

LIMIT = 100_000
FAILED = f"The reply passed its limit of {LIMIT} bytes."


def until_it_fails(rig, act):
    """How many times it took."""
    for times in range(1, 4000):
        act(times)
        if rig.outcome:
            assert (rig.outcome, rig.turn.run.ending.reason) == ("failed", FAILED)
            return times
    raise AssertionError("no limit ended it")


def test_text_counts_its_bytes():
    rig = Rig(max_reply_bytes=LIMIT)
    rig.send()
    assert until_it_fails(rig, lambda _: rig.say("字" * 1000)) == 34


@each_vocabulary
def test_endless_data_parts_end_the_turn(vocabulary):
    rig, codec = producing(vocabulary, max_reply_bytes=LIMIT)
    assert until_it_fails(rig, lambda _: rig.say(*codec.data("row", "x" * 10_000))) == 10


@each_vocabulary
def test_endless_versions_of_one_part_end_the_turn(vocabulary):
    rig, codec = producing(vocabulary, max_reply_bytes=LIMIT)
    assert 3000 < until_it_fails(rig, lambda n: rig.say(*codec.data("row", f"{n:1000}", "id"))) < 3125


@each_vocabulary
def test_a_tool_that_yields_for_ever_is_stopped(vocabulary):
    rig, key = running_a_tool(vocabulary, max_reply_bytes=LIMIT)
    assert 3000 < until_it_fails(rig, lambda n: rig.tell(e.ToolYielded, key, n)) < 3125
    assert rig.all(c.CancelTool) == [c.CancelTool(key)]


@each_vocabulary
def test_a_tool_that_emits_for_ever_is_stopped(vocabulary):
    rig, key = running_a_tool(vocabulary, max_reply_bytes=LIMIT)
    assert until_it_fails(rig, lambda n: rig.tell(e.ToolEmitted, key, {"type": "data-n", "data": f"{n:10000}"})) == 10


@pytest.mark.parametrize(("vocabulary", "field"), [("ai-sdk", "providerMetadata"), ("ag-ui", "metadata")])
def test_endless_deltas_with_metadata_end_the_turn(vocabulary, field):
    rig, codec = producing(vocabulary, max_reply_bytes=LIMIT)
    delta = codec.delta(("text", "t"), "a") | {field: {"provider": {"note": "x" * 10_000}}}
    assert until_it_fails(rig, lambda _: rig.say(delta)) == 10


@each_vocabulary
def test_a_crash_does_not_renew_the_limit(vocabulary):
    rig, codec = producing(vocabulary, max_reply_bytes=LIMIT)

    def save_a_part_and_crash(number):
        rig.say(*codec.data("row", "x" * 10_000))
        if not rig.outcome:
            rig.tell(e.SaveWanted, rig.attempt.attempt, number, True)
            rig.crash()
            rig.wait(5)

    assert until_it_fails(rig, save_a_part_and_crash) == 10


@each_vocabulary
def test_a_part_that_a_tool_emits_again_is_shown_once(vocabulary):
    rig, key = running_a_tool(vocabulary)
    parts = [{"type": "data-a", "data": {"x": 1, "y": 2}}, {"type": "data-b", "id": "b", "data": 1}]
    for part in [*parts, {"data": {"y": 2, "x": 1}, "type": "data-a"}, parts[1]]:
        rig.tell(e.ToolEmitted, key, part)
    assert [part for part in map(rig.policy.codec.part_in, rig.turn.reply.chunks()) if part] == parts
