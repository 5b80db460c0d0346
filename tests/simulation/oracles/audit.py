"""One conversation, as the rows in the store tell it. Each write, and all that a client is shown, is checked here."""

from collections import Counter
from typing import NamedTuple

from msgspec.json import decode

from perdure.adapters import TurnResult
from perdure.core.log import Append
from perdure.core.policy import Policy
from perdure.core.text import Json
from tests.simulation.oracles.calls import Calls
from tests.simulation.oracles.history import History
from tests.simulation.oracles.outbox import Outbox
from tests.simulation.oracles.tape import Shown, Tape, Violation, shown, shown_by
from tests.simulation.oracles.turns import Author, StoredTurn

FORGED = "FORGED"
"""Clients put this in every message that they have no right to write."""
NOVELTY = "novelty"
"""The tag of an input, and of a record, that only a newer version knows."""
CUTS = ("regenerate", "edit", "set", "clear")
SWITCHES = ("switch", "forge")
"""These may only go to the branch of the message that they name. A forged reply has the id of a real one."""
_TURN_RECORDS = (
    *("attempted", "progressed", "planned", "withdrawn", "interrupted", "callstarted", "paused", "ended"),
    *("requesting", "metered"),
)

Listing = list[tuple[str, Shown | None]]
"""Each message's id, and for a reply what it shows."""


class Asked(NamedTuple):
    meant: str
    names: str | None = None
    """The request to stop, or the message whose branch is wanted."""


class Run(NamedTuple):
    turn: str
    start: int = 0
    pause: int | None = None
    """The offset at which it began to wait for a person."""


class Change(NamedTuple):
    """A stored change that only some inputs may cause. The next receipt says which input did."""

    guarantee: int
    allowed: tuple[str, ...]
    what: str


