"""Compares what viewers saw, what the store holds, and what the tools and the hook did."""

from collections import Counter, defaultdict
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


@define
class Viewing:
    """What one connection was shown of one reply, from the reply's start."""

    tokens: list[Token] = Factory(list)
    times: list[float] = Factory(list)
    ended: bool = False
    link: str = ""
    _rest: str = ""

    def add(self, delta, now):
        *words, self._rest = (self._rest + delta).split(" ")
        self.tokens += map(Token.parse, words)
        self.times += [now] * len(words)


def count_tokens(replies, viewings):
    """(lost, duplicated). `replies` has the stored tokens of each turn that completed."""
    lost = 0
    duplicated = 0
    for tokens in replies.values():
        places = Counter((token.step, token.place) for token in tokens)
        steps = max([2, *(token.step + 1 for token in tokens)])
        lost += sum((step, place) not in places for step in range(steps) for place in range(STEP_TOKENS))
        duplicated += len(tokens) - len(places)
    for viewing in viewings:
        lost += viewing.ended and not viewing.tokens
        if not viewing.tokens or viewing.tokens[0].order not in replies:
            continue
        stored = replies[viewing.tokens[0].order]
        seen = list(dict.fromkeys(viewing.tokens))
        duplicated += len(viewing.tokens) - len(seen)
        due = stored if viewing.ended else stored[: len(seen)]
        lost += max(len(set(seen) - set(due)), len(set(due) - set(seen)), seen != due)
    return lost, duplicated


def faulty_viewings(replies, viewings):
    """How many viewings lost or repeated tokens, by their link and by what they were shown."""
    faulty = Counter()
    for viewing in viewings:
        order = viewing.tokens[0].order if viewing.tokens else None
        stored = {order: replies[order]} if order in replies else {}
        if count_tokens(stored, [viewing]) != count_tokens(stored, []):
            state = "ended" if viewing.ended else "cut"
            faulty[f"({viewing.link}, {state}, {len(viewing.tokens)} of {len(stored.get(order, []))} tokens)"] += 1
    return faulty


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
