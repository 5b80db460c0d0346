"""Faults that the simulator found, each as the few steps that show it. `settle` checks every guarantee."""

from msgspec.json import decode

from perdure.core.policy import Policy
from tests.simulation.scenario import Scenario
from tests.simulation.world import World


def begun(*tools: str, terse: bool = True) -> World:
    """Two nodes, each with a tab. Node 0 owns the conversation, and has just called the model."""
    world = World(Scenario(Policy(source="model"), (tools,) if tools else (), terse=terse))
    play(world, ("connect", 0, 0, True), ("connect", 1, 1, True), ("ask", 0, "send"), ("route", 0), *commit(0))
    return world


def play(world: World, *steps: tuple) -> None:
    for step in steps:
        world.do(step)


def commit(node: int) -> list[tuple]:
    return [("write", node), ("hear", node)]


def test_an_answer_that_waits_in_the_inbox_for_the_next_owner_is_not_taken_for_a_crash():
    world = begun("gated")
    play(world, ("produce", 0, 9), ("produce", 0), *commit(0), ("answer", 1), ("route", 1))
    play(world, ("drain", 0, False), ("release", 0), ("claim", 1))
    world.settle()
    assert world.audit.turns["t0"].outcome == "completed"
    assert world.audit.turns["t0"].interruptions == 0


def test_a_viewer_on_another_node_hears_the_end_of_a_reply_that_was_cleared_before_that_node_read_it():
    world = begun()
    play(world, ("produce", 0), *commit(0), ("read", 1), ("follow", 2, 1, 1))
    assert world.viewers[1].tapes
    play(world, ("ask", 0, "clear"), *commit(0), ("read", 1))
    assert not world.viewers[1].tapes
    world.settle()


def test_an_input_from_another_node_is_answered_though_a_clearing_deleted_its_receipt():
    world = begun()
    play(world, ("ask", 1, "send"), ("route", 1), ("mail", 0), ("ask", 0, "clear"), *commit(0), ("read", 1))
    assert world.nodes[1].unanswered == []
    world.settle()


def test_a_message_is_not_sent_again_after_a_clearing_by_a_node_that_wrongly_thinks_its_write_was_lost():
    world = begun()
    play(world, ("ask", 0, "send"), ("ask", 0, "clear"), ("write", 0), ("lapse",), ("claim", 1), ("rewrite", 0))
    world.settle()
    assert world.audit.transcript == []


def test_a_posted_input_is_acknowledged_by_a_node_that_took_it_from_the_inbox_and_was_then_fenced():
    world = begun()
    play(world, ("ask", 1, "send"), ("route", 1), ("crash", 0), ("claim", 1), ("lapse",), ("claim", 0), *commit(1))
    world.settle()
    assert world.nodes[1].unanswered == []


def test_a_message_sent_twice_just_after_a_stop_does_not_cut_the_messages_queued_behind_it():
    world = begun()
    play(world, ("ask", 0, "send"), *commit(0), ("ask", 1, "stop", 1), ("ask", 1, "resend", 1))
    play(world, ("route", 1), ("route", 1), ("mail", 0))
    world.settle()
    assert world.audit.transcript == ["ut0", "ut1", "t1"]


def test_the_id_of_a_call_that_was_stopped_while_it_streamed_is_not_used_again():
    world = begun("plain", terse=False)
    play(world, ("produce", 0, 9), ("ask", 0, "stop"), ("ask", 0, "send"))
    world.settle()
    parts = [part for body in world.compare().messages() for part in decode(body)["parts"]]
    first, second = [part["toolCallId"] for part in parts if "toolCallId" in part]
    assert first != second


def test_a_tab_whose_ack_crosses_a_pending_probe_gets_each_chunk_once():
    world = begun("gated", "plain")
    play(world, ("produce", 0, 9), ("produce", 0), *commit(0), ("read", 1), ("probe", 1))
    play(world, ("answer", 1), ("ack", 1), ("route", 1), ("mail", 0), *commit(0), ("read", 1), ("ack", 1))
    world.settle()
    assert world.counts["tab: offer taken"] == 2


def test_a_tab_that_clears_is_not_left_with_a_list_that_was_already_on_its_way():
    world = begun()
    play(world, ("ask", 0, "send"), ("ask", 0, "clear"))
    world.settle()
    assert world.viewers[0].messages == []


def test_a_stream_is_told_when_chunks_before_a_wait_expired_before_its_node_read_them():
    world = begun("plain", "gated")
    play(world, ("produce", 0, 9), ("produce", 0), *commit(0), ("follow", 2, 1, 1), ("work", 0, 0), ("work", 0, 0))
    play(world, ("ask", 0, "stop"), *commit(0), ("expire",), ("read", 1))
    world.settle()
    assert world.counts["stream: expired"] == 1


def test_a_late_result_of_a_withdrawn_idempotent_call_does_not_cost_the_reply_its_opening_text():
    world = World(Scenario(Policy(), (("idempotent",),), naive=True, terse=True))
    play(world, ("connect", 0, 0, True), ("ask", 0, "send"), ("route", 0), *commit(0))
    play(world, ("produce", 0, 9), ("produce", 0), *commit(0), ("lapse",), ("claim", 1), *commit(1), ("produce", 1))
    play(world, ("work", 0, 0), ("work", 0, 0), *commit(0), ("route", 0), ("mail", 1), ("fail", 1, "transient"))
    world.settle()
    assert b"Step 0 of" in world.compare().messages()[-1]
