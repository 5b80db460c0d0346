"""A tab that keeps its own list is sent as little as it can do with, and still ends with the stored history."""

import json
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure.core import commands as c
from perdure.core import events as e
from perdure.core import inputs as i
from perdure.core.prompt import text_of
from perdure.core.state.records import Call
from perdure.core.viewers.copies import RENDER_LAG
from perdure.core.wire.checks import text_message
from tests.core.rig import Rig

_numbers = count(1)


class StockTab:
    """Keeps its messages as `useAgentChat` does. Frames are on their way until it reads them."""

    def __init__(self, rig, limit=None):
        self.rig = rig
        self.viewer = next(_numbers)
        self.messages = []
        self.received = []
        self.stopped = set()
        self.request = None
        self._reply = None
        rig.tell(e.SocketOpened, self.viewer, None, "ai-sdk", limit=limit)

    @property
    def texts(self):
        return [text_of(message) for message in self.messages]

    def read(self, most=None):
        """Take in the frames that are on their way, and return them as they were sent."""
        sent = [frame for send in self.rig.all(c.Send) if self.viewer in send.viewers for frame in send.frames]
        fresh = sent[len(self.received) :][:most]
        self.received += fresh
        for frame in map(json.loads, fresh):
            self._apply(frame)
        return fresh

    def _apply(self, frame):
        if frame["type"] == "cf_agent_chat_messages":
            self.messages = [m for m in frame["messages"] if m["id"] not in frame.get("queuedMessageIds", ())]
        elif frame["type"] == "cf_agent_message_updated":
            self.messages = [frame["message"] if m["id"] == frame["message"]["id"] else m for m in self.messages]
        elif frame["type"] == "cf_agent_chat_clear":
            self.messages = []
        elif frame.get("body", "").startswith('{"type":"start"') and frame["id"] not in self.stopped:
            id = json.loads(frame["body"])["messageId"]
            if all(message["id"] != id for message in self.messages):
                self.messages.append({"id": id, "role": "assistant", "parts": []})

    def send(self, type, **members):
        data = json.dumps({"type": f"cf_agent_{type}", **members})
        self.rig.tell(e.FrameReceived, self.viewer, data, f"frame{next(_numbers)}")

    def ask(self, text, *parts):
        self.request = f"request-{next(_numbers)}"
        message = text_message(f"{self.request}-user", text)
        self.messages.append(message | {"parts": [*message["parts"], *parts]})
        body = json.dumps({"messages": self.messages[-2:], "trigger": "submit-message"})
        self.send("use_chat_request", id=self.request, init={"body": body})

    def stop(self):
        self.stopped.add(self.request)
        self.send("chat_request_cancel", id=self.request)

    def turn(self, text, *parts):
        """Returns what it is sent for a whole turn."""
        self.read()
        self.ask(text, *parts)
        self.rig.finish("Yes.")
        self.rig.wait(1)
        return self.read()


def lists_in(frames):
    return [frame for frame in frames if frame.startswith(b'{"type":"cf_agent_chat_messages"')]


def chat_of(messages, **policy):
    rig = Rig(**policy)
    rig.ask(i.Import, [text_message(f"m{number}", f"m{number}") for number in range(messages)])
    return rig


def test_after_three_large_photos_the_asker_gets_only_the_turn_and_a_watcher_one_list():
    rig = Rig()
    asker = StockTab(rig)
    watcher = StockTab(rig)
    for number in range(3):
        asker.turn("Look", {"type": "file", "mediaType": "image/png", "url": f"data:,{number}" + "A" * 5_000_000})
    watcher.read()
    assert sum(map(len, asker.turn("Thanks"))) < 2000
    assert len(lists_in(watcher.read())) == 1
    assert asker.messages == watcher.messages == rig.core.state.history()


def test_after_10000_turns_a_tab_gets_one_list_with_its_first_turn_and_then_only_turns():
    tab = StockTab(chat_of(20_000))
    assert len(lists_in(tab.turn("One"))) == 1
    assert sum(map(len, tab.turn("Two"))) < 2000
    assert tab.texts[-5:] == ["m19999", "One", "Yes.", "Two", "Yes."]


def test_a_client_that_we_do_not_know_is_sent_the_list_before_and_after_a_reply():
    rig = Rig()
    rig.tell(e.SocketOpened, 0)
    rig.commands.clear()
    rig.send()
    rig.finish("Yes.")
    rig.wait(1)
    assert len(lists_in(frame for send in rig.all(c.Send) for frame in send.frames)) == 2


def test_a_question_that_a_list_on_its_way_takes_out_of_the_tab_comes_back():
    rig = Rig()
    tab = StockTab(rig)
    tab.turn("One")
    StockTab(rig).send("chat_messages", messages=tab.messages)
    tab.ask("Two")
    rig.finish("Yes.")
    rig.wait(1)
    tab.read()
    assert tab.texts == ["One", "Yes.", "Two", "Yes."]


