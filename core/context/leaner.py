"""The ladder of leaner requests, for when a provider refuses something in the messages and does not say what.

Each rung takes away a little more than the one before, and the likeliest and cheapest come first. Messages that the
provider has not yet taken are suspected first. A rung that would change nothing is skipped, so an ordinary chat has
few. The current message is never touched: if it is the cause, the ladder ends and the turn fails.

Before a rung that takes much come *guesses*, which each take a small part. A guess that was no help is put back.
Later steps win back what the rung that worked took without need: see `state/context.py`.
"""

from itertools import pairwise
from typing import NamedTuple

from perdure.core.context.view import View, role_of
from perdure.core.state.records import Trim

SHARES = 4
"""Before a stretch of the dialogue is left out whole, each of so many shares of it is left out alone."""


class Rung(NamedTuple):
    number: int
    trims: list[Trim]


class _Guess(list[Trim]):
    """Trims that the rungs after it do not keep."""


def next_rung(view: View, accepted: int, tried: int) -> Rung | None:
    """`view` has no rung applied. `accepted` is the last message that the provider has taken."""
    rungs = _rungs(view, accepted)
    trims = [trim for rung in rungs[:tried] if not isinstance(rung, _Guess) for trim in rung]
    refused = _as_sent(view.under(trims))
    for number, rung in enumerate(rungs[tried:], tried + 1):
        if _as_sent(view.under([*trims, *rung])) != refused:
            return Rung(number, [*trims, *rung])
    return None


def _rungs(view: View, accepted: int) -> list[list[Trim]]:
    last = view.current[0].place.number - 1 if view.current else view.reply_number - 1
    unanswered = _unanswered(view, accepted)

    def older(kind: str, first: int = 0) -> list[Trim]:
        return [Trim(kind, first, last)]

    def dialogue(first: int = 0, through: int = last) -> list[Trim]:
        """Leaves out these older messages, but for the system's."""
        trims = []
        first = max(first, view.summary.through + 1) if view.summary else first
        for message in [*view.instructions, *view.older]:
            number = message.place.number
            if first <= number <= through and role_of(message) == "system":
                trims.append(Trim("omit", first, number - 1))
                first = number + 1
        return [*trims, Trim("omit", first, through)]

    def shares(first: int = 0) -> list[list[Trim]]:
        numbers = [message.place.number for message in view.older if message.place.number >= first]
        return [_Guess(dialogue(share[0], share[-1])) for share in _shares_of(numbers)]

    def all_but_the_latest(share: int) -> list[Trim]:
        kept = len(view.older) // share
        return _Guess(dialogue(through=view.older[-kept - 1].place.number) if kept else [])

    def reply(kind: str) -> list[Trim]:
        return [Trim(kind, view.reply_number, view.reply_number, parts=len(view.reply["parts"]))]

    no_summary = [Trim("no-summary", view.summary.through, view.summary.through)] if view.summary else []
    # If the provider has taken none of the dialogue, all of it is new.
    is_all_new = not view.older or view.older[0].place.number > accepted
    latest = [all_but_the_latest(2), all_but_the_latest(SHARES)]
    return [
        [Trim("no-files", number, number) for number in unanswered],
        older("bare"),
        [Trim("omit", number, number) for number in unanswered],
        reply("no-files") + older("no-files", accepted + 1),
        _Guess(reply("omit")),
        reply("bare") + older("no-files") + older("plain"),
        reply("omit"),
        *shares(accepted + 1),
        *(latest if is_all_new else []),
        dialogue(accepted + 1),
        [Trim("omit", number, number) for number in _system_messages_after(view, accepted)],
        _Guess(no_summary),
        *shares(),
        *latest,
        dialogue(),
        older("omit") + no_summary,
    ]


def _shares_of(numbers: list[int]) -> list[list[int]]:
    if len(numbers) < SHARES:
        return []
    edges = [len(numbers) * index // SHARES for index in range(SHARES + 1)]
    return [numbers[start:end] for start, end in pairwise(edges)]


def _unanswered(view: View, accepted: int) -> list[int]:
    """The user's messages just before the current one, whose turns came to nothing."""
    numbers = []
    for message in reversed(view.older):
        if message.place.number <= accepted or role_of(message) != "user":
            break
        numbers.append(message.place.number)
    return numbers


def _system_messages_after(view: View, accepted: int) -> list[int]:
    numbers = [message.place.number for message in view.older if role_of(message) == "system"]
    return [number for number in numbers if number > accepted]


def _as_sent(view: View) -> object:
    return view.history(), view.shown_reply()
