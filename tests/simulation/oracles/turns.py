"""One turn, as the rows in the store tell it: its reply, what it has spent, and whether it had a right to fail."""

from collections import Counter
from typing import NamedTuple

from msgspec.json import decode

from perdure.core.codecs import codec_for
from perdure.core.codecs.codec import Codec
from perdure.core.policy import Policy
from perdure.core.text import Json
from tests.simulation.oracles.requests import Requests
from tests.simulation.oracles.tape import Shown, Tape, Violation, record, shown, shown_by
from tests.simulation.writers import step_of


class Author(NamedTuple):
    """The process that a write comes from."""

    name: str
    source: str = "model"
    vocabulary: str = "ai-sdk"
    hooked: bool = False
    patient: bool = False
    """It is shutting down on a shared store, and still has time to let a model's response end."""


class StoredTurn:
    def __init__(self, message: str | None, vocabulary: str) -> None:
        self.message = message
        self.vocabulary = vocabulary
        self.tape: Tape = []
        self.withdrawn: list[str] = []
        """Its text before each withdrawal."""
        self.outcome = ""
        self.stopping = False
        """A stop is stored, and waits for the result of an exactly-once call."""
        self.cut_a_commit = False
        self.cleared = False
        self.expired = False
        self.steps = 0
        self.interruptions = 0
        self.crashes = 0
        self.errors = 0
        """Like `crashes`, since its last progress."""
        self.doomed = False
        """The world gave it a cause to fail, such as a permanent error."""
        self.foreign = False
        """A newer version has written a record into it."""
        self.started_calls_for: list[str] = []
        """For each start of a call, whether a model or a producer was behind it."""
        self._requests = Requests()
        self._was_refused = False
        self.attempted = False
        """Whether an attempt is on record, with no end."""
        self.responder: str | None = None
        """The process that called the model for that attempt."""

    @property
    def codec(self) -> Codec:
        return codec_for(self.vocabulary)

    @property
    def goes_on(self) -> bool:
        return not (self.outcome or self.stopping)

    def add_output(self, offset: int, lines: list[bytes]) -> None:
        del self.tape[offset:]
        for line in lines:
            if line.isdigit():  # so many outdated versions of a part, which show no text
                self.tape += [""] * int(line)
            else:
                record(self.tape, self.codec, decode(line))

    def apply(self, policy: Policy, author: Author, row: Json, counts: Counter[str]) -> None:
        if self.foreign and row["is"] in ("attempted", "callstarted"):
            raise Violation(4, "a turn went on past a record that its node cannot read")
        if self.stopping and _is_more_work(row):
            raise Violation(5, f"{row} was stored after a stop")
        match row["is"]:
            case "requesting" | "metered":
                self._requests.apply(row, counts)
            case "callstarted":
                self.started_calls_for.append(author.source)
            case "attempted":
                self.attempted = True
                counts["deploy: turn went on in another vocabulary"] += author.vocabulary != self.vocabulary
                if row["action"] != "step":
                    counts[f"recovery: {row['action']} {row.get('strategy', 'by restart')}"] += 1
            case "progressed":
                self._note_progress()
            case "planned":
                counts["deploy: response finished in the grace"] += self._may_finish_in_the_grace(author)
                self.steps += 1
                self._note_progress()
                self._end_attempt()
            case "withdrawn":
                counts["reply: text withdrawn"] += 1
                self._withdraw(row["offset"])
                counts["reply: sentence replaced"] += shown(self.tape)[0].endswith("a.")
            case "interrupted":
                counts[f"interruption: {row['cause']}"] += 1
                self._interrupt(policy, author, row["cause"])
            case "ended":
                counts["deploy: response finished in the grace"] += self._may_finish_in_the_grace(author)
                self._check_outcome(policy, author, row)
                self._check_message(row["message"] or {"parts": []}, whole=row["outcome"] == "completed")

    def check_shown(self, seen: Shown) -> None:
        """What a client has must be the start of something that the store has held."""
        text, results = shown(self.tape)
        seen_text, seen_results = seen
        if not any(version.startswith(seen_text) for version in (text, *self.withdrawn)):
            raise Violation(1 if seen_text.startswith(text) else 2, f"a client has {seen_text!r}, the store {text!r}")
        if not set(seen_results) <= set(results):
            raise Violation(1, f"a client has the results {seen_results}, the store {results}")

    def _may_finish_in_the_grace(self, author: Author) -> bool:
        return author.patient and self.responder == author.name

    def _note_progress(self) -> None:
        self.crashes = 0
        self.errors = 0

    def _end_attempt(self) -> None:
        self.attempted = False
        self.responder = None

    def _withdraw(self, offset: int) -> None:
        text, results = shown(self.tape)
        del self.tape[offset:]
        self.withdrawn.append(text)
        if shown(self.tape)[1] != results:
            raise Violation(4, f"a withdrawal took away a settled result among {results}")

    def _interrupt(self, policy: Policy, author: Author, cause: str) -> None:
        self._was_refused = cause == "refusal"
        self.interruptions += cause in ("crash", "error", "stall")
        self.crashes += cause == "crash"
        self.errors += cause in ("error", "stall")
        if self.interruptions > policy.budget.interruptions and not self.stopping:  # a timer ends that wait
            raise Violation(3, f"the turn went on past its budget, to {self.interruptions} interruptions")
        # A producer is handed over once the calls that end its response have their results.
        is_mid_response = author.source == "model" or not shown(self.tape)[0].endswith("c.")
        if cause == "handover" and self._may_finish_in_the_grace(author) and is_mid_response:
            raise Violation(5, "a shutdown cut a response that had time to finish")
        self._end_attempt()

    def _check_outcome(self, policy: Policy, author: Author, row: Json) -> None:
        if self._requests.open and not self.foreign:
            raise Violation(9, f"the turn ended, and its requests {self._requests.open} were never metered")
        if row["outcome"] != "failed":
            return
        if not row.get("reason"):
            raise Violation(3, "a turn failed with no reason")
        budget = policy.budget
        spent = self.interruptions >= budget.interruptions or self.crashes >= budget.crashes
        limited = self.steps >= policy.max_steps or len(shown(self.tape)[0]) >= policy.max_reply_bytes
        changed_source = any(source != author.source for source in self.started_calls_for)
        if not (self.doomed or self.foreign or changed_source or spent or self.errors >= budget.errors or limited):
            if self._was_refused:
                raise Violation(8, f"a plain message was not answered: {row['reason']}")
            raise Violation(3, f"a turn was given up within its budget: {row['reason']}")

    def _check_message(self, message: Json, *, whole: bool) -> None:
        if shown_by(message) != shown(self.tape):
            raise Violation(2, f"the message {shown_by(message)} is not what was streamed, {shown(self.tape)}")
        texts = [part["text"] for part in message["parts"] if part["type"] == "text"]
        steps = [step_of(text, whole) for text in texts]
        if None in steps or (whole and steps != list(range(len(steps)))):
            raise Violation(2, f"the reply is not one answer: {texts}")
        if sum("toolCallId" in part for part in message["parts"]) != len(shown_by(message)[1]):
            raise Violation(4, f"a call is left with no result: {message}")


def _is_more_work(row: Json) -> bool:
    """A turn that is stopping may only ask what became of its calls, and end as stopped."""
    match row["is"]:
        case "callstarted":
            return not row.get("reconciling")
        case "ended":
            return row["outcome"] != "stopped"
    return row["is"] in ("attempted", "planned", "paused")
