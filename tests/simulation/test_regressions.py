"""Faults that the simulator found, each as the few steps that show it. `settle` checks every guarantee."""

from contextlib import ExitStack

import pytest

from perdure.adapters import Chat
from perdure.core.policy import Policy
from tests.simulation.scenario import Release, Scenario
from tests.simulation.seeds import simulate
from tests.simulation.verdict import served, settle
from tests.simulation.world import World

RESPOND = [("produce", 0, 0, 9), ("produce", 0), ("commit", 0)]
"""Node 0's model gives its whole response, and that is stored."""
RUN_TOOL = [("work", 0), ("work", 0)]


@pytest.fixture
def begun():
    """Two nodes, each with a tab. Node 0 owns the conversation, and has just called the model. Only writes are slow."""
    with ExitStack() as stack:

        def begin(*tools, **settings):
            settings = {"policy": Policy(source="model"), "terse": True, "slow_calls": ("write",)} | settings
            world = stack.enter_context(World(Scenario(script=(tools,) if tools else (), **settings)))
            play(world, ("connect", 0, 0), ("connect", 1, 1), ("ask", 0, "send"), ("commit", 0))
            return world

        yield begin


def play(world, *steps):
    """Besides the world's steps there is `commit`, which lets a node store all that it has."""
    for step in steps:
        if step[0] == "commit":
            commit(world, node=step[1])
        else:
            world.do(step)


def commit(world, node):
    world.do(("tick", 0.01))
    while ("write", node, 0) in world.due() or ("hear", node, 0) in world.due():
        world.do(("write" if ("write", node, 0) in world.due() else "hear", node))


def tab(world, at):
    return world.users.links[at].tab


def test_an_answer_that_waits_in_the_inbox_for_the_next_owner_is_not_taken_for_a_crash(begun):
    world = begun("gated")
    play(world, *RESPOND, ("answer", "c0", 1), ("drain", 0), ("notify", 1))
    settle(world)
    assert world.counts["store: claimed with mail"] == 1
    assert world.audits["c0"].turns["a000"].outcome == "completed"
    assert world.audits["c0"].turns["a000"].interruptions == 0


def test_a_viewer_on_another_node_hears_the_end_of_a_reply_that_was_cleared_before_that_node_read_it(begun):
    world = begun()
    play(world, ("produce", 0), ("commit", 0), ("notify", 1), ("follow", 2, 1))
    assert tab(world, 1).tapes
    play(world, ("ask", 0, "clear"), ("commit", 0), ("notify", 1))
    assert not tab(world, 1).tapes
    settle(world)


def test_an_input_from_another_node_is_answered_though_a_clearing_deleted_its_receipt(begun):
    world = begun()
    play(world, ("call", "c0", 1, "send"), ("notify", 0), ("ask", 0, "clear"), ("commit", 0))
    assert world.processes[1].callers
    play(world, ("notify", 1))
    assert not world.processes[1].callers
    settle(world)


def test_a_message_is_not_sent_again_after_a_clearing_by_a_node_that_wrongly_thinks_its_write_was_lost(begun):
    world = begun()
    play(world, ("produce", 0), ("call", "c0", 0, "send"), ("call", "c0", 0, "clear"))
    play(world, ("write", 0), ("hear", 0), ("write", 0), ("lapse", 0), ("ask", 1, "stop"))
    play(world, ("lose", 0), ("tick", 0.1), ("commit", 0))
    assert world.counts["node: fenced"] == 1
    settle(world)
    assert world.audits["c0"].transcript == []


def test_a_posted_input_is_acknowledged_by_a_node_that_took_it_from_the_inbox_and_was_then_fenced(begun):
    world = begun()
    play(world, ("call", "c0", 1, "send"), ("crash", 0), ("notify", 1), ("lapse", 1), ("notify", 0), ("commit", 1))
    assert world.counts["node: fenced"] == 1
    settle(world)


def test_a_message_sent_twice_just_after_a_stop_does_not_cut_the_messages_queued_behind_it(begun):
    world = begun()
    play(world, ("ask", 0, "send"), ("commit", 0), ("ask", 1, "stop", 1), ("ask", 1, "resend", 1), ("notify", 0))
    settle(world)
    assert world.audits["c0"].transcript == ["c0-a000", "c0-a001", "a001"]


def test_the_id_of_a_call_that_was_stopped_while_it_streamed_is_not_used_again(begun):
    world = begun("plain", terse=False)
    play(world, ("produce", 0, 0, 9), ("commit", 0), ("ask", 0, "stop"), ("ask", 0, "send"))
    settle(world)
    parts = [part for message in served(world, "c0", Chat.messages) for part in message["parts"]]
    first, second = [part["toolCallId"] for part in parts if "toolCallId" in part]
    assert first != second


