"""What TanStack AI's client asks for when it mounts."""

from perdure.core.codecs.ag_ui_messages import tanstack_interrupts, to_tanstack
from perdure.core.replay import ending
from perdure.core.state import State
from perdure.core.text import Json, loads


def hydration(state: State) -> Json:
    """The history, and the run to join or the questions to answer. A streaming reply comes by the join."""
    run, turn = state.streaming, state.active
    messages = [*map(loads, state.messages(reply=run is None)), *state.queued_messages()]
    return {
        "messages": to_tanstack(messages),
        "activeRun": {"runId": run.request} if run else None,
        "interrupts": tanstack_interrupts(ending(turn.run), turn.run.request) if turn and not run else None,
    }
