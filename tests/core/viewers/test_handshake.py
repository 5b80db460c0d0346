"""What a WebSocket viewer is told, frame by frame, by the bare core."""

import json
from itertools import count

import pytest

from perdure.core import Conversation
from perdure.core import commands as c
from perdure.core import events as e
from perdure.core import inputs as i
from perdure.core.state.chunks import MAX_DELTA_CHARS
from perdure.core.state.records import Call
from perdure.core.viewers.audience import CATCH_UP
from perdure.core.viewers.handshake import GRACE, RECENT, REMIND
from perdure.core.wire.checks import text_message
from tests.core.rig import VOCABULARIES, Rig
from tests.support.replies import displayed

PAY = Call("pay", "pay", "{}", approval="approve-pay")
LOCATE = Call("locate", "locate", "{}", runner="client")
_numbers = count(1)


class Tab:
    def __init__(self, rig, vocabulary=None):
        self.rig, self.viewer, self._read = rig, next(_numbers), 0
        rig.tell(e.SocketOpened, self.viewer, None, vocabulary)
        self.greeting = self.news()

    @property
    def frames(self):
        return [
            json.loads(frame) for send in self.rig.all(c.Send) if self.viewer in send.viewers for frame in send.frames
        ]

    def news(self):
        """The frames since the last call."""
        frames = self.frames
        fresh, self._read = frames[self._read :], len(frames)
        return fresh

    def raw(self, data):
        self.rig.tell(e.FrameReceived, self.viewer, data, f"frame{next(_numbers)}")
        return self.news()

    def send(self, type, **members):
        return self.raw(json.dumps({"type": f"cf_agent_{type}", **members}))

    def ask(self, request="mine"):
        body = json.dumps({"messages": [text_message(request, "Hello")], "trigger": "submit-message"})
        return self.send("use_chat_request", id=request, init={"body": body})

    def probe(self, *requests, id="probe"):
        return self.send("stream_resume_request", probeId=id, requestIds=requests)

    def ack(self):
        offer = [frame for frame in self.frames if frame["type"] == "cf_agent_stream_resuming"][-1]
        return self.send("stream_resume_ack", id=offer["id"])

    def join(self, *requests):
        self.probe(*requests)
        return self.ack()

    @property
    def text(self):
        return displayed(self.rig.policy.codec, chunks(self.frames)).text


def kinds(frames):
    return [frame["type"].removeprefix("cf_agent_") for frame in frames]


def chunks(frames):
    return [json.loads(frame["body"]) for frame in frames if frame.get("body") and not frame.get("error")]


def ends(frames):
    return [(frame["id"], frame["outcome"]) for frame in frames if frame.get("done")]


def streaming(*said, **policy):
    rig = Rig(**policy)
    rig.send()
    rig.say(*said)
    return rig


def paused(call, **policy):
    rig = streaming("One moment. ", **policy)
    rig.plan(call)
    return rig


# Offers


def test_an_idle_conversation_greets_and_answers_a_probe_with_idle():
    tab = Tab(Rig())
    assert kinds(tab.greeting) == ["identity", "chat_messages"]
    assert tab.probe() == [{"type": "cf_agent_stream_resume_none", "reason": "idle", "probeId": "probe"}]


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_a_reload_midway_gets_the_first_half_at_once_and_then_the_live_tail(vocabulary):
    words = [f"word{number} " for number in range(40)]
    rig = streaming(*words[:20], codec=vocabulary)
    tab = Tab(rig)
    assert tab.probe() == [{"type": "cf_agent_stream_resuming", "id": "request0", "probeId": "probe"}]
    replay = tab.ack()
    assert tab.text == "".join(words[:20]) and all(frame["replay"] for frame in replay)
    assert replay[-1]["replayComplete"]
    rig.finish(*words[20:])
    rig.wait(1)
    live = tab.news()
    assert tab.text == "".join(words) and not any("replay" in frame for frame in live)
    assert ends(live) == [("request0", "completed")] and kinds(live)[-1] == "chat_messages"


def test_a_socket_that_does_not_probe_is_offered_the_run_after_a_grace():
    tab = Tab(rig := streaming("one "))
    rig.wait(GRACE / 2)
    assert tab.news() == []
    rig.wait(GRACE)
    assert tab.news() == [{"type": "cf_agent_stream_resuming", "id": "request0"}]


def test_a_probe_within_the_grace_is_the_only_offer():
    tab = Tab(rig := streaming("one "))
    tab.probe()
    rig.wait(10)
    assert kinds(tab.frames).count("stream_resuming") == 1