def test_a_hasty_send_that_is_answered_with_a_list_gets_another_after_its_reply():
    rig = Rig()
    tab = StockTab(rig)
    tab.turn("One")
    StockTab(rig).send("chat_messages", messages=tab.messages)
    hasty = tab.turn("Two")
    assert lists_in(hasty)[1:] == hasty[-1:]
    rig.wait(RENDER_LAG)
    assert len(lists_in(tab.turn("Three"))) == 1
    assert lists_in(tab.turn("Four")) == []


def test_a_tab_that_stops_a_reply_which_has_just_ended_gets_that_reply():
    rig = Rig()
    tab = StockTab(rig)
    tab.turn("One")
    tab.ask("Two")
    rig.finish("Yes.")
    tab.stop()
    rig.wait(1)
    tab.read()
    assert tab.texts == ["One", "Yes.", "Two", "Yes."]


STEPS = ["ask", "ask", "finish", "finish", "read one", "read", "read", "say", "wait", "stop", "fail", "clear", "server"]


@settings(max_examples=200, deadline=None)
@given(st.sampled_from(["queue", "latest", "drop"]), st.lists(st.tuples(st.sampled_from(STEPS), st.booleans())))
def test_tabs_end_with_the_stored_history_however_late_their_frames_come(overlap, steps):
    rig = Rig(overlap=overlap)
    tabs = [StockTab(rig), StockTab(rig)]
    tabs[0].turn("First")
    for step, is_second in steps:
        tab = tabs[is_second]
        match step:
            case "ask":
                tab.ask("Hi")
            case "read" | "read one":
                tab.read(1 if step == "read one" else None)
            case "say":
                rig.say("Well. ")
            case "finish":
                rig.finish("Yes.")
            case "fail":
                rig.fail("permanent")
            case "wait":
                rig.wait(1)
            case "stop":
                tab.stop()
            case "clear":
                rig.ask(i.Clear)
            case "server":
                rig.send(f"server{next(_numbers)}")
    while rig.core.state.active:
        rig.finish("Yes.")
    rig.wait(1)
    for tab in tabs:
        tab.read()
        assert tab.messages == rig.core.state.history()


def test_300_approvals_one_by_one_are_confirmed_by_one_message():
    rig = Rig()
    tab = StockTab(rig)
    tab.ask("Pay them all")
    rig.plan(*(Call(f"pay{number}", "pay", "{}", approval=f"approve{number}") for number in range(300)))
    rig.wait(1)
    tab.read()
    for number in range(299):
        tab.send("tool_approval", toolCallId=f"pay{number}", approved=True)
        rig.wait(1)
    rig.wait(60)
    assert len(tab.read()) == 1
    assert tab.messages == rig.core.state.history()


def test_a_tab_is_not_sent_its_own_output_which_would_undo_a_decision_that_it_has_made_since():
    rig = Rig()
    tabs = [StockTab(rig), StockTab(rig)]
    tabs[0].ask("Both")
    rig.plan(Call("pay", "pay", "{}", approval="approve"), Call("locate", "locate", "{}", runner="client"))
    rig.wait(1)
    for tab in tabs:
        tab.read()
    tabs[0].send("tool_result", toolCallId="locate", output="Oslo")
    rig.wait(1)
    assert [len(tab.read()) for tab in tabs] == [0, 1]


# Only the last messages


@pytest.fixture
def cold():
    rig = chat_of(1000, checkpoint_bytes=1000)
    rig.crash()
    return rig


def test_a_socket_with_a_limit_recalls_and_is_sent_only_the_last_messages(cold):
    tab = StockTab(cold, limit=3)
    tab.read()
    assert tab.texts == ["m997", "m998", "m999"]
    assert len(cold.core.state.transcript.in_memory) == 3


@pytest.mark.parametrize(("listed", "left"), [([0, 2], ["m997", "m999"]), ([], ["m997", "m998", "m999"])])
def test_its_set_messages_leaves_the_earlier_history_alone(cold, listed, left):
    tab = StockTab(cold, limit=3)
    tab.read()
    tab.send("chat_messages", messages=[tab.messages[position] for position in listed])
    assert cold.history == [*(f"m{number}" for number in range(997)), *left]


def test_it_is_sent_away_when_another_node_cuts_the_history_back_to_what_this_one_has_not_loaded(cold):
    follower = Rig()
    follower.rows = cold.rows.copy()
    follower.marks = cold.marks
    follower.core = type(cold.core)("agent", "chat", cold.policy)
    follower.tell(e.Learned, [row for row in cold.rows if row.seq >= cold.base])
    tab = StockTab(follower, limit=3)
    cold.ask(i.Submit, "edit", text_message("m5", "changed"))
    follower.tell(e.Learned, cold.rows)
    assert follower.all(c.Close) == [c.Close(tab.viewer, "restart")]
