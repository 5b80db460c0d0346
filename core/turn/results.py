"""The result that each call gets, in the words that the model reads, and the chunks that show it."""

from perdure.core.codecs.codec import Chunk, Codec
from perdure.core.codecs.draft import parsed, tool_name
from perdure.core.inputs import Report
from perdure.core.state.ledger import Entry
from perdure.core.state.records import Call, Result
from perdure.core.state.turn import Turn
from perdure.core.turn.from_model import whole_call

UNKNOWN = (
    "The outcome of this call is unknown: it {how}, and may or may not have taken effect. "
    "Do not call this tool again. Tell the user, and ask them how to go on."
)
BARRED = (
    "Not run: an earlier call of this tool has an unknown outcome, so it is refused until the user's next message. "
    "Ask the user how to go on."
)
AGENT_CHANGED = "Not run: the agent has changed. Call it again."
SKIPPED = "Not run, because an earlier call failed."
STARVED = "Not run, because an earlier call that timed out is still at work."
UNFINISHED = "Not run: the turn ended first."
UNANSWERED = "The turn ended before the client answered this call. It may have run."
INTERRUPTED = "This call was interrupted before it had a result."


def not_run(why: str) -> Result:
    return Result("not-run", error=why)


def unknown(how: str = "was cut off", detail: str = "") -> Result:
    return Result("unknown", error=UNKNOWN.format(how=how), detail=detail)


def result_of(entry: Entry, report: Report) -> Result:
    match report.kind:
        case "ok" | "error":
            return Result(report.kind, report.output, report.error, report.detail)
        case "timeout" | "cancelled":
            how = "timed out" if report.kind == "timeout" else "was stopped"
            may_be_made_again = entry.is_repeatable and not (entry.call.has_effect or entry.has_inner_effect)
            return Result("error", error=f"The call {how}.") if may_be_made_again else unknown(how)
        case "unknown" if report.error:
            warning = UNKNOWN.format(how="had a step cut off")
            return Result("unknown", error=f"{warning} {report.error}")
        case "unknown" | "missing":
            return unknown(detail=report.detail)
        case "refused":
            started_before = entry.starts > 1
            return unknown(detail=report.detail or report.error) if started_before else not_run(report.error)


def result_chunks(codec: Codec, id: str, name: str, result: Result) -> list[Chunk]:
    if result.kind == "ok":
        return codec.output(id, name, result.output)
    if result.kind == "denied":
        return codec.output_denied(id, name)
    return codec.output_error(id, name, result.error)


def unshown_effects(turn: Turn) -> dict[str, tuple[Call, Result]]:
    """A producer's side effects that have an outcome, which the reply does not show yet."""
    unshown = {}
    for entry in turn.ledger.effects.values():
        outcome = entry.outcome
        if entry.call.id and outcome and outcome.kind != "not-run" and _belongs_in_reply(turn, entry):
            unshown[entry.call.id] = (entry.call, outcome)
    return unshown


def _belongs_in_reply(turn: Turn, entry: Entry) -> bool:
    id = entry.call.id
    if id in turn.reply.calls:
        return id in turn.reply.unsettled
    # An idempotent call that was cut may have left the reply with its step. A late result must not bring it back
    # without that step's text: the producer gets the result when it asks again.
    was_written_off = entry.result is not None and entry.result.kind == "not-run"
    return not was_written_off


def close_calls(turn: Turn, *, keep_approved: bool = False) -> list[Chunk]:
    """Chunks that give each call in the reply a result: the ledger's if it has one."""
    reply = turn.reply
    codec = turn.codec
    effects = unshown_effects(turn)
    chunks: list[Chunk] = []
    for id in reply.unsettled:
        part = reply.draft().call(id)
        if part is None:
            continue
        if keep_approved and part["state"] == "approval-responded" and id not in effects:
            continue
        if ("tool", id) in reply.open_lanes:
            chunks += codec.call_end(id, tool_name(part), parsed(str(part.get("input", ""))))
        result = effects.pop(id)[1] if id in effects else not_run(INTERRUPTED)
        chunks += result_chunks(codec, id, tool_name(part), result)
    for id, (call, result) in effects.items():
        chunks += whole_call(codec, id, call.name, parsed(call.arguments), turn.id)
        chunks += result_chunks(codec, id, call.name, result)
    return chunks
