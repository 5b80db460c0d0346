"""The oracles. They know only what the store took in, what clients asked and were sent, and which effects ran."""

from collections import Counter
from typing import Any, NamedTuple

from msgspec.json import decode

from perdure.adapters import TurnResult
from perdure.core.codecs import codec_for
from perdure.core.log import Append
from perdure.core.policy import Policy
from perdure.core.text import Json
from tests.simulation.scenario import Scenario
from tests.simulation.tape import Shown, Tape, Violation, record, shown, shown_by
from tests.simulation.writers import step_of

FORGED = "FORGED"
"""Clients put this in every message that they have no right to write."""
CUTS = ("regenerate", "edit", "set", "clear")

Key = tuple[str, int, int]
"""A call's place in the ledger."""
Named = tuple[str, str]
"""A call as its tool knows it: the turn, and the call's id."""


class Author(NamedTuple):
    """The process that a write comes from."""

    name: str
    source: str
    patient: bool = False
    """It is shutting down on a shared store, and still has time to let a model's response end."""


class Effect(NamedTuple):
    idempotency_key: str
    idempotent: bool


class StoredTurn:
    def __init__(self, message: str | None, vocabulary: str) -> None:
        self.message = message
        self.vocabulary = vocabulary
        self.source = ""
        self.tape: Tape = []
        self.withdrawn: list[str] = []
        """Its text before each withdrawal."""
        self.outcome = ""
        self.cleared = self.expired = False
        self.steps = self.interruptions = 0
        self.crashes = self.errors = 0
        """Since its last progress."""
        self.doomed = False
        """The world gave it a permanent error, or chose not to resume it."""
        self.attempted = False
        """Whether an attempt is on record, with no end."""
        self.responding = False
        """Whether the model was called for that attempt."""
        self.hook_key: str | None = None
        self.delivered = False

    def may_fail(self, policy: Policy) -> bool:
        budget = policy.budget
        spent = self.interruptions >= budget.interruptions or self.crashes >= budget.crashes
        limited = self.steps >= policy.max_steps or len(shown(self.tape)[0]) >= policy.max_reply_chars
        return self.doomed or spent or self.errors >= budget.errors or limited