def test_a_probe_that_crosses_the_offer_gets_no_second_one():
    tab = Tab(rig := streaming("one "))
    rig.wait(1)
    tab.news()
    assert tab.probe(id=None) == []
    tab.ack()
    assert tab.text == "one "


@pytest.mark.parametrize("id", ["probe", None])
def test_a_probe_behind_the_ack_does_not_cut_off_the_live_tail(id):
    tab = Tab(rig := streaming("one "))
    rig.wait(1)
    tab.ack()
    (answer,) = tab.probe(id=id)
    assert answer["type"] == "cf_agent_stream_resume_none" and "reason" not in answer
    rig.say("two")
    assert tab.text == "one two"


def test_an_ack_that_crosses_a_pending_probe_does_not_double_the_live_tail():
    tab = Tab(rig := streaming("one "))
    rig.wait(1)
    rig.core.owned = False  # so that the answer is routed away, and the probe waits for its receipt
    tab.send("tool_result", toolCallId="none")
    assert kinds(tab.probe()) == ["stream_pending"]
    tab.ack()
    rig.core.owned = True
    rig.tell(e.Asked, rig.all(c.Route)[-1].input)
    tab.ack()
    rig.say("two")
    assert [chunk["delta"] for chunk in chunks(tab.news())] == ["two"]


def test_one_offer_yields_one_replay():
    tab = Tab(streaming("one "))
    assert tab.send("stream_resume_ack", id="request0") == []
    assert tab.join() and tab.ack() == []


@pytest.mark.parametrize("said_before", range(4))
def test_a_chunk_arrives_once_wherever_it_falls_in_the_handshake(said_before):
    rig, tabs = streaming("one "), []
    steps = [lambda: tabs.append(Tab(rig)), lambda: tabs[0].probe(), lambda: tabs[0].ack()]
    steps.insert(said_before, lambda: rig.say("two "))
    for step in steps:
        step()
    rig.say("three")
    assert tabs[0].text == "one two three"


def test_a_turn_that_is_still_silent_is_pending_until_its_first_chunk():
    rig = Rig()
    rig.send()
    tab = Tab(rig)
    assert tab.probe() == [{"type": "cf_agent_stream_pending", "id": "request0", "probeId": "probe"}]
    rig.wait(REMIND + 1)
    assert kinds(tab.news()) == ["stream_pending"]
    rig.say("one")
    assert tab.news() == [{"type": "cf_agent_stream_resuming", "id": "request0", "probeId": "probe"}]
    tab.ack()
    assert tab.text == "one"


def test_a_pending_socket_hears_of_a_turn_that_ends_with_nothing_said():
    rig = Rig()
    rig.send()
    tab = Tab(rig)
    tab.probe()
    rig.ask(i.Stop, None)
    tab.ack()
    rig.wait(1)
    assert ends(tab.frames) == [("request0", "aborted")]


@pytest.mark.parametrize("deltas", [400, 50_000])
def test_a_replay_of_tiny_deltas_is_a_few_frames_of_bounded_size(deltas):
    tab = Tab(streaming(*["word "] * deltas))
    replay = tab.join()
    assert tab.text == "word " * deltas and len(replay) < 10
    assert max(len(frame["body"]) for frame in replay) < MAX_DELTA_CHARS + 200


def test_a_request_that_was_buffered_offline_is_offered_to_the_tab_that_gave_up_on_it():
    tab = Tab(rig := Rig())
    tab.ask()
    assert kinds(tab.probe("mine")) == ["stream_pending"]
    rig.say("one")
    assert kinds(tab.news()) == ["stream_resuming"]


def test_a_request_that_is_sent_twice_attaches_to_the_first():
    Tab(rig := Rig()).ask()
    rig.say("one")
    tab = Tab(rig)
    assert kinds(tab.ask()) == ["stream_resuming"] and len(rig.all(c.StartAttempt)) == 1


# Crashes, and clients that were away


def test_a_reconnect_is_told_that_the_turn_is_recovering_and_when_it_no_longer_is():
    rig = streaming("one two ", continuation="prefill")
    rig.crash()
    tab = Tab(rig)
    assert tab.greeting[-1] == {"type": "cf_agent_chat_recovering", "recovering": True, "id": "request0"}
    tab.join("request0")
    rig.finish("three")
    assert tab.news()[0] == {"type": "cf_agent_chat_recovering", "recovering": False, "id": "request0"}
    assert tab.text == "one two three"