def test_a_tab_whose_ack_crosses_a_pending_probe_gets_each_chunk_once(begun):
    world = begun("gated", "plain")
    play(world, *RESPOND, ("notify", 1), ("probe", 1), ("answer", "c0", 1), ("ack", 1))
    play(world, ("notify", 0), ("commit", 0), ("notify", 1), ("ack", 1))
    settle(world)
    assert world.counts["tab: offer taken"] == 2


def test_a_tab_that_clears_is_not_left_with_a_list_that_was_already_on_its_way(begun):
    world = begun()
    play(world, ("ask", 0, "send"), ("ask", 0, "clear"))
    settle(world)
    assert tab(world, 0).messages == []


def test_a_stream_is_told_when_chunks_before_a_wait_expired_before_its_node_read_them(begun):
    world = begun("plain", "gated")
    play(world, *RESPOND, ("follow", 2, 1), *RUN_TOOL, ("ask", 0, "stop"), ("commit", 0), ("expire",), ("notify", 1))
    settle(world)
    assert world.counts["stream: expired"] == 1


def test_a_late_result_of_a_withdrawn_idempotent_call_does_not_cost_the_reply_its_opening_text(begun):
    world = begun("idempotent", policy=Policy(), naive=True)
    play(world, ("produce", 0, 0, 9), ("commit", 0), ("lapse", 0), ("notify", 1), ("commit", 1), ("produce", 1))
    play(world, *RUN_TOOL, ("commit", 0), ("notify", 1), ("fail", 1, 0, "transient"))
    settle(world)
    assert world.counts["input: late result"] == 1
    assert "Step 0 of" in str(served(world, "c0", Chat.messages)[-1])


def test_a_node_can_read_a_conversation_while_its_first_write_is_on_its_way():
    with World(Scenario(Policy(), slow_calls=("write",))) as world:
        play(world, ("call", "c0", 0, "send"), ("connect", 0, 0))
        settle(world)
        assert world.audits["c0"].transcript == ["c0-a000", "a000"]


def test_a_load_that_another_load_has_overtaken_leaves_no_hole_in_a_reply():
    with World(Scenario(Policy(source="model"), tabs=3, slow_calls=("read",))) as world:
        play(world, ("connect", 0, 0), ("read", 0), ("hear", 0), ("ask", 0, "send"), ("produce", 0), ("tick", 0.01))
        play(world, ("connect", 1, 1), ("connect", 2, 1), ("read", 1))
        play(world, ("produce", 0, 0, 9), ("produce", 0), ("ask", 0, "send"), ("read", 1))
        play(world, ("hear", 1), ("ack", 1), ("hear", 1))
        settle(world)
        assert world.audits["c0"].transcript == ["c0-a000", "a000", "c0-a001", "a001"]


@pytest.mark.parametrize("reading", [("follow", 2, 0), ("browse", "c0", 0, 12)])
def test_nobody_is_told_that_something_is_gone_before_the_clear_is_stored(begun, reading):
    world = begun(policy=Policy(source="model", codec="pi"))
    play(world, ("call", "c0", 0, "clear"), reading, ("crash", 0))
    settle(world)
    assert world.audits["c0"].transcript == ["c0-a000", "a000"]


def test_a_call_that_was_planned_as_idempotent_is_not_started_by_a_tool_that_is_not(begun):
    world = begun("idempotent", upgrade=Release(Policy(source="model"), "idempotence"))
    play(world, ("drain", 0), *RESPOND, ("notify", 1), ("commit", 1))
    assert not world.processes[1].tools
    settle(world)
    assert world.audits["c0"].ledger() == [("a000", "call", ["not-run"])]


def test_a_producer_goes_on_with_a_turn_whose_calls_a_model_had_only_planned(begun):
    world = begun("plain", upgrade=Release(Policy(source="producer")))
    play(world, ("drain", 0), *RESPOND, ("notify", 1))
    settle(world)
    assert world.audits["c0"].turns["a000"].outcome == "completed"


def test_a_node_does_not_forget_how_long_it_has_offered_a_turn_that_it_cannot_read(begun):
    world = begun()
    play(world, ("crash", 0), ("newer_record", "c0"), ("notify", 0), ("tick", 1.0))
    play(world, ("tick", 35.0), ("tick", 35.0), ("notify", 0), ("commit", 0))
    assert world.audits["c0"].turns["a000"].outcome == "failed"
    settle(world)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(2713, id="a frozen owner recalls a past that another node has cleared"),
        pytest.param(5148, id="a stream's node hears of a waiting turn's end only from a clearing"),
        pytest.param(17533, id="a node that is handing over takes its own packing for lost rows"),
        pytest.param(32927, id="a result overtakes the reconciliation of a stopped call, whose slot must be freed"),
        pytest.param(105586, id="a model continues the text that a producer wrote after a failed call"),
        pytest.param(106310, id="a node whose clock is far ahead asks for a loan every second"),
    ],
)
def test_a_fault_whose_steps_are_too_many_to_list(seed):
    happened = simulate(seed)
    assert happened["turn: completed"] + happened["turn: failed"] + happened["turn: stopped"]