class Audit:
    def __init__(self) -> None:
        self.turns: dict[str, StoredTurn] = {}
        self.runs: dict[str, Run] = {}
        self.reused: list[str] = []
        """Request ids that began a second turn after a clear. A frame that names one may be about either turn."""
        self.active: str | None = None
        self.paused = False
        self.queue: list[str] = []
        self.history = History()
        self.users: list[str] = []
        """The id of every user message that was ever stored."""
        self.receipts: list[str] = []
        self.asked: dict[str, Asked] = {}
        self.calls = Calls()
        self.outbox = Outbox()
        self.head = 0
        self.rests = 0
        """How many stored rows have left no turn unfinished."""
        self.writer: str | None = None
        self.handed_over = False
        self._histories: list[list[str]] = []
        """The transcript as each turn found it."""
        self._has_novelty = False
        self._attempts = 0
        self._changes: list[Change] = []

    @property
    def transcript(self) -> list[str]:
        return self.history.transcript

    @property
    def is_at_rest(self) -> bool:
        return not (self.active or self.queue)

    # The store

    def claimed(self, process: str) -> None:
        """A response that was under way is lost, even if the same process has got the conversation back."""
        self.writer = process
        if self.active:
            self.turns[self.active].responder = None

    def stored(self, policy: Policy, author: Author, append: Append, counts: Counter[str]) -> None:
        if author.name != self.writer:
            raise Violation(6, f"process {author.name} wrote after process {self.writer} took the conversation")
        for seq, _, body in append.rows:
            if seq != self.head + 1:
                raise Violation(6, f"row {seq} follows row {self.head}")
            if FORGED.encode() in body:
                raise Violation(7, f"a forged message was stored: {body!r}")
            self.head = seq
            first, *lines = body.split(b"\n")
            row = decode(first)
            if row["is"] == "output":
                self._current(row).add_output(row["offset"], lines)
                continue
            if row["is"] in _TURN_RECORDS:
                self._current(row).apply(policy, author, row, counts)
            self._apply(policy, author, row, counts)
            self._file_passed()
            self.rests += self.is_at_rest
            self.history.note_listing(self._listed_ids(with_reply=self.paused))
        for change in self._changes:
            raise Violation(change.guarantee, f"{change.what}, and nobody asked for that")
        self.handed_over = self.handed_over and not self.active

    def _apply(self, policy: Policy, author: Author, row: Json, counts: Counter[str]) -> None:
        match row["is"]:
            case "receipt":
                self._receipt(row, counts)
            case "submitted":
                self._submit(row, row.get("vocabulary", policy.codec.name))
            case "began":
                self._begin(row["turn"])
            case "interrupted" if row["cause"] == "crash" and self.handed_over:
                raise Violation(5, "a shutdown was charged as a crash")
            case "planned":
                self.calls.plan(self.active, self._current(row).steps, row["calls"])
            case "effectrequested":
                self.calls.request(self.active, row["call"])
            case "relayed":
                self.calls.relay(self.active, row["call"])
            case "decided" | "deferred" | "callstarted" | "callsettled":
                self.calls.apply(row, counts)
                self._note_a_cut_commit(row)
            case "paused":
                counts["turn: waited for a person"] += 1
                self._pause()
            case "resumed":
                self._resume(row["request"])
            case "passed" | "ended":
                counts[f"turn: {row['outcome']}"] += 1
                self._end(row, author)
            case "rewritten":
                self._rewrite(row)
            case "cleared":
                self._clear()
            case "owed" if row["id"] == f"{self.active}-second-stop":
                self._current(row).stopping = True
                self._changes.append(Change(5, ("stop",), f"{self.active} began to stop"))
                self.outbox.apply(row, counts)
            case "owed" | "tried" | "done":
                self.outbox.apply(row, counts)
            case "checkpointed":
                counts["store: checkpoint written"] += 1
                if self._has_novelty:
                    raise Violation(0, "a checkpoint hides a record of a newer version")
            case "novelty":
                counts[f"newer: record {'in' if self.active else 'outside'} a turn"] += 1
                self._has_novelty = True
                if self.active:
                    self.turns[self.active].foreign = True

    def _note_a_cut_commit(self, row: Json) -> None:
        was_stopped = "it was stopped" in row.get("result", {}).get("error", "")
        if was_stopped and self.calls.is_exactly_once(tuple(row["key"])):
            self.turns[row["key"][0]].cut_a_commit = True

    def _current(self, row: Json) -> StoredTurn:
        if self.active is None:
            raise Violation(5, f"{row} was stored after its turn had ended")
        return self.turns[self.active]

    def _receipt(self, row: Json, counts: Counter[str]) -> None:
        id = row["input"]
        meant, named = self.asked.get(id, Asked("late result"))
        if meant == "resend" and self.was_asked("edit"):
            meant = "edit"  # the old wording of a message that was edited is an edit too
        is_repeat = id in self.receipts
        for change in self._changes:
            if is_repeat:
                raise Violation(7, f"the input {id} was applied twice")
            if meant not in change.allowed:
                raise Violation(change.guarantee, f"{change.what} for the input {id}, which was a {meant}")
        if meant == "stop" and not is_repeat and named in self.runs and self.turn_of(named).goes_on:
            raise Violation(5, f"{named} goes on after its stop was stored")
        if meant in SWITCHES and self._changes:
            counts["history: branch rejoined"] += 1
            if named not in self.transcript:
                raise Violation(7, f"the input {id} left its branch for one that does not have {named}")
        if meant == NOVELTY:
            counts["newer: input refused"] += 1
            if "refusal" not in row:
                raise Violation(1, f"the input {id} was acknowledged by a node that cannot read it")
        counts[f"input: {'again' if is_repeat else row.get('refusal', meant)}"] += 1
        self._changes = []
        self.receipts.append(id)

    def _submit(self, row: Json, vocabulary: str) -> None:
        id = row["turn"]
        request = row["request"]
        message = row["message"]["id"] if "message" in row else None
        if id in self.turns:
            raise Violation(7, f"the input {id} was applied twice")
        if request in self.runs and not self.turn_of(request).cleared:
            raise Violation(7, f"the request {request} started a second turn")
        if message and message in (*self.transcript, *(self.turns[queued].message for queued in self.queue)):
            raise Violation(7, f"the message {message} was added to the history twice")
        if request in self.runs:
            self.reused.append(request)
        if message and message not in self.users:
            self.users.append(message)
        self.turns[id] = StoredTurn(message, vocabulary)
        self.runs[request] = Run(id)
        self.queue.append(id)

    def _begin(self, id: str) -> None:
        self.active = id
        self.queue.remove(id)
        self.history.add(self.turns[id].message)
        self._histories.append(self._with_text(self.transcript))

    def _pause(self) -> None:
        request = [request for request, run in self.runs.items() if run.turn == self.active][-1]
        self.runs[request] = self.runs[request]._replace(pause=len(self.turns[self.active].tape))
        self.paused = True

    def _resume(self, request: str) -> None:
        start = max(run.pause or 0 for run in self.runs.values() if run.turn == self.active)
        self.runs[request] = Run(self.active, start)
        self.paused = False

    def _end(self, row: Json, author: Author) -> None:
        id = row.get("turn", self.active)
        self.turns[id].outcome = row["outcome"]
        if row["outcome"] == "stopped" and not self.turns[id].stopping:
            self._changes.append(Change(5, ("stop", "forge", *CUTS), f"{id} was stopped"))
            if self.turns[id].cut_a_commit and not self.turns[id].foreign:
                self._changes.append(Change(4, ("forge", *CUTS), f"{id} ended without the result of a commit"))
        if row["is"] == "passed":
            return
        if author.hooked:
            self.outbox.expect(id)
        if row["message"]:
            self.history.add(id)
        self.active = None
        self.paused = False
        self.calls.questions.clear()

    def _rewrite(self, row: Json) -> None:
        tail = row.get("tail", ())
        allowed = CUTS
        if not tail:
            allowed += SWITCHES
        elif not self.transcript[row["keep"] :]:
            allowed += ("import",)
        self._changes.append(Change(7, allowed, "the history was rewritten"))
        self.history.rewrite(row)
        self.users += [message["id"] for message in tail if message["role"] == "user"]

    def _file_passed(self) -> None:
        while self.active is None and self.queue and self.turns[self.queue[0]].outcome:
            self.history.add(self.turns[self.queue.pop(0)].message)

    def _listed_ids(self, *, with_reply: bool) -> list[str]:
        unfinished = [self.active if with_reply else None, *(self.turns[id].message for id in self.queue)]
        return [*self.transcript, *filter(None, unfinished)]

    def _clear(self) -> None:
        self._changes.append(Change(7, ("clear",), "the history was cleared"))
        self.history.clear()
        self.queue = []
        self._has_novelty = False
        self.outbox.cleared()
        for turn in self.turns.values():
            turn.cleared = True

    # The agent

    def attempt_started(self, process: str, history: list[Json], *, whole: bool) -> int:
        """Returns a number that no other attempt has. Unless it must be `whole`, the history may leave some out."""
        if FORGED in str(history):
            raise Violation(7, "the model was shown a forged message")
        if whole:
            ids = self._with_text([id for id, _ in self.check_listed(history)])
            is_right = ids in self._histories
        else:
            ids = self._with_text([m["id"] for m in history if m["id"] in self.users or m["id"] in self.turns])
            is_right = any(_is_leaner(ids, found) for found in self._histories)
        if not is_right:
            raise Violation(7, f"the model was shown {ids}, and the history is {self.transcript}")
        if self.active and process == self.writer:
            turn = self.turns[self.active]
            turn.responder = process if turn.attempted else None
        self._attempts += 1
        return self._attempts

    def _with_text(self, ids: list[str]) -> list[str]:
        """A request may leave out a reply that says nothing."""
        return [id for id in ids if id not in self.turns or shown(self.turns[id].tape)[0]]

    def doom(self, process: str) -> None:
        if self.active and process == self.writer:
            self.turns[self.active].doomed = True

    def hook_started(self, result: TurnResult) -> bool:
        """Returns whether `on_turn_end` has run for this turn before."""
        again = self.outbox.hook_started(result.turn, result.idempotency_key, has_text=result.message is not None)
        turn = self.turns[result.turn]
        if result.outcome != turn.outcome:
            raise Violation(9, f"on_turn_end was told that {result.turn} was {result.outcome}, not {turn.outcome}")
        if not turn.cleared and shown_by(result.message or {"parts": []}) != shown(turn.tape):
            raise Violation(9, f"on_turn_end was given {result.message} as the reply of {result.turn}")
        return again

    # Clients

    def turn_of(self, request: str) -> StoredTurn:
        if request not in self.runs:
            raise Violation(1, f"a client heard of {request} before it was stored")
        return self.turns[self.runs[request].turn]

    def was_asked(self, meant: str) -> bool:
        return any(asked.meant == meant for asked in self.asked.values())

    def check_read(self, request: str, tape: Tape) -> None:
        if request not in self.reused:
            self.turn_of(request).check_shown(shown(tape))

    def check_listed(self, messages: list[Json]) -> Listing:
        listed: Listing = []
        for message in messages:
            id = message["id"]
            is_user = message["role"] == "user"
            if id not in (self.users if is_user else self.turns):
                raise Violation(1, f"a client was sent the message {id} before it was stored")
            listed.append((id, None if is_user else shown_by(message)))
            if not is_user:
                self.turns[id].check_shown(shown_by(message))
        return listed

    def check_end(self, request: str, outcome: str | None, tape: Tape | None, has_snapshots: bool) -> None:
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
        if tape is None:
            return
        text, results = shown(turn.tape[:pause])
        seen_text, seen_results = shown(tape)
        if has_snapshots and not seen_text and self.history.has_ever_left(id):
            return  # its snapshot may be from before a switch brought the reply back
        if not seen_text.startswith(text) or not set(results) <= set(seen_results):
            raise Violation(2, f"a client ended {request} with {shown(tape)}, the store has {(text, results)}")

    # The end

    @property
    def waits_for_a_newer_node(self) -> bool:
        return self.active is not None and self.turns[self.active].foreign and not self.paused

    def check_at_rest(self) -> None:
        queued = [id for id in self.queue if not self.turns[id].outcome]
        if queued or (self.active and not (self.paused and self.calls.questions)):
            raise Violation(3, f"{self.active or queued} neither ended nor waits for a person")
        self.outbox.check_at_rest()

    def ledger(self) -> list[tuple[str, str, list[str]]]:
        return [(turn, id, results) for turn, id, results in self.calls.ledger() if not self.turns[turn].cleared]

    def listing(self) -> Listing:
        """The messages that every client should have, once all is quiet."""
        ids = self._listed_ids(with_reply=True)
        return [(id, shown(self.turns[id].tape) if id in self.turns else None) for id in ids]


def _is_leaner(ids: list[str], history: list[str]) -> bool:
    """Whether these are some of the history's messages, in order, and end in its last."""
    return ids[-1:] == history[-1:] and ids == [id for id in history if id in ids]