def test_a_replacement_resets_the_asker_and_makes_a_watcher_attach_again():
    asker, watcher = Tab(rig := Rig(continuation="restart")), Tab(rig)
    asker.ask()
    rig.say("old")
    rig.fail()
    rig.wait(1)
    rig.say("new")
    assert {"type": "reset-step"} in chunks(asker.frames) and asker.text == "new"
    assert ends(watcher.news()) == [("mine", "recovering")]
    assert [chunk["delta"] for chunk in chunks(watcher.ack()) if "delta" in chunk] == ["new"]


def test_a_reply_that_ended_meanwhile_is_replayed_and_its_end_is_held_back():
    rig = streaming("one ")
    rig.finish("two")
    tab = Tab(rig)
    assert ends(tab.join("request0")) == [] and tab.text == "one two"
    rig.wait(CATCH_UP)
    assert kinds(late := tab.news()) == ["use_chat_response"] and ends(late) == [("request0", "completed")]
    rig.wait(1)
    assert kinds(tab.news()) == ["chat_messages"]


@pytest.mark.parametrize("probes", [True, False])
def test_a_failure_reaches_a_client_that_was_away_through_an_offer(probes):
    rig = streaming("one ")
    rig.fail("permanent")
    rig.crash()
    tab = Tab(rig)
    tab.probe() if probes else rig.wait(1)
    tab.ack()
    rig.wait(1)
    (end,) = [frame for frame in tab.frames if frame.get("done")]
    assert end["error"] and end["replay"] and "it broke" in end["body"]


def test_an_older_reply_comes_by_the_list_so_that_it_keeps_its_place():
    rig = streaming("one")
    rig.finish()
    rig.send("Again")
    rig.finish("two")
    answer = Tab(rig).join("request0")
    assert kinds(answer) == ["chat_messages"] and len(answer[0]["messages"]) == 4


def test_a_clear_is_announced_to_the_others_and_confirmed_with_an_empty_list():
    rig = streaming("one")
    rig.finish()
    tab, other = Tab(rig), Tab(rig)
    assert tab.send("chat_clear") == [{"type": "cf_agent_chat_messages", "messages": []}]
    assert kinds(other.news()) == ["chat_clear"]


# Answers


@pytest.mark.parametrize("approved", [True, False])
def test_a_tab_that_decides_gets_a_continuation_of_a_copy_that_shows_its_decision(approved):
    tab = Tab(rig := paused(PAY))
    rig.wait(1)
    (update,) = tab.send("tool_approval", toolCallId="pay", approved=approved)
    assert update["message"]["parts"][-1]["state"] == "approval-responded"
    replay = tab.join()
    assert all(frame["continuation"] for frame in replay) and "One moment" not in json.dumps(replay)


def test_a_tab_that_ran_a_tool_gets_the_whole_reply_again():
    tab = Tab(rig := paused(LOCATE))
    rig.wait(1)
    tab.send("tool_result", toolCallId="locate", output="Oslo")
    assert not any("continuation" in frame for frame in tab.join()) and tab.text == "One moment. "


def test_a_tab_that_joins_after_a_decision_loses_its_copy_before_the_offer():
    Tab(rig := paused(PAY)).send("tool_approval", toolCallId="pay", approved=True)
    listed, offer = Tab(rig).probe()
    assert [message["role"] for message in listed["messages"]] == ["user"] and kinds([offer]) == ["stream_resuming"]


def test_a_new_sockets_probe_waits_for_a_decision_that_may_be_right_behind_it():
    rig = paused(PAY)
    quiet = Tab(rig)
    assert quiet.probe() == []
    rig.wait(GRACE)
    assert kinds(quiet.news()) == ["stream_resume_none"]
    tab = Tab(rig)
    tab.probe()
    told = kinds(tab.send("tool_approval", toolCallId="pay", approved=True))
    assert (told[0], told[-1]) == ("message_updated", "stream_resuming")


def test_an_answer_that_leaves_the_turn_waiting_updates_every_tab():
    rig = streaming("Both. ")
    rig.plan(PAY, LOCATE)
    tab, other = Tab(rig), Tab(rig)
    tab.send("tool_result", toolCallId="locate", output="Oslo")
    (update,) = other.news()
    assert update["message"]["parts"][-1]["output"] == "Oslo"


