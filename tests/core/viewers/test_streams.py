"""What a viewer that follows one run over server-sent events is sent, by the bare core."""

import json
from itertools import count

import pytest

from perdure.core import Conversation
from perdure.core import commands as c
from perdure.core import events as e
from perdure.core import inputs as i
from perdure.core.codecs.ag_ui.messages import CLIENT_CALL
from perdure.core.model import Reasoning, ReasoningEnd
from perdure.core.state.fold import REPLIES_IN_MEMORY
from perdure.core.state.records import Call
from perdure.core.viewers.hydration import hydration
from perdure.core.viewers.streams import EXPIRED
from perdure.core.wire.ag_ui import read_ticket
from perdure.core.wire.checks import text_message
from tests.core.rig import Rig
from tests.support.replies import displayed

_numbers = count(1)


class Stream:
    def __init__(self, rig, request="request0", holds="unknown", **named):
        self.rig, self.viewer = rig, next(_numbers)
        rig.tell(e.StreamOpened, self.viewer, rig.policy.codec.name, request, holds, **named)

    @property
    def events(self):
        frames = [frame for send in self.rig.all(c.Send) if self.viewer in send.viewers for frame in send.frames]
        return [dict(line.split(": ", 1) for line in frame.decode().strip().split("\n")) for frame in frames]

    @property
    def chunks(self):
        return [json.loads(event["data"]) for event in self.events if event["data"] != "[DONE]"]

    @property
    def types(self):
        return [chunk["type"] for chunk in self.chunks]

    @property
    def ids(self):
        return [event["id"] for event in self.events if "id" in event]

    @property
    def text(self):
        return "".join(
            chunk["delta"] for chunk in self.chunks if chunk["type"].lower().startswith("text") and "delta" in chunk
        )

    @property
    def closed(self):
        return next((close.how for close in self.rig.all(c.Close) if close.viewer == self.viewer), None)


def streaming(*said, codec="ag-ui", **policy):
    rig = Rig(codec=codec, **policy)
    rig.send()
    rig.say(*said)
    return rig


@pytest.mark.parametrize(
    ("codec", "first", "last"), [("ai-sdk", "start", "finish"), ("ag-ui", "RUN_STARTED", "RUN_FINISHED")]
)
def test_a_late_stream_gets_the_reply_from_its_start_and_then_the_live_tail(codec, first, last):
    stream = Stream(rig := streaming("one ", "two ", codec=codec))
    assert stream.text == "one two " and stream.closed is None
    rig.finish("three")
    assert (stream.types[0], stream.text, stream.types[-1], stream.closed) == (first, "one two three", last, "done")
    assert (stream.events[-1]["data"] == "[DONE]") == (codec == "ai-sdk")


def test_a_stream_that_opens_before_the_first_chunk_is_held_open():
    stream = Stream(rig := streaming())
    assert stream.types[0] == "RUN_STARTED" and stream.closed is None
    rig.say("one")
    assert stream.text == "one"


def test_every_cursor_resumes_with_exactly_the_rest_also_after_a_crash():
    stream = Stream(rig := streaming(), holds="request")
    for item in (Reasoning("Hm, "), Reasoning("so."), ReasoningEnd(), "One ", "moment."):
        rig.say(item)
    rig.plan("weather")
    rig.report("weather", output=21)
    rig.finish("Mild.")
    rig.crash()
    whole = displayed(rig.policy.codec, stream.chunks)
    assert len(stream.ids) == len(set(stream.ids)) == len(stream.chunks) > 12
    for seen, cursor in enumerate(stream.ids[:-1], 1):
        rest = Stream(rig, cursor=cursor)
        assert displayed(rig.policy.codec, stream.chunks[:seen] + rest.chunks) == whole
        assert not set(rest.ids) & set(stream.ids[:seen]) and "RUN_STARTED" not in rest.types


def test_no_id_is_used_again_by_a_replacement_or_a_later_turn():
    first = Stream(rig := streaming("old", continuation="restart"))
    rig.fail()
    rig.wait(1)
    rig.finish("new")
    second = Stream(rig, rig.send("Again").request)
    rig.finish("new")
    ids = first.ids + second.ids
    assert len(ids) == len(set(ids)) and first.text == "oldnew"


def test_a_cursor_into_withdrawn_text_gets_a_snapshot_and_the_replacement():
    before = Stream(rig := streaming("old", continuation="restart"))
    cursor = before.ids[-1]
    rig.crash()
    rig.say("the new one")
    after = Stream(rig, cursor=cursor)
    assert after.types[0] == "MESSAGES_SNAPSHOT" and after.text == "the new one"
    assert [message["role"] for message in after.chunks[0]["messages"]] == ["user"]


def long_chat_that_was_just_asked():
    """Returns the rig, newly loaded with a summary of its 300 messages, and the stream of the tab that asked."""
    rig = Rig(codec="ag-ui", continuation="restart", reads_history=False, context_window=2000, checkpoint_turns=1)
    rig.ask(i.Import, [text_message(f"m{number}", "word " * 70) for number in range(300)])
    for text in ("one", "two"):
        rig.send(text)
        rig.finish("Yes.")
    rig.crash()
    return rig, Stream(rig, rig.send("three").request, "request")


def test_a_plain_send_to_a_long_chat_reads_only_what_the_model_is_shown():
    rig, stream = long_chat_that_was_just_asked()
    rig.finish("Yes.")
    assert (stream.text, stream.types[-1]) == ("Yes.", "RUN_FINISHED")
    assert len(rig.core.state.transcript.in_memory) < 40


