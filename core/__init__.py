"""Every decision that Perdure makes, with no I/O, clock, randomness or async. See `docs/core.md`."""

from perdure.core.conversation import Conversation
from perdure.core.policy import Budget, Policy
from perdure.core.scheduler import Scheduler

__all__ = ["Budget", "Conversation", "Policy", "Scheduler"]