@pytest.mark.parametrize(("away", "answer"), [(1, "stream_resuming"), (RECENT + 1, "stream_resume_none")])
def test_a_resumed_run_that_ended_lately_is_offered_to_a_tab_that_does_not_name_it(away, answer):
    Tab(rig := paused(LOCATE)).send("tool_result", toolCallId="locate", output="Oslo")
    rig.finish("Found.")
    rig.wait(away)
    assert kinds(Tab(rig).probe()) == [answer]


def test_a_run_whose_chunks_expired_before_a_node_read_them_reaches_its_sockets_as_a_list():
    owner = paused(LOCATE)
    follower = Conversation("agent", "chat", owner.policy)
    follower.handle(e.Learned(owner.now, owner.rows))
    follower.handle(e.SocketOpened(owner.now, 1))
    Tab(owner).send("tool_result", toolCallId="locate", output="Oslo")
    owner.finish("Found.")
    commands = follower.handle(e.Learned(owner.now, [row for row in owner.rows if row.kept]))
    commands += follower.handle(e.Tick(owner.now + 1))
    frames = [json.loads(frame) for send in commands for frame in getattr(send, "frames", ())]
    assert not any(frame.get("body") for frame in frames)
    assert frames[-1]["messages"][-1]["parts"][-1]["text"] == "Found."


@pytest.mark.parametrize("codec", VOCABULARIES)
def test_a_socket_that_got_half_a_reply_before_the_rest_expired_gets_the_whole_in_a_list(codec):
    owner = streaming("Half ", codec=codec)
    follower = Conversation("agent", "chat", owner.policy)
    follower.handle(e.Learned(owner.now, owner.rows))
    follower.handle(e.SocketOpened(owner.now, 1, None, codec))
    follower.handle(e.Tick(owner.now + 1))
    ack = json.dumps({"type": "cf_agent_stream_resume_ack", "id": "request0"})
    commands = follower.handle(e.FrameReceived(owner.now + 1, 1, ack, "ack"))
    read = len(owner.rows)
    owner.finish("and whole.")
    commands += follower.handle(e.Learned(owner.now + 2, [row for row in owner.rows[read:] if row.kept]))
    commands += follower.handle(e.Tick(owner.now + 3))
    frames = [json.loads(frame) for send in commands for frame in getattr(send, "frames", ())]
    assert displayed(owner.policy.codec, chunks(frames)).text == "Half "
    assert ends(frames) == [("request0", "completed")]
    assert frames[-1]["messages"][-1]["parts"][-1]["text"] == "Half and whole."


def test_each_ag_ui_socket_learns_the_question_from_a_snapshot():
    asker, watcher = Tab(rig := Rig(codec="ag-ui"), "ag-ui"), Tab(rig, "ag-ui")
    asker.raw(json.dumps({"type": "tanstack-run", "text": "Hello"}))
    rig.say("one")
    assert chunks(watcher.frames)[1]["messages"][0]["content"] == "Hello"
    assert chunks(asker.frames) == chunks(watcher.frames)


# Bad frames


@pytest.mark.parametrize(
    "data",
    [
        b"{}",
        "{",
        "[]",
        '{"type": 1}',
        '{"type": "cf_agent_stream_resume_ack"}',
        '{"type": "cf_agent_stream_resume_request", "requestIds": [1]}',
        '{"type": "cf_agent_tool_approval", "toolCallId": "a"}',
        '{"type": "cf_agent_chat_messages", "messages": [{"role": "user"}]}',
    ],
)
def test_a_malformed_frame_gets_an_error_and_harms_nothing(data):
    tab, other = Tab(rig := Rig()), Tab(rig)
    other.ask()
    tab.news()
    rows = len(rig.rows)
    assert kinds(tab.raw(data)) == ["error"] and len(rig.rows) == rows
    rig.say("one")
    assert tab.text == other.text == "one"


@pytest.mark.parametrize("body", ["{", "{}", '{"messages": []}', '{"messages": [{"id": "a", "role": "system"}]}'])
def test_a_malformed_request_is_ended_with_an_error(body):
    (end,) = Tab(rig := Rig()).send("use_chat_request", id="mine", init={"body": body})
    assert ends([end]) == [("mine", "error")] and end["body"] and rig.rows == []


def test_an_unknown_frame_is_ignored_and_a_call_is_refused():
    tab = Tab(Rig())
    assert tab.raw('{"type": "something-new"}') == []
    assert tab.raw('{"type": "rpc", "id": "7", "method": "m"}')[0]["success"] is False
