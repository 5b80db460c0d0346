"""A client tool is given to one tab at a time, by the bare core."""

import json

import pytest

from perdure.core import Conversation
from perdure.core import commands as c
from perdure.core import events as e
from perdure.core import inputs as i
from perdure.core.state.records import Call, Lent, parse_row
from perdure.core.text import dumps
from perdure.core.viewers.loans import FIRST_REFUSAL, TERM
from perdure.core.viewers.tabs import for_a_new_page
from perdure.core.wire.checks import text_message
from tests.core.rig import Rig

ASKER = 1
OTHER = 2
THIRD = 3
LOCATE = Call("locate", "locate", "{}", runner="client")
SEND = json.dumps(
    {
        "type": "cf_agent_use_chat_request",
        "id": "ask",
        "init": {"body": json.dumps({"messages": [text_message("question", "Where?")]})},
    }
)


def sent_to(viewer, commands):
    sends = [command for command in commands if isinstance(command, c.Send) and viewer in command.viewers]
    return b"".join(frame for send in sends for frame in send.frames)


def given(commands):
    """The viewers that have been sent a call in the form that makes a client run it."""
    return [viewer for viewer in (ASKER, OTHER, THIRD) if b"input-available" in sent_to(viewer, commands)]


def three_tabs(call=LOCATE):
    rig = Rig()
    for viewer in (OTHER, ASKER, THIRD):
        rig.tell(e.SocketOpened, viewer, tab=f"tab{viewer}")
    rig.tell(e.FrameReceived, ASKER, SEND, "turn")
    rig.plan(call)
    return rig


def test_the_tab_that_asked_gets_the_call_at_once_and_keeps_it_while_it_is_open():
    rig = three_tabs()
    assert given(rig.commands) == [ASKER]
    rig.wait(86_400)
    assert given(rig.commands) == [ASKER]
    loans = [row for row in rig.rows if isinstance(parse_row(row.body)[0], Lent)]
    assert len(loans) < 400
    assert rig.turn.run.loan.until > rig.now


def test_every_tab_gets_an_idempotent_call():
    rig = three_tabs(Call("locate", "locate", "{}", runner="client", idempotent=True))
    assert given(rig.commands) == [ASKER, OTHER, THIRD]


def test_one_other_tab_gets_the_call_when_the_first_says_goodbye():
    rig = three_tabs()
    rig.tell(e.ViewerLeft, ASKER, for_good=True)
    rig.wait(2 * FIRST_REFUSAL)
    assert given(rig.commands) == [ASKER, OTHER]


@pytest.mark.parametrize("comes_back", [False, True])
def test_a_tab_whose_link_breaks_has_a_term_to_come_back(comes_back):
    rig = three_tabs()
    rig.wait(3600)
    rig.tell(e.ViewerLeft, ASKER)
    rig.wait(TERM - 1)
    assert given(rig.commands) == [ASKER]
    if comes_back:
        rig.tell(e.SocketOpened, ASKER, tab=f"tab{ASKER}")
    rig.wait(2 + FIRST_REFUSAL)
    assert given(rig.commands) == ([ASKER] if comes_back else [ASKER, OTHER])
    assert rig.turn.run.loan.tab == f"tab{ASKER if comes_back else OTHER}"


def test_a_loan_outlives_a_crash():
    rig = three_tabs()
    rig.crash()
    rig.commands.clear()
    rig.tell(e.SocketOpened, OTHER, tab=f"tab{OTHER}")
    rig.wait(TERM / 2)
    rig.tell(e.SocketOpened, ASKER, tab=f"tab{ASKER}")
    rig.wait(10 * TERM)
    assert given(rig.commands) == [ASKER]


def test_of_two_nodes_that_ask_at_once_only_one_shows_the_call():
    rig = Rig()
    rig.send()
    rig.plan(LOCATE)
    nodes = {viewer: Conversation("agent", "chat", rig.policy) for viewer in (OTHER, THIRD)}
    commands = []
    for viewer, node in nodes.items():
        node.handle(e.Learned(rig.now, rig.rows))
        commands += node.handle(e.SocketOpened(rig.now, viewer))
        commands += node.handle(e.Tick(rig.now + FIRST_REFUSAL))
    requests = [dumps(command.input) for command in commands if isinstance(command, c.Route)]
    assert (len(requests), given(commands)) == (2, [])
    rig.wait(FIRST_REFUSAL)
    rig.tell(e.Posted, requests)
    for node in nodes.values():
        commands += node.handle(e.Learned(rig.now, rig.rows))
        commands += node.handle(e.Tick(rig.now + 1))
    assert given(commands) == [OTHER]


def test_a_second_stream_waits_and_then_gets_the_rest_of_the_reply_without_the_call():
    rig = Rig()
    request = rig.send().request
    rig.tell(e.StreamOpened, OTHER, "ai-sdk", request)
    rig.tell(e.StreamOpened, ASKER, "ai-sdk", request, tab=request)
    rig.plan(LOCATE)
    rig.wait(TERM - 1)
    assert [close.viewer for close in rig.all(c.Close)] == [ASKER]
    rig.ask(i.Respond, [i.Answer("locate", output="Oslo")])
    rig.finish("It is cold there.")
    assert given(rig.commands) == [ASKER]
    assert b"It is cold there." in sent_to(OTHER, rig.commands)
    assert [close.viewer for close in rig.all(c.Close)] == [ASKER, OTHER]


