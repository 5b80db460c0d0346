"""A conversation's tool calls: what the store says of each, beside what the tools really did."""

from collections import Counter
from typing import NamedTuple

from perdure.core.text import Json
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


class Calls:
    def __init__(self) -> None:
        self.questions: dict[Key, Question] = {}
        self.outside: dict[Key, str] = {}
        """The id of each call that waits for `resolve`."""
        self.effects: dict[tuple[str, str], Effect] = {}
        """For each job of each turn that took effect."""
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
            self._names[turn, step, position] = turn, call["id"]
            if "approval" in call:
                self._unapproved.append((turn, call["id"]))
            if "approval" in call or call.get("runner") == "client":
                self.questions[turn, step, position] = Question(call["id"], "approval" in call)

    def request(self, turn: str, call: Json) -> None:
        position = sum(other == turn for other, _, _ in self._names)
        self._names[turn, 0, position] = turn, call["id"]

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
        if was_planned_by_a_step and call in self._acted and call not in self._failed and _denies_an_effect(result):
            raise Violation(4, f"{key} took effect, and the model is told {result}")

    def named(self, key: Key) -> Named:
        return self._names[key]

    # The tools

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


def _denies_an_effect(result: Json) -> bool:
    cut_short = result.get("error") in ("The call timed out.", "The call was stopped.")
    return result["kind"] in ("not-run", "denied") or (result["kind"] == "error" and not cut_short)
