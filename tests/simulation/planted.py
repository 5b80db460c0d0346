"""Bugs planted by monkeypatch, to show that the checks can fail. Each names the guarantee that must catch it."""

import itertools
from collections.abc import Callable
from hashlib import sha256
from typing import Any, NamedTuple

from msgspec.structs import replace
from pytest import MonkeyPatch

from perdure.core import commands as c
from perdure.core import events as e
from perdure.core import inputs as i
from perdure.core import needs
from perdure.core.gate import Gate
from perdure.core.log import Append
from perdure.core.state import fold
from perdure.core.state import records as r
from perdure.core.state.fold import State
from perdure.core.state.ledger import Entry, Ledger
from perdure.core.state.turn import Spent, Turn
from perdure.core.turn import calls, checkpoints, children, merge, recovery, terms
from perdure.core.turn.admission import Admission
from perdure.core.turn.fitting import Fitting
from perdure.core.turn.handover import Handover
from perdure.core.turn.lifecycle import Lifecycle
from perdure.core.turn.meter import Meter
from perdure.core.turn.outbox import Outbox
from perdure.core.wire import cloudflare as frames
from perdure.core.wire.checks import parse
from perdure.storage import payloads
from tests.simulation.scenario import CHILDREN, Scenario
from tests.simulation.store import Handle

Plant = Callable[[MonkeyPatch], None]
Filter = Callable[[Scenario], object]


class Bug(NamedTuple):
    guarantee: int
    plant: Plant
    shows_in: Filter
    """The scenarios that are worth trying. It only saves time."""


BUGS: dict[str, Bug] = {}


def breaks(guarantee: int, shows_in: Filter = lambda scenario: True) -> Callable[[Plant], Plant]:
    def register(plant: Plant) -> Plant:
        BUGS[plant.__name__] = Bug(guarantee, plant, shows_in)
        return plant

    return register


def _after(patch: MonkeyPatch, owner: Any, name: str, then: Callable[..., Any]) -> None:
    """Pass a function's result, and its arguments, through `then`."""
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *given, **named: then(original(*given, **named), *given))


def _has_a_small_budget(scenario: Scenario) -> bool:
    return scenario.policy.budget.interruptions < 10


def _is_cut_often(scenario: Scenario) -> bool:
    return scenario.policy.budget.interruptions == 2 and scenario.favoured == "fail" and len(scenario.script) > 1


def _continues_often(scenario: Scenario) -> bool:
    policy = scenario.policy
    keeps_partials = policy.continuation == "prefill" and policy.persist and not policy.asks_on_recovery
    return keeps_partials and scenario.favoured == "fail" and not scenario.terse and not scenario.script


def _cuts_calls(scenario: Scenario) -> bool:
    return scenario.cuts_tools and bool(scenario.script) and scenario.policy.source == "model"


def _begins_with(*tools: str) -> Filter:
    return lambda scenario: scenario.script and scenario.script[0][0] in tools


def _has_a_hook(scenario: Scenario) -> bool:
    return scenario.policy.delivers_turn_ends


def _has_checkpoints(scenario: Scenario) -> bool:
    return scenario.policy.checkpoint_turns == 1 and scenario.earlier_turns > 0


def _changes_its_vocabulary(scenario: Scenario) -> bool:
    return scenario.upgrade is not None and scenario.upgrade.policy.codec is not scenario.policy.codec


def _changes_a_tool_in_use(scenario: Scenario) -> bool:
    in_use = scenario.script and scenario.script[0][0] == "idempotent" and scenario.nodes == 1
    return in_use and _cuts_calls(scenario) and scenario.upgrade and scenario.upgrade.tools == "idempotence"


# The gate


def _skip_the_gate(patch: MonkeyPatch, kind: type) -> None:
    _after(patch, Gate, "end_event", lambda commands, gate, head: commands + gate.revoke(kind))


@breaks(1)
def send_before_commit(patch: MonkeyPatch) -> None:
    _skip_the_gate(patch, c.Send)


@breaks(1)
def acknowledge_before_commit(patch: MonkeyPatch) -> None:
    _skip_the_gate(patch, c.Acknowledge)


@breaks(4)
def tool_start_before_commit(patch: MonkeyPatch) -> None:
    _skip_the_gate(patch, c.RunTool)


@breaks(6)
def no_fence(patch: MonkeyPatch) -> None:
    patch.setattr(Handle, "holds", lambda self, log, epoch: True)


# Recovery


