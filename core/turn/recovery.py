"""What to do with a turn that was cut: whether to go on at all, when, and from where."""

from zlib import crc32

from attrs import frozen

from perdure.core.codecs.codec import Role
from perdure.core.model import Strategy
from perdure.core.policy import Budget
from perdure.core.state.fold import Spent, Turn
from perdure.core.state.records import Action, Cause

PROGRESS_SECONDS = 1.0
PROGRESS_CHARS = 64
"""Deltas count as progress only once an attempt has streamed for this long, or this much."""

FREE_CRASHES = 3
MAX_CRASH_BACKOFF = 2.0
"""Longer than `PROGRESS_SECONDS`, so that a deadly turn's neighbours earn progress between its attempts."""
MAX_ERROR_BACKOFF = 30.0
MAX_RETRY_AFTER = 60.0


@frozen
class Plan:
    action: Action
    keep: int
    """The reply stands up to this offset. The rest is withdrawn when its replacement begins."""
    strategy: Strategy | None = None
    prefix: str = ""


def exhausted(budget: Budget, spent: Spent, reason: str) -> str | None:
    """The error that ends the turn, if a budget is spent."""
    if spent.errors >= budget.errors:
        return f"The reply failed {spent.errors} times in a row: {reason}"
    if spent.crashes >= budget.crashes:
        return f"The server stopped {spent.crashes} times in a row while writing this reply, so it was given up."
    if spent.interruptions >= budget.interruptions:
        return f"The reply was interrupted {spent.interruptions} times, so it was given up."
    return None


def backoff(budget: Budget, turn: Turn, cause: Cause, retry_after: float | None = None) -> float:
    """Seconds to wait before the next attempt."""
    spent = turn.spent
    if cause == "crash" and spent.crashes > FREE_CRASHES:
        return min(MAX_CRASH_BACKOFF, budget.backoff * 2.0 ** (spent.crashes - FREE_CRASHES - 2))
    if cause != "error":
        return 0.0
    # Turns that failed together must not all come back together.
    jitter = 0.75 + crc32(f"{turn.id}{spent.interruptions}".encode()) % 256 / 1024
    wait = min(MAX_ERROR_BACKOFF, budget.backoff * 2.0 ** (spent.errors - 1)) * jitter
    return max(wait, min(retry_after or 0.0, MAX_RETRY_AFTER))


def firm_offset(turn: Turn) -> int:
    """How much of the reply no recovery may withdraw: finished steps and settled tools."""
    return turn.reply.past_framing(max(turn.step_offset, turn.reply.settled_to))


def plan(turn: Turn, strategy: Strategy, *, persist: bool) -> Plan:
    reply, firm = turn.reply, firm_offset(turn)
    if not persist and not reply.settled_to:  # the persist gate: a settled tool keeps the partial
        return Plan("retry", firm)
    if strategy == "reattach" and turn.cursor is not None:
        return Plan("continue", reply.offset, "reattach")
    prefix = _continuable_text(turn, firm)
    if prefix and strategy in ("prefill", "anchor"):
        return Plan("continue", reply.offset, strategy, prefix)
    return Plan("continue" if prefix or reply.settled_to else "retry", firm)


def _continuable_text(turn: Turn, firm: int) -> str:
    """The cut step's text, unless the cut fell in reasoning or a call, which no provider can pick up."""
    reply = turn.reply
    if any(kind in ("reasoning", "tool") for kind, _ in reply.open_lanes):
        return ""
    texts = []
    for role, (kind, _), text in map(reply.codec.sense, reply.chunks(firm)):
        if kind == "tool":
            return ""
        if kind == "text" and role in (Role.DELTA, Role.RICH_DELTA):
            texts.append(text)
    prefix = "".join(texts)
    return prefix if prefix.strip() else ""