class Audit:
    def __init__(self) -> None:
        self.turns: dict[str, StoredTurn] = {}
        self.runs: dict[str, tuple[str, int, int | None]] = {}
        """For each request: its turn, and the offsets at which it began and paused."""
        self.reused: set[str] = set()
        """Request ids that began a second turn after a clear. A frame that names one may be about either turn."""
        self.active: str | None = None
        self.paused = False
        self.queue: list[str] = []
        self.transcript: list[str] = []
        self.removed: list[str] = []
        self.users: set[str] = set()
        self.receipts: set[str] = set()
        self.asked: dict[str, tuple[str, str | None]] = {}
        """For each input: what its sender meant, and the request that it names."""
        self.questions: dict[Key, tuple[str, bool, bool]] = {}
        """Calls that await a person: the id, whether for a decision, whether for an output."""
        self.calls: dict[Key, Named] = {}
        self.unapproved: set[Named] = set()
        self.starts: dict[Named, int] = {}
        """Starts that are stored and have not been used to run a tool."""
        self.keys: dict[Named, str] = {}
        """The idempotency key of each call's first run."""
        self.results: dict[Key, list[str]] = {}
        self.effects: dict[tuple[str, str], Effect] = {}
        """For each job of each turn that took effect."""
        self.acted: set[Named] = set()
        """The calls that took effect."""
        self.failed: set[Named] = set()
        """The calls whose tool raised an error."""
        self.attempts = 0
        self.head = 0
        self.writer: str | None = None
        self.handed_over = False

    # The store

    def stored(self, scenario: Scenario, author: Author, append: Append, counts: Counter[str]) -> None:
        if author.name != self.writer:
            raise Violation(6, f"process {author.name} wrote after process {self.writer} took the conversation")
        needs: list[tuple[int, tuple[str, ...], str]] = []  # what the input whose receipt comes next must have meant
        for seq, _, body in append.rows:
            if seq != self.head + 1:
                raise Violation(6, f"row {seq} follows row {self.head}")
            if FORGED.encode() in body:
                raise Violation(7, f"a forged message was stored: {body!r}")
            self.head = seq
            first, *lines = body.split(b"\n")
            row = decode(first)
            if row["is"] == "output":
                turn = self._current(row)
                del turn.tape[row["offset"] :]
                for line in lines:
                    record(turn.tape, codec_for(turn.vocabulary), decode(line))
            elif row["is"] == "receipt":
                self._receipt(row, needs, counts)
                needs = []
            else:
                self._history(scenario, row, needs, counts)
                self._turn(scenario, author, row, counts)
                self._ledger(row, counts)
        if needs:
            raise Violation(needs[0][0], f"{needs[0][2]}, and nobody asked for that")
        self.handed_over = self.handed_over and not self.active

    def _current(self, row: Json) -> StoredTurn:
        if self.active is None:
            raise Violation(5, f"{row} was stored after its turn had ended")
        return self.turns[self.active]

    def _receipt(self, row: Json, needs: list[Any], counts: Counter[str]) -> None:
        id = row["input"]
        meant, request = self.asked.get(id, ("late result", None))
        if meant == "resend" and self.was_asked("edit"):
            meant = "edit"  # the old wording of a message that was edited is an edit too
        if needs and id in self.receipts:
            raise Violation(7, f"the input {id} was applied twice")
        for guarantee, allowed, what in needs:
            if meant not in allowed:
                raise Violation(guarantee, f"{what} for the input {id}, which was a {meant}")
        if meant == "stop" and id not in self.receipts and request in self.runs:
            turn = self.runs[request][0]
            if turn == self.active or (turn in self.queue and not self.turns[turn].outcome):
                raise Violation(5, f"{request} goes on after its stop was stored")
        counts[f"input: {'repeat' if id in self.receipts else row.get('refusal', meant)}"] += 1
        self.receipts.add(id)

    def _history(self, scenario: Scenario, row: Json, needs: list[Any], counts: Counter[str]) -> None:
        match row["is"]:
            case "submitted":
                if row["turn"] in self.turns:
                    raise Violation(7, f"the input {row['turn']} was applied twice")
                message = row["message"]["id"] if "message" in row else None
                self._check_is_new(row["request"], message)
                self.turns[row["turn"]] = StoredTurn(message, row.get("vocabulary", scenario.policy.codec.name))
                if row["request"] in self.runs:
                    self.reused.add(row["request"])
                self.runs[row["request"]] = row["turn"], 0, None
                self.queue.append(row["turn"])
                self.users.add(message or "")
            case "began":
                self.active, self.paused = row["turn"], False
                self.queue.remove(row["turn"])
                self.transcript += filter(None, [self.turns[row["turn"]].message])
            case "passed" | "ended":
                id = row.get("turn", self.active)
                self.turns[id].outcome = row["outcome"]
                counts[f"turn: {row['outcome']}"] += 1
                if row["outcome"] == "stopped":
                    needs.append((5, ("stop", *CUTS), f"{id} was stopped"))
            case "rewritten":
                needs.append((7, CUTS, "the history was rewritten"))
                self.removed += self.transcript[row["keep"] :]
                self.transcript[row["keep"] :] = [message["id"] for message in row.get("tail", ())]
            case "cleared":
                needs.append((7, ("clear",), "the history was cleared"))
                self.transcript, self.removed, self.queue = [], [], []
                for turn in self.turns.values():
                    turn.cleared = True

    def _check_is_new(self, request: str, message: str | None) -> None:
        if request in self.runs and not self.turn_of(request).cleared:
            raise Violation(7, f"the request {request} started a second turn")
        if message and message in (*self.transcript, *(self.turns[id].message for id in self.queue)):
            raise Violation(7, f"the message {message} was added to the history twice")

    def _turn(self, scenario: Scenario, author: Author, row: Json, counts: Counter[str]) -> None:
        match row["is"]:
            case "began":
                self._current(row).source = author.source
            case "attempted":
                self._current(row).attempted = True
                if row["action"] != "step":
                    counts[f"recovery: {row['action']} {row.get('strategy', 'by restart')}"] += 1
            case "progressed":
                turn = self._current(row)
                turn.crashes = turn.errors = 0
            case "planned":
                turn = self._current(row)
                turn.crashes = turn.errors = 0
                turn.attempted = turn.responding = False
            case "withdrawn":
                turn = self._current(row)
                text, results = shown(turn.tape)
                del turn.tape[row["offset"] :]
                turn.withdrawn.append(text)
                counts["reply: text withdrawn"] += 1
                if shown(turn.tape)[1] != results:
                    raise Violation(4, f"a withdrawal took away a settled result among {results}")
            case "interrupted":
                turn = self._current(row)
                counts[f"interruption: {row['cause']}"] += 1
                turn.interruptions += row["cause"] in ("crash", "error", "stall")
                turn.crashes += row["cause"] == "crash"
                turn.errors += row["cause"] in ("error", "stall")
                if turn.interruptions > scenario.policy.budget.interruptions:
                    raise Violation(3, f"the turn went on past its budget, to {turn.interruptions} interruptions")
                if row["cause"] == "crash" and self.handed_over:
                    raise Violation(5, "a shutdown was charged as a crash")
                turn.attempted = turn.responding = False
            case "paused":
                request = next(reversed([id for id, run in self.runs.items() if run[0] == self.active]))
                self.runs[request] = *self.runs[request][:2], len(self._current(row).tape)
                self.paused = True
                counts["turn: waited for a person"] += 1
            case "resumed":
                start = max(pause or 0 for turn, _, pause in self.runs.values() if turn == self.active)
                self.runs[row["request"]], self.paused = (self.active, start, None), False
            case "ended":
                if row["outcome"] == "failed" and not self._current(row).may_fail(scenario.policy):
                    raise Violation(3, f"a turn was given up within its budget: {row.get('reason')}")
                self._ended(self._current(row), row)
        while self.active is None and self.queue and self.turns[self.queue[0]].outcome:
            self.transcript += filter(None, [self.turns[self.queue.pop(0)].message])

    def _ended(self, turn: StoredTurn, row: Json) -> None:
        message = row["message"] or {"parts": []}
        if shown_by(message) != shown(turn.tape):
            raise Violation(2, f"the message {shown_by(message)} is not what was streamed, {shown(turn.tape)}")
        if row["outcome"] == "failed" and not row.get("reason"):
            raise Violation(3, "a turn failed with no reason")
        whole = row["outcome"] == "completed"
        texts = [part["text"] for part in message["parts"] if part["type"] == "text"]
        steps = [step_of(text, whole) for text in texts]
        if None in steps or (whole and steps != list(range(len(steps)))):
            raise Violation(2, f"the reply is not one answer: {texts}")
        if sum("toolCallId" in part for part in message["parts"]) != len(shown_by(message)[1]):
            raise Violation(4, f"a call is left with no result: {message}")
        self.transcript += [self.active] if row["message"] else []
        self.active, self.paused, self.questions = None, False, {}

    def _ledger(self, row: Json, counts: Counter[str]) -> None:
        key = tuple(row.get("key", ()))
        match row["is"]:
            case "planned":
                turn = self._current(row)
                turn.steps += 1
                for position, call in enumerate(row["calls"]):
                    self.calls[self.active, turn.steps, position] = self.active, call["id"]
                    if "approval" in call:
                        self.unapproved.add((self.active, call["id"]))
                    wants = "approval" in call, call.get("runner") == "client"
                    if any(wants):
                        self.questions[self.active, turn.steps, position] = call["id"], *wants
            case "effectrequested":
                position = sum(turn == self.active for turn, _, _ in self.calls)
                self.calls[self.active, 0, position] = self.active, row["call"]["id"]
            case "decided":
                if self.questions.pop(key, None) is None:
                    raise Violation(4, f"{key} was decided twice")
                if row["approved"]:
                    self.unapproved.discard(self.calls[key])
            case "callstarted":
                self.starts[self.calls[key]] = self.starts.get(self.calls[key], 0) + 1
                if key in self.results and not row.get("reconciling"):
                    raise Violation(4, f"{key} was started after it was settled")
            case "callsettled":
                self.questions.pop(key, None)
                results = self.results.setdefault(key, [])
                counts[f"call: {'late ' * bool(results)}{row['result']['kind']}"] += 1
                if "ok" in results or len(results) > 1:
                    raise Violation(6, f"{key} was settled again, after {results}")
                results.append(row["result"]["kind"])
                if key[1] and self.calls[key] in self.acted - self.failed and _denies_an_effect(row["result"]):
                    raise Violation(4, f"{key} took effect, and the model is told {row['result']}")

    # The agent

    def attempt_started(self, process: str) -> int:
        """Returns a number that no other attempt has."""
        if self.active and process == self.writer:
            turn = self.turns[self.active]
            turn.responding = turn.attempted
        self.attempts += 1
        return self.attempts

    def doom(self, process: str) -> None:
        if self.active and process == self.writer:
            self.turns[self.active].doomed = True

    def tool_started(self, turn: str, id: str, idempotency_key: str) -> None:
        call = turn, id
        if not self.starts.get(call):
            raise Violation(4, f"{call} ran before its start was stored")
        if call in self.unapproved:
            raise Violation(4, f"{call} ran with no approval")
        if self.keys.setdefault(call, idempotency_key) != idempotency_key:
            raise Violation(4, f"{call} ran again under another idempotency key")
        self.starts[call] -= 1

    def tool_failed(self, turn: str, id: str) -> None:
        self.failed.add((turn, id))

    def took_effect(self, turn: str, id: str, job: str, idempotency_key: str, *, idempotent: bool) -> None:
        earlier = self.effects.get((turn, job))
        if earlier:
            # After an idempotent call's timeout the model may make a new call, whatever the tool has become.
            same_call = earlier.idempotency_key == idempotency_key
            if not earlier.idempotent or (same_call and not idempotent):
                raise Violation(4, f"the job {job} of {turn} took effect twice")
        self.effects[turn, job] = Effect(idempotency_key, idempotent)
        self.acted.add((turn, id))

    def results_of(self, turn: str, id: str) -> list[str]:
        return [kind for key, call in self.calls.items() if call == (turn, id) for kind in self.results.get(key, ())]

    def hook_started(self, result: TurnResult) -> bool:
        """Returns whether `on_turn_end` has been called for this turn before."""
        turn = self.turns.get(result.turn)
        if turn is None or not turn.outcome:
            raise Violation(1, f"on_turn_end ran before the end of {result.turn} was stored")
        return False

    # Clients

    def turn_of(self, request: str) -> StoredTurn:
        if request not in self.runs:
            raise Violation(1, f"a client heard of {request} before it was stored")
        return self.turns[self.runs[request][0]]

    def was_asked(self, meant: str) -> bool:
        return any(other == meant for other, _ in self.asked.values())

    def check_read(self, request: str, tape: Tape) -> None:
        if request not in self.reused:
            self._check_shown(self.turn_of(request), shown(tape))

    def _check_shown(self, turn: StoredTurn, seen: Shown) -> None:
        """What a client has must be the start of something that the store has held."""
        (text, results), (seen_text, seen_results) = shown(turn.tape), seen
        if not any(version.startswith(seen_text) for version in (text, *turn.withdrawn)):
            raise Violation(1 if seen_text.startswith(text) else 2, f"a client has {seen_text!r}, the store {text!r}")
        if not set(seen_results) <= set(results):
            raise Violation(1, f"a client has the results {seen_results}, the store {results}")

    def check_listed(self, messages: list[Json]) -> list[tuple[str, Shown | None]]:
        listed: list[tuple[str, Shown | None]] = []
        for message in messages:
            id, is_user = message["id"], message["role"] == "user"
            if id not in (self.users if is_user else self.turns):
                raise Violation(1, f"a client was sent the message {id} before it was stored")
            listed.append((id, None if is_user else shown_by(message)))
            if not is_user:
                self._check_shown(self.turns[id], listed[-1][1])
        return listed

    def check_end(self, request: str, outcome: str | None, tape: Tape | None) -> None:
        """A client was told that a run is over, and perhaps how. `tape` is what it read of it, if anything."""
        if request in self.reused:
            return
        turn = self.turn_of(request)
        id, _, pause = self.runs[request]
        if pause is None and not turn.outcome:
            raise Violation(1, f"a client was told of the end of {request} before it was stored")
        removed = id not in self.transcript and id != self.active
        if turn.cleared or (removed and not (tape and shown(tape)[0])):
            return
        if pause is None and outcome not in (None, turn.outcome):
            raise Violation(3, f"a client was told that {request} was {outcome}, and it was {turn.outcome}")
        if tape is not None:
            (text, results), (seen_text, seen_results) = shown(turn.tape[:pause]), shown(tape)
            if not seen_text.startswith(text) or not set(results) <= set(seen_results):
                raise Violation(2, f"a client ended {request} with {shown(tape)}, the store has {(text, results)}")

    # The end

    def check_at_rest(self) -> None:
        queued = [id for id in self.queue if not self.turns[id].outcome]
        if queued or (self.active and not (self.paused and self.questions)):
            raise Violation(3, f"{self.active or queued} neither ended nor waits for a person")

    def ledger(self) -> list[tuple[str, str, list[str]]]:
        """Each call's turn, id and results."""
        return [
            (*call, self.results.get(key, [])) for key, call in self.calls.items() if not self.turns[key[0]].cleared
        ]

    def listing(self) -> list[tuple[str, Shown | None]]:
        """The messages that every client should have, once all is quiet."""
        ids = [*self.transcript, *filter(None, [self.active, *(self.turns[id].message for id in self.queue)])]
        return [(id, shown(self.turns[id].tape) if id in self.turns else None) for id in ids]


def _denies_an_effect(result: Json) -> bool:
    cut_short = result.get("error") in ("The call timed out.", "The call was stopped.")
    return result["kind"] in ("not-run", "denied") or (result["kind"] == "error" and not cut_short)