@breaks(2, _continues_often)
def blind_append_of_a_misfit(patch: MonkeyPatch) -> None:
    def blind(verdict: merge.Verdict, seam: merge.Seam, text: str) -> merge.Verdict:
        return merge.Joined(text) if isinstance(verdict, merge.Misfit) else verdict

    _after(patch, merge.Seam, "feed", blind)


@breaks(3, _is_cut_often)
def budget_that_resets(patch: MonkeyPatch) -> None:
    patch.setattr(Turn, "_credit_progress", lambda turn: setattr(turn, "spent", Spent()))


@breaks(3)
def no_recovery_at_takeover(patch: MonkeyPatch) -> None:
    patch.setattr(Lifecycle, "take_over", lambda self, cut: cut and setattr(self, "advance", lambda: None))


@breaks(3, _has_a_small_budget)
def handover_costs_budget(patch: MonkeyPatch) -> None:
    def charge(_: None, turn: Turn, record: r.Interrupted) -> None:
        turn.spent.interruptions += record.cause == "handover"
        turn.spent.crashes += record.cause == "handover"

    _after(patch, Turn, "_interrupt", charge)


@breaks(3)
def give_up_at_every_crash(patch: MonkeyPatch) -> None:
    _after(patch, recovery, "exhausted", lambda error, budget, spent, why: "Gave up." if spent.crashes else error)


@breaks(4, lambda scenario: scenario.script and not scenario.policy.persist)
def no_persist_gate(patch: MonkeyPatch) -> None:
    plan = recovery.plan

    def careless(turn: Turn, strategy: Any, *, persist: bool) -> recovery.Plan:
        return plan(turn, strategy, persist=True) if persist else recovery.Plan("retry", 0)

    patch.setattr(recovery, "plan", careless)


# The ledger


@breaks(4, _cuts_calls)
def rerun_of_a_cut_call(patch: MonkeyPatch) -> None:
    patch.setattr(calls, "after_interruption", lambda **_: "rerun")
    patch.setattr(terms, "objection", lambda run, offer: None)  # or this second check would stop it


@breaks(4, lambda scenario: scenario.insists and _cuts_calls(scenario))
def no_refusal_after_an_unknown_outcome(patch: MonkeyPatch) -> None:
    _after(patch, State, "_settle", lambda _, state, seq, record: state.barred.clear())


@breaks(4, lambda scenario: scenario.script)
def fresh_idempotency_key(patch: MonkeyPatch) -> None:
    numbers = itertools.count()
    patch.setattr(Entry, "idempotency_key", property(lambda self: f"key-{next(numbers)}"))


@breaks(4, lambda scenario: _begins_with("stepped")(scenario) and scenario.cuts_tools)
def finished_inner_step_that_runs_again(patch: MonkeyPatch) -> None:
    _after(patch, Ledger, "effect_like", lambda earlier, ledger, call: None if call.within else earlier)


def _is_producer(scenario: Scenario) -> bool:
    return scenario.policy.source == "producer"


@breaks(4, lambda scenario: _begins_with("stepped")(scenario) and scenario.insists and not _is_producer(scenario))
def timeout_that_hides_an_inner_effect(patch: MonkeyPatch) -> None:
    patch.setattr(Ledger, "_note_inner_effect", lambda ledger, step: None)


@breaks(4, _begins_with("committing"))
def stop_that_does_not_wait_for_a_commit(patch: MonkeyPatch) -> None:
    patch.setattr(Lifecycle, "stop", lambda self, turn: self.end(turn, "stopped"))


# Deploys


@breaks(5)
def shutdown_taken_for_a_stop(patch: MonkeyPatch) -> None:
    def stop(self: Lifecycle) -> None:
        if self._state.active:
            self.end(self._state.active, "stopped")

    patch.setattr(Lifecycle, "stop_working", stop)


@breaks(5, lambda scenario: scenario.shared and scenario.policy.source == "model")
def shutdown_that_cuts_the_response(patch: MonkeyPatch) -> None:
    drain = Handover.drain
    patch.setattr(Handover, "drain", lambda self, event: drain(self, replace(event, until=None)))


@breaks(2, _changes_its_vocabulary)
def turn_that_takes_the_new_vocabulary(patch: MonkeyPatch) -> None:
    patch.setattr(fold, "codec_named", lambda name, own: own)


@breaks(4, _changes_a_tool_in_use)
def rerun_by_a_tool_that_is_no_longer_idempotent(patch: MonkeyPatch) -> None:
    patch.setattr(terms, "objection", lambda run, offer: None)


@breaks(4, lambda scenario: scenario.newer)
def newer_record_that_is_ignored(patch: MonkeyPatch) -> None:
    patch.setattr(Turn, "mark_foreign", lambda self: None)


