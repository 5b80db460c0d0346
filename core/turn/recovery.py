"""What a turn does next. It is a pure function of the turn, so a turn that was loaded after a crash goes on by the
same rules as one that never stopped.

`what_next` is asked whenever no attempt is under way. The first rule that applies wins:

1. A turn that this node cannot read is left to one that can.
2. A turn that cannot go on safely, or has spent its budget of interruptions, is given up.
3. After an error, or several crashes, it rests.
4. Calls that can run, or are running, come before anything else. A turn that has used up its tokens then fails.
5. A step that was cut is recovered. `plan` says from where.
6. Calls that only a person can answer pause the turn.
7. Otherwise the next step begins.

Cut text is given up a little at a time. First it is continued, and once more with a wider anchor if the model did not
repeat the first. If that does not join, it is continued from before its last word, and then from before its last
sentence. The word or sentence is replaced only if the model does not write it again. If none of these joins, the step
is generated again.
"""

from typing import TypeAlias
from zlib import crc32

from msgspec import Struct

from perdure.core.codecs.codec import DELTAS, Role
from perdure.core.events import RecoveryChosen
from perdure.core.model import Strategy
from perdure.core.policy import Budget, Policy
from perdure.core.state.records import Action, Cause, Interrupted
from perdure.core.state.turn import Spent, Turn
from perdure.core.turn.results import unshown_effects
from perdure.core.turn.sentences import anchor_of, wide_anchor_of, without_last_sentence, without_last_word

PROGRESS_SECONDS = 1.0
PROGRESS_CHARS = 64
"""Deltas count as progress only once an attempt has streamed for this long, or this much."""

FREE_CRASHES = 3
MAX_CRASH_BACKOFF = 2.0
"""Longer than `PROGRESS_SECONDS`, so that a deadly turn's neighbours earn progress between its attempts."""
MAX_ERROR_BACKOFF = 30.0
MAX_RETRY_AFTER = 60.0

SOURCE_CHANGED = "The agent changed between a model and a producer after this turn had run a tool, so it cannot go on."
NOT_RECOVERED = "The reply was interrupted, and the agent chose not to recover it."

ANCHOR_MISFIT = "the continuation did not repeat the anchor."
WORD_MISFIT = "the continuation did not join the last word."
SENTENCE_MISFIT = "the continuation did not join the last sentence."
STEP_MISFIT = "the continuation did not join the step's text."
"""The reasons that a misfit is stored with. The next plan depends on which it was, also after a crash."""


class LeaveToOthers(Struct, frozen=True):
    pass


class GiveUp(Struct, frozen=True):
    reason: str
    keep: int | None = None
    """If set, the reply is first withdrawn to this offset."""


class Rest(Struct, frozen=True):
    until: float


class RunCalls(Struct, frozen=True):
    pass


class AskTheAgent(Struct, frozen=True):
    cause: Cause


class Recover(Struct, frozen=True):
    strategy: Strategy
    persist: bool
    close_calls_at: int | None
    """If set, the reply is first withdrawn to this offset, and the calls that then stand are given their results."""


class WaitForAPerson(Struct, frozen=True):
    pass


class BeginStep(Struct, frozen=True):
    pass


Next: TypeAlias = LeaveToOthers | GiveUp | Rest | RunCalls | AskTheAgent | Recover | WaitForAPerson | BeginStep


class Plan(Struct, frozen=True):
    """How an attempt builds on the reply."""

    action: Action
    keep: int
    """The reply stands up to this offset. The rest is withdrawn when its replacement begins."""
    strategy: Strategy | None = None
    prefix: str = ""
    anchor: str = ""
    in_doubt: str = ""
    """The text that was shown after `prefix`. It stays if the continuation begins with it."""
    misfit: str = STEP_MISFIT
    """The reason to store if the continuation does not join."""
    misfit_without_echo: str | None = None
    """The reason to store instead if it does not repeat the anchor, where a wider anchor is left to try."""


def what_next(turn: Turn, policy: Policy, now: float, *, calls_idle: bool, choice: RecoveryChosen | None) -> Next:
    """For a turn that has begun and is not paused. `choice` is the agent's answer to an earlier `AskTheAgent`."""
    if turn.foreign:
        return LeaveToOthers()
    if turn.ledger.started_for - {policy.source}:
        return GiveUp(SOURCE_CHANGED)  # neither kind knows the other's calls again, so it could repeat one
    interruption = turn.interruption
    if interruption:
        error = exhausted(policy.budget, turn.spent, interruption.reason)
        if error:
            return GiveUp(error)
        until = interruption.at + backoff(policy.budget, turn, interruption)
        if interruption.at <= now < until:
            return Rest(until)
    if not calls_idle:
        return RunCalls()
    needs_a_request = turn.phase == "generating" or not turn.ledger.open
    error = out_of_tokens(turn, policy) if needs_a_request else None
    if error:
        return GiveUp(error)
    if turn.phase == "generating":
        assert interruption, "with no attempt under way, the step was cut"
        return _after_cut(turn, policy, interruption.cause, choice)
    if turn.ledger.open:
        return WaitForAPerson()
    if turn.ledger.steps >= policy.max_steps:
        return GiveUp(f"The turn reached its limit of {policy.max_steps} steps.")
    return BeginStep()


def _after_cut(turn: Turn, policy: Policy, cause: Cause, choice: RecoveryChosen | None) -> Next:
    if policy.asks_on_recovery and cause not in ("misfit", "refusal") and choice is None:
        return AskTheAgent(cause)
    persist = turn.submitted.persist if choice is None or choice.persist is None else choice.persist
    if choice and not choice.resume:
        keeps_partial = persist or turn.reply.settled_to or unshown_effects(turn)
        return GiveUp(NOT_RECOVERED, None if keeps_partial else firm_offset(turn))
    gives_up_the_step = _misfit_of(turn) not in (None, ANCHOR_MISFIT, WORD_MISFIT, SENTENCE_MISFIT)
    strategy = "restart" if gives_up_the_step else turn.continuation or policy.continuation
    return Recover(strategy, persist, _where_to_close_calls(turn))


