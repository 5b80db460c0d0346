"""What TanStack AI's client asks for when it mounts, and the ticket with which it then joins a run."""

from perdure.core.codecs.ag_ui_messages import tanstack_interrupts, to_tanstack
from perdure.core.replay import ending
from perdure.core.state import State
from perdure.core.text import Json, loads


def hydration(state: State, conversation: str) -> Json:
    """The history, and the run to join or the questions to answer. A streaming reply comes by the join."""
    run = state.latest.run if state.latest else None
    how = ending(run) if run and run.ending else None
    # Only a run's own events tell the client of a failure, or make it run a tool.
    joins = run and (how is None or how.outcome == "failed" or (how.client_calls and not how.approvals))
    messages = [*map(loads, state.messages(reply=how is not None)), *state.queued_messages()]
    return {
        "messages": to_tanstack(messages),
        "activeRun": {"runId": f"{run.request}~{conversation.encode().hex()}"} if run and joins else None,
        "interrupts": tanstack_interrupts(how, run.request) if run and how and not joins else None,
    }


def read_ticket(run_id: str, conversation: str | None) -> tuple[str | None, str]:
    """The conversation and the request that a client means. A join names only a run, so ours carry both."""
    request, mark, suffix = run_id.rpartition("~")
    try:
        named = bytes.fromhex(suffix).decode()
    except ValueError:
        return conversation, run_id
    return (named, request) if mark and conversation in (None, named) else (conversation, run_id)