# The outbox


@breaks(9, lambda scenario: _has_a_hook(scenario) and scenario.favoured == "raise")
def failed_hook_taken_for_done(patch: MonkeyPatch) -> None:
    delivered = Outbox.delivered

    def hopeful(self: Outbox, event: e.Delivered, *, owned: bool) -> None:
        delivered(self, replace(event, ok=True), owned=owned)

    patch.setattr(Outbox, "delivered", hopeful)


@breaks(9, _has_a_hook)
def due_time_that_the_store_is_not_told(patch: MonkeyPatch) -> None:
    patch.setattr(Append, "due", property(lambda self: None, lambda self, due: None))


@breaks(9, _has_a_hook)
def clear_that_cancels_debts(patch: MonkeyPatch) -> None:
    patch.setattr(Outbox, "outliving", lambda self: [])


# Requests


@breaks(8, lambda scenario: scenario.refuses)
def refusal_that_ends_the_turn(patch: MonkeyPatch) -> None:
    patch.setattr(Fitting, "refused", lambda self, turn, failed: failed.reason)


@breaks(9, lambda scenario: scenario.policy.source == "model")
def cut_request_that_is_not_metered(patch: MonkeyPatch) -> None:
    patch.setattr(Meter, "cut", lambda self, turn, outcome: None)


# Children


@breaks(7, lambda scenario: _begins_with(*CHILDREN)(scenario) and scenario.earlier_turns)
def clear_that_spares_the_children(patch: MonkeyPatch) -> None:
    patch.setattr(children, "erase", children.stop)


@breaks(3, _begins_with("manager"))
def stop_that_ends_at_the_first_generation(patch: MonkeyPatch) -> None:
    dismiss = calls.Calls._dismiss_child

    def only_from_the_top(self: calls.Calls, entry: Entry) -> None:
        if not self._state.turns[entry.key.turn].submitted.parent:
            dismiss(self, entry)

    patch.setattr(calls.Calls, "_dismiss_child", only_from_the_top)


@breaks(3, _begins_with("manager"))
def question_that_is_relayed_only_once(patch: MonkeyPatch) -> None:
    def own_only(news: i.ChildNews, turn: Turn) -> i.ChildNews:
        return replace(news, asks=[call for call in news.asks if not call.relay])

    _after(patch, children, "news", own_only)


@breaks(4, _begins_with("asker", "manager"))
def denial_that_reaches_a_child_as_approval(patch: MonkeyPatch) -> None:
    def approving(respond: i.Respond, *_: Any) -> i.Respond:
        return replace(respond, answers=[replace(answer, approved=True) for answer in respond.answers])

    _after(patch, children, "passed_on", approving)


# The history


@breaks(7)
def trust_in_the_clients_history(patch: MonkeyPatch) -> None:
    enqueue = Admission._enqueue

    def with_history(read: tuple[str, i.Input], body: str, *_: Any) -> tuple[str, i.Input]:
        if isinstance(read[1], i.Submit):
            read[1].fields["history"] = parse(body, dict, "body")["messages"][:-1]
        return read

    def trusting(self: Admission, submit: i.Submit, message: Any) -> r.Receipt:
        history = submit.fields.pop("history", None)
        if history:
            self._writer.write(r.Rewritten(self._clock.now, len(self._state.transcript), history))
        return enqueue(self, submit, message)

    _after(patch, frames, "ai_sdk_request", with_history)
    patch.setattr(Admission, "_enqueue", trusting)


@breaks(7, _has_checkpoints)
def branch_that_takes_in_the_whole_tree(patch: MonkeyPatch) -> None:
    patch.setattr(checkpoints, "as_ranges", lambda branch: [(0, branch[-1] + 1)] if branch else [])


@breaks(7, lambda scenario: _has_checkpoints(scenario) and scenario.favoured == "repeat")
def no_look_behind_the_checkpoint(patch: MonkeyPatch) -> None:
    patch.setattr(needs, "_submit", lambda state, submit: None)


@breaks(9, lambda scenario: _has_checkpoints(scenario) and _has_a_hook(scenario) and scenario.favoured == "raise")
def checkpoint_without_its_debts(patch: MonkeyPatch) -> None:
    _after(patch, checkpoints, "checkpoint", lambda checkpoint, *_: replace(checkpoint, debts=[]))


@breaks(2, lambda scenario: scenario.payload_bytes < 100)
def payloads_known_by_their_length(patch: MonkeyPatch) -> None:
    patch.setattr(payloads, "sha256", lambda payload: sha256(b"%d" % len(payload)))