def _misfit_of(turn: Turn) -> str | None:
    interruption = turn.interruption
    return interruption.reason if interruption and interruption.cause == "misfit" else None


def _where_to_close_calls(turn: Turn) -> int | None:
    """A producer must see each call that took effect, with a result, or it would plan that call again."""
    reply = turn.reply
    effects = unshown_effects(turn)
    firm = max([firm_offset(turn), *(reply.calls.get(id, 0) for id in effects)])
    keeps_an_open_call = any(turn.step_offset < reply.calls[id] <= firm for id in reply.unsettled)
    return firm if effects or keeps_an_open_call else None


def exhausted(budget: Budget, spent: Spent, reason: str) -> str | None:
    """The error that ends the turn, if a budget is spent."""
    if spent.errors >= budget.errors:
        return f"The reply failed {spent.errors} times in a row: {reason}"
    if spent.crashes >= budget.crashes:
        return f"The server stopped {spent.crashes} times in a row while writing this reply, so it was given up."
    if spent.interruptions >= budget.interruptions:
        return f"The reply was interrupted {spent.interruptions} times, so it was given up."
    return None


def out_of_tokens(turn: Turn, policy: Policy) -> str | None:
    """The error that ends the turn, if it may make no further request."""
    limit = policy.max_turn_tokens
    return f"The turn reached its limit of {limit} tokens." if limit and turn.tokens >= limit else None


def backoff(budget: Budget, turn: Turn, interruption: Interrupted) -> float:
    """Seconds from an interruption to the next attempt."""
    spent = turn.spent
    if interruption.cause == "crash" and spent.crashes > FREE_CRASHES:
        return min(MAX_CRASH_BACKOFF, budget.backoff * 2.0 ** (spent.crashes - FREE_CRASHES - 2))
    if interruption.cause != "error":
        return 0.0
    # Turns that failed together must not all come back together.
    jitter = 0.75 + crc32(f"{turn.id}{spent.interruptions}".encode()) % 256 / 1024
    wait = min(MAX_ERROR_BACKOFF, budget.backoff * 2.0 ** (spent.errors - 1)) * jitter
    return max(wait, min(interruption.retry_after or 0.0, MAX_RETRY_AFTER))


def firm_offset(turn: Turn) -> int:
    """How much of the reply no recovery may withdraw: finished steps and settled tools."""
    return turn.reply.past_framing(max(turn.step_offset, turn.reply.settled_to))


def plan(turn: Turn, strategy: Strategy, *, persist: bool) -> Plan:
    """How to recover a step that was cut."""
    reply = turn.reply
    firm = firm_offset(turn)
    if not persist and not reply.settled_to:  # a settled tool keeps the partial, whatever the policy
        return Plan("retry", firm)
    if strategy == "reattach" and turn.cursor is not None:
        return Plan("continue", reply.offset, "reattach")
    prefix = continuable_text(turn, firm)
    afresh = Plan("continue" if prefix or reply.settled_to else "retry", firm)
    if prefix and strategy == "anchor":
        return _anchored(turn, firm, prefix) or afresh
    # Only an anchor shows where a model has picked up, so a prefill gets no second try.
    if prefix and strategy == "prefill" and _misfit_of(turn) is None:
        return Plan("continue", reply.offset, strategy, prefix)
    return afresh


def _anchored(turn: Turn, firm: int, prefix: str) -> Plan | None:
    """The next try at a join. None if nothing of the step would stand."""
    misfit = _misfit_of(turn)
    if misfit in (None, ANCHOR_MISFIT):
        widest = wide_anchor_of(prefix)
        anchor = widest if misfit else anchor_of(prefix)
        without_echo = None if anchor == widest else ANCHOR_MISFIT
        end = turn.reply.offset
        return Plan("continue", end, "anchor", prefix, anchor, misfit=WORD_MISFIT, misfit_without_echo=without_echo)
    if misfit == WORD_MISFIT:
        standing = without_last_word(prefix)
        anchor = wide_anchor_of(standing)
        next_misfit = SENTENCE_MISFIT
    else:
        standing = without_last_sentence(prefix)
        anchor = anchor_of(standing)
        next_misfit = STEP_MISFIT
    keep = _offset_after(turn, firm, len(standing))
    if keep is None:
        return None
    return Plan("continue", keep, "anchor", standing, anchor, prefix[len(standing) :], next_misfit)


def continuable_text(turn: Turn, firm: int) -> str:
    """The cut step's text, unless the cut fell in reasoning or a call, which no provider can pick up."""
    reply = turn.reply
    if any(kind in ("reasoning", "tool") for kind, _ in reply.open_lanes):
        return ""
    texts = []
    for role, (kind, _), text in map(reply.codec.sense, reply.chunks(firm)):
        if kind == "tool":
            return ""
        if kind == "text" and role in DELTAS:
            texts.append(text)
    prefix = "".join(texts)
    return prefix if prefix.strip() else ""


def _offset_after(turn: Turn, firm: int, chars: int) -> int | None:
    """Where the first characters of the cut step's text end. None if there are none, or no cut can be made there."""
    for end, chunk in turn.reply.pieces(firm):
        role, (kind, _), text = turn.codec.sense(chunk)
        if kind != "text" or role not in DELTAS:
            continue
        if 0 < chars <= len(text):
            surplus = len(text) - chars
            return None if surplus and role is Role.RICH_DELTA else end - surplus
        chars -= len(text)
    return None
