"""Compares what viewers saw, what the store holds, and what the tools and the hook did."""

from collections import defaultdict
from itertools import pairwise
from math import ceil, inf
from typing import NamedTuple

from attrs import Factory, define

STEP_TOKENS = 25


class Token(NamedTuple):
    order: str
    """The user's message, which names the turn."""
    step: int
    place: int
    pid: int
    call: int

    def __str__(self):
        return "/".join(map(str, self))

    @classmethod
    def parse(cls, word):
        order, *numbers = word.split("/")
        return cls(order, *map(int, numbers))


class HookRun(NamedTuple):
    """A line that `on_turn_end` writes."""

    stage: str
    """Either "began" or "returned"."""
    turn: str
    key: str

    def __str__(self):
        return "\t".join(self)

    @classmethod
    def parse(cls, line):
        return cls(*line.split("\t"))


class Fault(NamedTuple):
    kind: str
    at: float
    pid: int | None


class Withdrawal(NamedTuple):
    """The log took back the end of a reply."""

    draft: list[Token]
    """The whole reply, as it was stored just before."""
    in_a_call: bool
    """Whether the step had begun a tool call. Any other cut of this agent must be continued."""


@define
class Viewing:
    """What one connection was shown of one reply, from the reply's start."""

    tokens: list[Token] = Factory(list)
    times: list[float] = Factory(list)
    ended: bool = False
    link: str = ""
    before_resets: list[list[Token]] = Factory(list)
    """What it showed each time that it was told to take a step back."""
    _rest: str = ""
    _step_start: int = 0

    @property
    def order(self):
        return next((tokens[0].order for tokens in (self.tokens, *self.before_resets) if tokens), None)

    def add(self, delta, now):
        *words, self._rest = (self._rest + delta).split(" ")
        self.tokens += map(Token.parse, words)
        self.times += [now] * len(words)

    def start_step(self):
        self._step_start = len(self.tokens)

    def reset_step(self):
        self.before_resets.append(self.tokens)
        self.tokens = self.tokens[: self._step_start]
        self.times = self.times[: self._step_start]
        self._rest = ""


def count_tokens(replies, withdrawals, viewings):
    """(lost, duplicated). `replies` has the stored tokens of each turn that completed."""
    counts = [_count_in_the_store(tokens) for tokens in replies.values()]
    counts += [_count_in_a_viewing(viewing, replies, withdrawals) for viewing in viewings]
    return sum(lost for lost, _ in counts), sum(duplicated for _, duplicated in counts)


def _count_in_the_store(tokens):
    places = {(token.step, token.place) for token in tokens}
    steps = max([2, *(token.step + 1 for token in tokens)])
    lost = sum((step, place) not in places for step in range(steps) for place in range(STEP_TOKENS))
    return lost, len(tokens) - len(places)


def _count_in_a_viewing(viewing, replies, withdrawals):
    """At its end a viewing shows the stored reply. Until then it may show the start of a draft that the log has."""
    if viewing.ended and not viewing.tokens:
        return 1, 0
    if viewing.order not in replies:
        return 0, 0
    reply = replies[viewing.order]
    drafts = [withdrawal.draft for withdrawal in withdrawals.get(viewing.order, [])]
    seen = list(dict.fromkeys(viewing.tokens))
    lost = _differences(seen, reply) if viewing.ended else _differences_from_a_start(seen, [reply, *drafts])
    lost += sum(_differences_from_a_start(shown, drafts) for shown in viewing.before_resets)
    return lost, len(viewing.tokens) - len(seen)


def _differences_from_a_start(seen, texts):
    return min((_differences(seen, text[: len(seen)]) for text in texts), default=len(seen))


def _differences(seen, due):
    return max(len(set(seen) - set(due)), len(set(due) - set(seen)), seen != due)


def faulty_viewings(stored, viewings):
    """For each viewing that lost or repeated tokens: what it was shown, what is stored, and the turn's timeline."""
    for viewing in viewings:
        if any(_count_in_a_viewing(viewing, stored.replies, stored.withdrawals)):
            lines = [f"{viewing.link} viewing of {viewing.order}, {'ended' if viewing.ended else 'cut'}"]
            lines += [f"shown before a reset: {describe(shown)}" for shown in viewing.before_resets]
            lines.append(f"shown: {describe(viewing.tokens)}")
            lines.append(f"stored: {describe(stored.replies.get(viewing.order, []))}")
            yield "\n  ".join([*lines, *stored.timelines.get(viewing.order, [])])


def describe(tokens):
    """Every token, with each unbroken run from one model call as a range."""
    runs = []
    for token in tokens:
        if runs and token == runs[-1][-1]._replace(place=runs[-1][-1].place + 1):
            runs[-1].append(token)
        else:
            runs.append([token])
    ranges = [f"step {run[0].step} tokens {run[0].place}-{run[-1].place} by {run[0].pid}/{run[0].call}" for run in runs]
    return ", ".join(ranges) or "nothing"


def count_needless(withdrawals):
    return sum(not withdrawal.in_a_call for of_a_turn in withdrawals.values() for withdrawal in of_a_turn)


def count_repeats(effects):
    return len(effects) - len(set(effects))


def unreported(turns, runs):
    """The turns for which no run of the hook has returned."""
    return set(turns) - {run.turn for run in runs if run.stage == "returned"}


def count_wrong_keys(runs):
    """Each turn must have one key, and each key one turn."""
    pairs = {(run.turn, run.key) for run in runs}
    turns = {turn for turn, _ in pairs}
    keys = {key for _, key in pairs}
    return (len(pairs) - len(turns)) + (len(pairs) - len(keys))


def count_reruns(runs):
    return count_repeats([run.turn for run in runs if run.stage == "began"])


def tokens_in(message):
    words = " ".join(part["text"] for part in message["parts"] if part["type"] == "text").split()
    return [Token.parse(word) for word in words]


def percentile(gaps, percent):
    return sorted(gaps)[ceil(percent * len(gaps) / 100) - 1]


def is_p99(figure, gaps):
    """Whether a figure is the least of the gaps that 99 in 100 do not exceed. With no gaps, nothing is."""
    if figure not in gaps or not 0 < min(gaps) <= max(gaps) < inf:
        return False
    return 100 * sum(gap < figure for gap in gaps) < 99 * len(gaps) <= 100 * sum(gap <= figure for gap in gaps)


def failover_gaps(viewings, faults):
    """By kind of fault: the silences within a step that viewers sat through without losing their connection.

    One counts if the model call changed across it, or Postgres restarted in it.
    """
    gaps = defaultdict(list)
    for viewing in viewings:
        for (before, start), (after, end) in pairwise(zip(viewing.tokens, viewing.times, strict=True)):
            moved = (before.pid, before.call) != (after.pid, after.call)
            if before.step != after.step or start == end or (not moved and end - start < 0.15):
                continue
            causes = [fault for fault in faults if fault.pid == before.pid and fault.at < end][-1:] if moved else []
            # The last token before a restart may have been stored while Postgres was already on its way down.
            causes += [f for f in faults if f not in causes and start - 0.1 * (f.pid is None) < f.at < end]
            if moved or any(fault.pid is None for fault in causes):
                gaps[causes[0].kind if len(causes) == 1 else "several at once" if causes else "no fault"].append(
                    end - start
                )
    return gaps
