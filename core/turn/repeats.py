"""A regenerate answers the same message again, and must not do again what the earlier answers did.

The new turn *inherits* their side effects, each with its result. If it makes the same call, it gets that result.
"""

from msgspec.structs import replace

from perdure.core.codecs.draft import parsed
from perdure.core.prompt import outputs_by_call
from perdure.core.state import records as r
from perdure.core.state.fold import State
from perdure.core.state.ledger import signature
from perdure.core.state.turn import Turn
from perdure.core.text import loads


def inheritance(state: State) -> list[r.Inherited]:
    """For a turn that is about to answer the transcript's last message."""
    question = state.transcript.last
    earlier = next((turn for turn in reversed(state.turns.values()) if turn.question == question), None)
    if earlier is None or question is None:
        return []
    reply = state.replies.get(earlier.id)
    outputs = outputs_by_call(loads(reply.body) if reply else None)
    inherited = list(earlier.submitted.inherited)
    for entry in earlier.ledger.entries.values():
        outcome = entry.outcome
        if outcome and entry.may_have_had_effect:
            is_in_the_reply = not entry.is_effect and entry.late is None
            result = replace(outcome, output=outputs.get(entry.call.id)) if is_in_the_reply else outcome
            inherited.append(r.Inherited(*signature(entry.call.name, parsed(entry.call.arguments)), result))
    return inherited


def matched(turn: Turn, calls: list[r.Call]) -> list[r.Call]:
    """The calls, with those that are repeats pointing at what they inherit. Those need no approval again."""
    inherited = turn.submitted.inherited
    if not inherited:
        return calls
    taken = {entry.call.inherits for entry in turn.ledger.entries.values()}
    marked = []
    for call in calls:
        same = signature(call.name, parsed(call.arguments))
        free = [at for at, done in enumerate(inherited) if at not in taken and (done.name, done.arguments) == same]
        if free and call.runner == "server" and not call.invalid:
            taken.add(free[0])
            call = replace(call, inherits=free[0], approval="")
        marked.append(call)
    return marked
