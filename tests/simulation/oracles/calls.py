"""A conversation's tool calls: what the store says of each, beside what the tools really did."""

from collections import Counter
from typing import NamedTuple

from perdure.core.text import Json, loads
from tests.simulation.oracles.tape import Violation

Key = tuple[str, int, int]
"""A call's place in the ledger."""
Named = tuple[str, str]
"""A call as its tool knows it: the turn, and the call's id."""


class Question(NamedTuple):
    """A call that awaits a person: for a decision, or else for an output."""

    call: str
    wants_a_decision: bool


class Effect(NamedTuple):
    idempotency_key: str
    idempotent: bool


def inner_name(within: str, job: str) -> str:
    """An inner step has no id, so the oracles name it after its tool's idempotency key and its job."""
    return f"{within}/{job}"


class Calls:
    def __init__(self) -> None:
        self.questions: dict[Key, Question] = {}
        self.outside: dict[Key, str] = {}
        """The id of each call that waits for `resolve`."""
        self.effects: dict[tuple[str, str], Effect] = {}
        """For each job of each turn that took effect."""
        self.commits: dict[str, bool] = {}
        """For each idempotency key of an exactly-once call: whether it wrote, or never can."""
        self._exactly_once: list[Key] = []
        self._relays: dict[Key, Key] = {}
        """For each question of a child, the call of that child."""
        self._names: dict[Key, Named] = {}
        self._results: dict[Key, list[str]] = {}
        self._unapproved: list[Named] = []
        self._unused_starts: list[Named] = []
        """Starts that are stored and have not been used to run a tool."""
        self._first_keys: dict[Named, str] = {}
        """The idempotency key of each call's first run."""
        self._acted: list[Named] = []
        self._failed: list[Named] = []
        """The calls whose tool raised an error."""

    # The store

    def plan(self, turn: str, step: int, calls: list[Json]) -> None:
        for position, call in enumerate(calls):
            self._enter((turn, step, position), call)

    def request(self, turn: str, call: Json) -> None:
        if "within" in call:
            call = call | {"id": inner_name(call["within"], loads(call["arguments"])["job"])}
        self._enter((turn, 0, self._count_of(turn)), call)

    def relay(self, turn: str, call: Json) -> None:
        key = (turn, -1, self._count_of(turn))
        via, _ = call["relay"]
        if tuple(via) in self._relays.values():
            raise Violation(4, f"the one question of the child of {via} was asked twice")
        self._relays[key] = tuple(via)
        self._enter(key, call)

    def _count_of(self, turn: str) -> int:
        return sum(other == turn for other, _, _ in self._names)

    def _enter(self, key: Key, call: Json) -> None:
        self._names[key] = key[0], call["id"]
        if "has_effect" in call and "inherits" not in call:  # a regenerate only repeats an earlier result
            self._exactly_once.append(key)
        if "approval" in call:
            self._unapproved.append(self._names[key])
        if "approval" in call or call.get("runner") == "client":
            self.questions[key] = Question(call["id"], "approval" in call)

    def apply(self, row: Json, counts: Counter[str]) -> None:
        key = tuple(row["key"])
        match row["is"]:
            case "decided":
                if self.questions.pop(key, None) is None:
                    raise Violation(4, f"{key} was decided twice")
                if row["approved"]:
                    self._unapproved.remove(self._names[key])
            case "callstarted":
                self._unused_starts.append(self._names[key])
                if key in self._results and not row.get("reconciling"):
                    raise Violation(4, f"{key} was started after it was settled")
            case "deferred" if "child" not in row:
                counts["call: left to the outside"] += 1
                self.outside[key] = self._names[key][1]
            case "callsettled":
                self.outside.pop(key, None)
                counts[f"call: {'late ' * (key in self._results)}{row['result']['kind']}"] += 1
                self._settle(key, row["result"])

    def _settle(self, key: Key, result: Json) -> None:
        self.questions.pop(key, None)
        results = self._results.setdefault(key, [])
        if "ok" in results or len(results) > 1:
            raise Violation(6, f"{key} was settled again, after {results}")
        results.append(result["kind"])
        call = self._names[key]
        was_planned_by_a_step = key[1] > 0
        may_be_cut_short = key not in self._exactly_once
        denies = _denies_an_effect(result, may_be_cut_short)
        if was_planned_by_a_step and call in self._acted and call not in self._failed and denies:
            raise Violation(4, f"{key} took effect, and the model is told {result}")

    def named(self, key: Key) -> Named:
        return self._names[key]

    @property
    def has_a_commit_under_way(self) -> bool:
        return any(key not in self._results and self._names[key] in self._first_keys for key in self._exactly_once)

    @property
    def waits_for_a_client(self) -> bool:
        return any(not question.wants_a_decision for question in self.questions.values())

    def is_exactly_once(self, key: Key) -> bool:
        return key in self._exactly_once

    def asks_through(self, via: Key) -> bool:
        """Whether a person is being asked a question of this call's child."""
        return any(self._relays.get(key) == via for key in self.questions)

    def approved_through(self, via: Key) -> bool:
        return any(self._names[key] not in self._unapproved for key, other in self._relays.items() if other == via)

    # The tools

    def step_returned(self, turn: str, name: str, output: object) -> None:
        if output != "done" or not self.has_true_result(turn, name):
            raise Violation(4, f"the inner step {name} gave {output!r}, which is not a result that is stored")

    def tool_started(self, turn: str, id: str, idempotency_key: str) -> None:
        call = turn, id
        if call not in self._unused_starts:
            raise Violation(4, f"{call} ran before its start was stored")
        if call in self._unapproved:
            raise Violation(4, f"{call} ran with no approval")
        if self._first_keys.setdefault(call, idempotency_key) != idempotency_key:
            raise Violation(4, f"{call} ran again under another idempotency key")
        self._unused_starts.remove(call)

    def tool_failed(self, turn: str, id: str) -> None:
        self._failed.append((turn, id))

    def took_effect(self, turn: str, id: str, job: str, effect: Effect) -> None:
        earlier = self.effects.get((turn, job))
        if earlier:
            # After an idempotent call's timeout the model may make a new call, whatever the tool has become.
            same_call = earlier.idempotency_key == effect.idempotency_key
            if not earlier.idempotent or (same_call and not effect.idempotent):
                raise Violation(4, f"the job {job} of {turn} took effect twice")
        self.effects[turn, job] = effect
        if (turn, id) not in self._acted:
            self._acted.append((turn, id))

    # The end

    def ledger(self) -> list[tuple[str, str, list[str]]]:
        """Each call's turn, id and results."""
        return [(*call, self._results.get(key, [])) for key, call in self._names.items()]

    def has_true_result(self, turn: str, id: str) -> bool:
        kinds = [kind for *call, results in self.ledger() if call == [turn, id] for kind in results]
        return "ok" in kinds or "error" in kinds


def _denies_an_effect(result: Json, may_be_cut_short: bool) -> bool:
    cut_short = may_be_cut_short and result.get("error") in ("The call timed out.", "The call was stopped.")
    return result["kind"] in ("not-run", "denied") or (result["kind"] == "error" and not cut_short)
