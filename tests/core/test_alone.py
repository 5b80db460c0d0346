"""The core's machines can each be built and used with no conversation around them."""

import json

import pytest

from perdure.core import commands as c
from perdure.core import events as e
from perdure.core.clock import Clock
from perdure.core.gate import Gate
from perdure.core.policy import Budget, Policy
from perdure.core.state import records as r
from perdure.core.state.fold import State
from perdure.core.turn import recovery
from perdure.core.viewers.audience import Audience
from perdure.core.viewers.handshake import Handshake
from perdure.core.viewers.loans import Loans
from perdure.core.viewers.sockets import Greeted, Idle, Live

POLICY = Policy(source="model", continuation="prefill", budget=Budget(errors=2), max_steps=2)
BEGUN = [r.Submitted("turn", "request", 0.0), r.Began("turn", 0.0)]
ATTEMPTED = [*BEGUN, r.Attempted(0.0, "step")]
ERROR = r.Interrupted(10.0, "error", "it broke.", retry_after=5.0)


def folded(records):
    state = State(POLICY.codec)
    for seq, record in enumerate(records, 1):
        state.apply(seq, record)
    return state


@pytest.mark.parametrize(
    ("records", "now", "expected"),
    [
        (BEGUN, 0.0, recovery.BeginStep()),
        ([*ATTEMPTED, r.Interrupted(0.0, "crash")], 0.0, recovery.Recover("prefill", True, None)),
        ([*ATTEMPTED, r.Interrupted(0.0, "misfit")], 0.0, recovery.Recover("restart", True, None)),
        ([*ATTEMPTED, ERROR], 12.0, recovery.Rest(15.0)),
        ([*ATTEMPTED, ERROR], 15.0, recovery.Recover("prefill", True, None)),
        ([*ATTEMPTED, ERROR, ERROR], 12.0, recovery.GiveUp("The reply failed 2 times in a row: it broke.")),
        ([*ATTEMPTED, r.Planned(0.0, [r.Call("id", "ask", "{}", "client")])], 0.0, recovery.WaitForAPerson()),
        ([*ATTEMPTED, r.Foreign()], 0.0, recovery.LeaveToOthers()),
    ],
)
def test_what_a_turn_does_next_follows_from_its_records(records, now, expected):
    assert recovery.what_next(folded(records).active, POLICY, now, calls_idle=True, choice=None) == expected


def test_the_gate_holds_a_command_until_the_rows_before_it_are_committed():
    gate = Gate()
    gate.emit(c.Close(1, "done"))
    assert gate.end_event(head=2) == []
    gate.emit(c.Release())
    assert gate.end_event(head=3) == []
    assert gate.confirm(1) == []
    assert gate.confirm(2) == [c.Close(1, "done")]
    assert gate.revoke(c.Release) == [c.Release()]
    assert gate.confirm(3) == []


def test_a_socket_that_comes_late_is_greeted_offered_and_then_live():
    state = folded(ATTEMPTED)
    state.active.extend([{"type": "text-delta", "id": "t", "delta": "Hi"}], None)
    gate = Gate()
    clock = Clock()
    audience = Audience(state, gate, clock)
    handshake = Handshake("agent", "chat", state, clock, audience, Loans(state, clock))

    def after(frame):
        handshake.receive(e.FrameReceived(0.0, 1, json.dumps(frame), "id"))
        return type(audience.sockets[1].state)

    handshake.open(e.SocketOpened(0.0, 1))
    assert isinstance(audience.sockets[1].state, Greeted)
    assert after({"type": "cf_agent_stream_resume_request"}) is Idle
    assert after({"type": "cf_agent_stream_resume_ack", "id": "request"}) is Live
    assert any(b"Hi" in frame for send in gate.end_event(0) for frame in send.frames)