def test_a_withdrawal_in_a_long_chat_recalls_the_history_for_its_snapshot():
    rig, stream = long_chat_that_was_just_asked()
    rig.say("old")
    assert rig.core.state.transcript.held_from
    rig.fail()
    rig.wait(60)
    rig.finish("new")
    [snapshot] = [chunk for chunk in stream.chunks if chunk["type"] == "MESSAGES_SNAPSHOT"]
    assert len(snapshot["messages"]) == 305
    assert (stream.text, stream.types[-1]) == ("oldnew", "RUN_FINISHED")


def test_a_snapshot_first_turns_reasoning_that_the_client_may_hold_into_a_message_that_it_will_drop():
    stream = Stream(streaming(Reasoning("Hm")))
    _, first, second, start, _ = stream.chunks
    assert first["messages"][-1] == {"id": start["messageId"], "role": "assistant"}
    assert second["messages"] == first["messages"][:-1]


@pytest.mark.parametrize("cursor", ["-1", "", "2.0.999", "999.0.1", "not ours"])
def test_a_cursor_that_names_no_place_in_the_run_gets_all_of_it(cursor):
    stream = Stream(streaming("one"), cursor=cursor)
    assert "MESSAGES_SNAPSHOT" in stream.types and stream.text == "one"


def test_a_node_that_missed_every_notice_ends_the_stream_when_it_reads_the_log():
    owner, other = streaming("one "), Rig(codec="ag-ui")
    other.core = Conversation("agent", "chat", other.policy)
    other.tell(e.Learned, list(owner.rows))
    stream = Stream(other)
    owner.finish("two")
    other.tell(e.Learned, owner.rows)
    assert (stream.text, stream.closed) == ("one two", "done")


def test_a_queued_run_gets_nothing_of_the_one_before_it():
    rig = streaming("one")
    stream = Stream(rig, rig.send("Again").request, "request")
    rig.finish(" more")
    rig.finish("two")
    assert (stream.text, stream.closed) == ("two", "done")


def test_a_failure_ends_a_stream_that_opens_later():
    rig = streaming("one")
    rig.fail("permanent")
    stream = Stream(rig)
    assert stream.types[-1] == "RUN_ERROR" and "it broke" in stream.chunks[-1]["message"]


def test_a_shutdown_breaks_the_stream_so_that_the_client_comes_back():
    stream = Stream(rig := streaming("one", codec="ai-sdk"))
    rig.tell(e.Drain)
    assert stream.closed == "restart" and "finish" not in stream.types


@pytest.mark.parametrize("codec", ["ai-sdk", "ag-ui"])
def test_a_reply_whose_chunks_are_gone_is_a_snapshot_or_a_clear_error(codec):
    rig = streaming("one", codec=codec)
    for number in range(REPLIES_IN_MEMORY):
        rig.finish()
        rig.send(f"Again {number}")
    stream = Stream(rig)
    if codec == "ai-sdk":
        assert stream.chunks[-1] == {"type": "error", "errorText": EXPIRED}
    else:
        assert stream.chunks[1]["messages"][1]["content"] == "one" and stream.types[-1] == "RUN_FINISHED"


def test_with_no_run_to_follow_an_ag_ui_client_still_gets_the_history():
    rig = Rig(codec="ag-ui")
    rig.ask(i.Import, [{"id": "a", "role": "user", "parts": [{"type": "text", "text": "Old"}]}])
    stream = Stream(rig, None, alias="mine")
    assert stream.chunks[1]["messages"] == [{"id": "a", "role": "user", "content": "Old"}] and stream.closed == "done"


def test_a_run_that_waits_for_an_approval_and_a_client_call_names_both():
    stream = Stream(rig := streaming("Both."), tab="request0")
    rig.plan(Call("pay", "pay", "{}", approval="approve-pay"), Call("locate", "locate", "{}", runner="client"))
    assert [asked["id"] for asked in stream.chunks[-1]["outcome"]["interrupts"]] == [
        "approve-pay",
        f"{CLIENT_CALL}locate",
    ]


@pytest.mark.parametrize("conversation", ["chat", "a~b/ü"])
def test_the_run_that_hydration_names_also_names_its_conversation(conversation):
    ticket = hydration(streaming("one").core.state, conversation)["activeRun"]["runId"]
    assert read_ticket(ticket, None) == read_ticket(ticket, conversation) == (conversation, "request0")
    assert read_ticket(ticket, "another") == ("another", ticket)
    assert read_ticket("run-1", None) == (None, "run-1")


def test_a_node_that_reads_a_wait_after_its_chunks_have_partly_expired_still_tells_its_viewers():
    owner = Rig(codec="ag-ui")
    owner.send()
    owner.plan(Call("c1", "pay", "{}", approval="needed"))
    rows = [row for row in owner.rows if b"approve-c1" not in row.body or row.kept]
    follower = Conversation("agent", "chat", owner.policy)
    follower.handle(e.SocketOpened(0, 1))
    sent = [frame for send in follower.handle(e.Learned(0, rows)) for frame in getattr(send, "frames", ())]
    assert any(b'"done":true' in frame for frame in sent)


def test_a_resume_waits_for_a_turn_that_is_stored_and_has_not_begun():
    rig = Rig()
    rig.send("first")
    rig.finish("One.")
    queued = rig.send("second").request
    began = next(at for at, row in reversed(list(enumerate(rig.rows))) if b'"began"' in row.body)
    follower = Conversation("agent", "chat", rig.policy)
    follower.handle(e.Learned(rig.now, rig.rows[:began]))
    assert follower.resumable() == queued
