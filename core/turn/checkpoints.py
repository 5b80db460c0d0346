"""When a checkpoint is written, and what goes into it."""

from perdure.core.policy import Policy
from perdure.core.state import records as r
from perdure.core.state.fold import State
from perdure.core.state.transcript import as_ranges

RECEIPTS_KEPT = 128


def is_due(state: State, policy: Policy) -> bool:
    if state.active or len(state.to_run) < len(state.queue):
        return False  # it carries no turn that has begun or been passed
    if state.has_foreign_rows:
        return False  # it would hide, from a newer node, a record that it knows nothing of
    if state.debts.rows:
        return False  # it would keep a copy of the last trace of an erased turn
    if state.transcript.count == state.since.first_message and state.since.turns == len(state.queue):
        return False
    finished_turns = state.since.turns - len(state.queue)
    return finished_turns >= policy.checkpoint_turns or state.since.kept_bytes >= policy.checkpoint_bytes


def checkpoint(state: State, now: float) -> r.Checkpointed:
    return r.Checkpointed(
        at=now,
        version=r.CHECKPOINT_VERSION,
        messages=state.transcript.count,
        branch=as_ranges(state.transcript.branch),
        barred=state.barred,
        queue=[(turn.seq, turn.submitted) for turn in state.queue],
        offshoots=list(state.transcript.tree.offshoots.items()),
        details=state.details,
        context=state.context,
        has_children=state.has_children,
        debts=list(state.debts.open.values()),
        receipts=list(state.receipts.values())[-RECEIPTS_KEPT:],
    )
