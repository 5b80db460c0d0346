"""Viewers that came while a name was free, on the node that writes it and on one that follows."""

import pytest

from perdure.core import Conversation
from perdure.core import commands as c
from perdure.core import events as e
from perdure.core import inputs as i
from perdure.core.state.records import Checkpointed, parse_row
from perdure.core.text import dumps
from perdure.core.wire.checks import text_message
from tests.core.rig import Rig

ANN = 1
BOB = 2


def sent_to(viewer, commands):
    sends = [command for command in commands if isinstance(command, c.Send) and viewer in command.viewers]
    return b"".join(frame for send in sends for frame in send.frames)


def closed(commands):
    return [command.viewer for command in commands if isinstance(command, c.Close)]


def follower(rig, rows=()):
    core = Conversation("agent", "chat", rig.policy)
    core.handle(e.Learned(rig.now, rows))
    return core


@pytest.mark.parametrize("follows", [False, True])
def test_a_socket_that_waited_on_a_free_name_is_closed_before_it_hears_of_anothers_send(follows):
    rig = Rig()
    other = follower(rig)
    for viewer, user in {ANN: "ann", BOB: "bob"}.items():
        rig.tell(e.SocketOpened, viewer, user=user)
        other.handle(e.SocketOpened(rig.now, viewer, user=user))
    rig.send("secret", user="ann")
    rig.finish("A secret reply")
    commands = other.handle(e.Learned(rig.now, rig.rows)) if follows else rig.commands
    assert closed(commands) == [BOB]
    assert (b"secret" in sent_to(ANN, commands), b"secret" in sent_to(BOB, commands)) == (True, False)


def test_a_frame_through_a_node_that_has_not_heard_of_the_first_send_is_refused_by_the_one_that_has():
    rig = Rig()
    other = follower(rig)
    other.handle(e.SocketOpened(rig.now, BOB, user="bob"))
    rig.send("secret", user="ann")
    [route] = other.handle(e.FrameReceived(rig.now, BOB, '{"type":"cf_agent_chat_clear"}', "clear"))
    rig.tell(e.Posted, [dumps(route.input)])
    assert (rig.core.state.receipts["clear"].refusal, rig.history) == ("forbidden", ["secret"])


def test_a_stranger_gets_no_stream_and_a_former_owner_loses_theirs():
    rig = Rig()
    request = rig.send("a", user="ann").request
    rig.tell(e.StreamOpened, ANN, "chunks", request, user="ann")
    rig.tell(e.StreamOpened, BOB, "chunks", request, user="bob")
    rig.ask(i.Update, owner="eve")
    rig.finish("secret")
    assert closed(rig.commands) == [BOB, ANN]
    assert (sent_to(BOB, rig.commands), b"secret" in sent_to(ANN, rig.commands)) == (b"", False)


def test_an_input_that_creates_nothing_claims_nothing():
    rig = Rig()
    rig.ask(i.Stop, user="bob")
    rig.ask(i.Clear, user="bob")
    assert rig.ask(i.Submit, "request", regenerate_after="typo", user="bob").refusal == "invalid"
    rig.ask(i.SetMessages, [text_message("a", "a")], user="ann")
    assert rig.core.state.details.owner == "ann"


def test_a_switch_to_messages_that_a_follower_never_loaded_sends_its_sockets_to_fetch_them():
    rig = Rig(checkpoint_turns=1)
    rig.send("a")
    rig.finish("first")
    first = rig.turn.id
    rig.ask(i.SetMessages, [])
    base = next(row.seq for row in rig.rows if isinstance(parse_row(row.body)[0], Checkpointed))
    other = follower(rig, [row for row in rig.rows if row.seq >= base])
    assert sent_to(ANN, other.handle(e.SocketOpened(rig.now, ANN)))
    rig.ask(i.Switch, first)
    assert closed(other.handle(e.Learned(rig.now, rig.rows))) == [ANN]
