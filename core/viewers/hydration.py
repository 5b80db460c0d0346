"""What TanStack AI's client asks for when it mounts, and the ticket with which it then joins a run."""

from perdure.core.codecs.ag_ui.messages import tanstack_interrupts, to_tanstack
from perdure.core.state.fold import State
from perdure.core.text import Json, loads
from perdure.core.viewers.replay import ending
from perdure.core.wire.ag_ui import ticket


def hydration(state: State, conversation: str) -> Json:
    """The history, and the run to join or the questions to answer. A streaming reply comes by the join."""
    run = state.latest.run if state.latest else None
    how = ending(run) if run and run.ending else None
    # Only a run's own events tell the client of a failure, or make it run a tool.
    joins = how is None or how.outcome == "failed" or how.client_calls
    messages = [*map(loads, state.messages(reply=how is not None)), *state.queued_messages()]
    return {
        "messages": to_tanstack(messages),
        "activeRun": {"runId": ticket(run.request, conversation)} if run and joins else None,
        "interrupts": tanstack_interrupts(how, run.request) if run and how and not joins else None,
    }
