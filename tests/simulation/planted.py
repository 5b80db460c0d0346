"""Bugs planted by monkeypatch, to show that the checks can fail. Each names the guarantee that must catch it."""

import itertools
from collections.abc import Callable
from hashlib import sha256
from typing import Any, NamedTuple

from pytest import MonkeyPatch

from perdure.core import commands as c
from perdure.core import inputs as i
from perdure.core.journal import Journal
from perdure.core.state import fold as state
from perdure.core.state import ledger
from perdure.core.state import records as r
from perdure.core.turn import calls, merge, recovery
from perdure.core.turn.admission import Admission
from perdure.core.turn.lifecycle import Driver
from perdure.core.wire import cloudflare as frames
from perdure.core.wire.checks import parse
from perdure.storage import payloads
from tests.simulation.scenario import Scenario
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


def _has_a_small_budget(scenario: Scenario) -> bool:
    return scenario.policy.budget.interruptions < 10


def _skip_the_commit_gate(patch: MonkeyPatch, kind: type) -> None:
    flush = Journal.flush

    def hasty(self: Journal) -> list[c.Command]:
        early = self.revoke(lambda command: isinstance(command, kind))
        return flush(self) + early

    patch.setattr(Journal, "flush", hasty)


@breaks(1)
def send_before_commit(patch: MonkeyPatch) -> None:
    _skip_the_commit_gate(patch, c.Send)


@breaks(1)
def acknowledge_before_commit(patch: MonkeyPatch) -> None:
    _skip_the_commit_gate(patch, c.Acknowledge)


@breaks(2, lambda scenario: scenario.policy.continuation in ("prefill", "anchor"))
def blind_append_of_a_misfit(patch: MonkeyPatch) -> None:
    feed = merge.Seam.feed

    def blind(self: merge.Seam, text: str) -> merge.Verdict:
        verdict = feed(self, text)
        return merge.Joined(text) if isinstance(verdict, merge.Misfit) else verdict

    patch.setattr(merge.Seam, "feed", blind)


@breaks(2, lambda scenario: scenario.payload_bytes < 100)
def payloads_known_by_their_length(patch: MonkeyPatch) -> None:
    patch.setattr(payloads, "sha256", lambda payload: sha256(b"%d" % len(payload)))


@breaks(3, _has_a_small_budget)
def budget_that_resets(patch: MonkeyPatch) -> None:
    patch.setattr(state, "_credit", lambda turn: setattr(turn, "spent", state.Spent()))


@breaks(3)
def no_recovery_at_takeover(patch: MonkeyPatch) -> None:
    patch.setattr(Driver, "take_over", lambda self, cut: cut and setattr(self, "_wait", _Forever()))


@breaks(3, _has_a_small_budget)
def handover_costs_budget(patch: MonkeyPatch) -> None:
    apply = state.State.apply

    def charging(self: state.State, seq: int, record: r.Record, lines: bytes = b"") -> None:
        apply(self, seq, record, lines)
        if isinstance(record, r.Interrupted) and record.cause == "handover" and self.active:
            self.active.spent.interruptions += 1
            self.active.spent.crashes += 1

    patch.setattr(state.State, "apply", charging)


@breaks(3)
def give_up_at_every_crash(patch: MonkeyPatch) -> None:
    exhausted = recovery.exhausted
    patch.setattr(
        recovery, "exhausted", lambda budget, spent, why: "Gave up." if spent.crashes else exhausted(budget, spent, why)
    )


class _Forever:
    until = float("inf")


@breaks(4)
def tool_start_before_commit(patch: MonkeyPatch) -> None:
    _skip_the_commit_gate(patch, c.RunTool)


@breaks(4)
def no_persist_gate(patch: MonkeyPatch) -> None:
    plan = recovery.plan
    patch.setattr(
        recovery,
        "plan",
        lambda turn, how, persist: plan(turn, how, persist=True) if persist else recovery.Plan("retry", 0),
    )


@breaks(4)
def rerun_of_a_cut_call(patch: MonkeyPatch) -> None:
    patch.setattr(calls, "after_interruption", lambda **_: "rerun")


@breaks(4, lambda scenario: scenario.insists and scenario.script)
def no_refusal_after_an_unknown_outcome(patch: MonkeyPatch) -> None:
    settle = state.State._settle

    def forgetful(self: state.State, seq: int, record: r.CallSettled) -> None:
        settle(self, seq, record)
        self.barred.clear()

    patch.setattr(state.State, "_settle", forgetful)


@breaks(4)
def fresh_idempotency_key(patch: MonkeyPatch) -> None:
    numbers = itertools.count()
    patch.setattr(ledger.Entry, "idempotency_key", property(lambda self: f"key-{next(numbers)}"))


@breaks(5)
def shutdown_taken_for_a_stop(patch: MonkeyPatch) -> None:
    def stop(self: Driver, *, force: bool) -> bool:
        if self._state.active:
            self.end(self._state.active, "stopped")
        return True

    patch.setattr(Driver, "hand_over", stop)


@breaks(6)
def no_fence(patch: MonkeyPatch) -> None:
    patch.setattr(Handle, "holds", lambda self, log, epoch: True)


@breaks(7)
def trust_in_the_clients_history(patch: MonkeyPatch) -> None:
    read, start = frames.ai_sdk_request, Admission._start

    def with_history(body: str, *given: Any) -> tuple[str, i.Input]:
        chat, input = read(body, *given)
        if isinstance(input, i.Submit):
            input.fields["history"] = parse(body, dict, "body")["messages"][:-1]
        return chat, input

    def trusting(self: Admission, submit: i.Submit, message: Any, keep: int | None = None) -> r.Receipt:
        history = submit.fields.pop("history", None)
        if history:
            self._journal.write(r.Rewritten(self._journal.now, len(self._state.transcript), history))
        return start(self, submit, message, keep)

    patch.setattr(frames, "ai_sdk_request", with_history)
    patch.setattr(Admission, "_start", trusting)