def test_a_producers_call_is_whole_for_others_only_once_it_proves_not_to_be_a_clients():
    rig = Rig("producer")
    request = rig.send().request
    rig.tell(e.StreamOpened, OTHER, "ai-sdk", request)
    rig.tell(e.StreamOpened, ASKER, "ai-sdk", request, tab=request)
    rig.say({"type": "tool-input-available", "toolCallId": "own", "toolName": "weather", "input": {}})
    assert given(rig.commands) == [ASKER]
    rig.say({"type": "tool-output-available", "toolCallId": "own", "output": 1})
    assert given(rig.commands) == [ASKER, OTHER]
    rig.commands = [rig.attempt]
    rig.finish({"type": "tool-input-available", "toolCallId": "theirs", "toolName": "locate", "input": {}})
    rig.wait(TERM - 1)
    assert given(rig.commands) == [ASKER]


def test_a_page_that_loads_is_not_given_a_call():
    rig = three_tabs()
    assert b"input-available" in b"".join(rig.core.messages())
    assert b"input-available" not in b"".join(for_a_new_page(rig.core.state, rig.core.messages()))


def test_a_page_that_is_reloaded_gets_its_call_back_before_a_tab_that_was_open():
    rig = three_tabs()
    rig.tell(e.ViewerLeft, THIRD)
    rig.tell(e.ViewerLeft, ASKER, for_good=True)
    rig.wait(FIRST_REFUSAL - 1)
    rig.tell(e.SocketOpened, THIRD, tab="reloaded")
    rig.wait(TERM)
    assert given(rig.commands) == [ASKER, THIRD]


@pytest.mark.parametrize("may_answer", [True, False])
def test_a_streams_loan_passes_only_to_a_later_tab_that_may_answer(may_answer):
    rig = Rig()
    request = rig.send().request
    rig.tell(e.StreamOpened, OTHER, "ai-sdk", request)
    rig.tell(e.StreamOpened, ASKER, "ai-sdk", request, tab=request)
    rig.plan(LOCATE)
    rig.wait(3600)
    assert given(rig.commands) == [ASKER]
    rig.tell(e.StreamOpened, THIRD, "ai-sdk", request, may_answer=may_answer)
    rig.wait(TERM)
    assert given(rig.commands) == ([ASKER, THIRD] if may_answer else [ASKER])


def test_a_tab_that_follows_the_run_again_and_again_keeps_its_loan_with_few_rows():
    rig = Rig()
    request = rig.send().request
    rig.plan(LOCATE)
    for _ in range(720):
        rig.tell(e.StreamOpened, ASKER, "ai-sdk", request, tab=request)
        rig.wait(5)
        assert rig.turn.run.loan.until > rig.now
    assert len(rig.rows) < 100


class NodeAhead:
    """A node that follows the owner, with a clock that is ten minutes ahead of the owner's."""

    def __init__(self):
        self.owner = Rig()
        self.owner.send()
        self.owner.plan(LOCATE)
        self.commands = []
        self._core = Conversation("agent", "chat", self.owner.policy)
        self.tell(e.Learned, self.owner.rows)

    def tell(self, event, *arguments, **named):
        commands = self._core.handle(event(self.owner.now + 600, *arguments, **named))
        self.commands += commands
        mail = [dumps(command.input) for command in commands if isinstance(command, c.Route)]
        if mail:
            self.owner.tell(e.Posted, mail)
            self.tell(e.Learned, self.owner.rows)

    def wait(self, seconds):
        for _ in range(seconds):
            self.owner.wait(1)
            self.tell(e.Learned, self.owner.rows)
            self.tell(e.Tick)


def waiting_on_a_node_ahead(seconds):
    node = NodeAhead()
    node.tell(e.SocketOpened, ASKER, tab="asker")
    node.wait(seconds)
    return node


def test_a_node_whose_clock_is_ahead_does_not_ask_every_second():
    node = waiting_on_a_node_ahead(300)
    assert given(node.commands) == [ASKER]
    assert len([command for command in node.commands if isinstance(command, c.Route)]) < 20


@pytest.mark.parametrize("age", [120, 150, 180])
def test_a_tab_that_reconnects_to_a_node_whose_clock_is_ahead_keeps_its_loan(age):
    node = waiting_on_a_node_ahead(age)
    node.owner.tell(e.SocketOpened, OTHER, tab="other")
    node.tell(e.ViewerLeft, ASKER)
    node.wait(1)
    node.tell(e.SocketOpened, ASKER, tab="asker")
    node.wait(60)
    assert given(node.commands + node.owner.commands) == [ASKER]


@pytest.mark.parametrize("age", [120, 150, 180])
def test_a_page_that_reloads_on_a_node_whose_clock_is_ahead_gets_its_call_back_at_once(age):
    node = waiting_on_a_node_ahead(age)
    node.tell(e.ViewerLeft, ASKER, for_good=True)
    node.wait(1)
    node.tell(e.SocketOpened, THIRD, tab="reloaded")
    node.wait(2)
    assert given(node.commands) == [ASKER, THIRD]
