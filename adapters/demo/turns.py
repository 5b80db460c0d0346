"""`GET /turns?chat=`: how each turn of a conversation went, for the page's timeline and its marks on replies."""

from starlette.requests import Request
from starlette.responses import Response

from perdure.adapters.asgi.http import json_response
from perdure.adapters.demo.agent import NAME
from perdure.adapters.inspection import timeline
from perdure.adapters.runtime.runtime import Runtime
from perdure.core.codecs import codec_for
from perdure.core.log import Row
from perdure.core.prompt import text_of
from perdure.core.state import records as r
from perdure.core.state.fold import State
from perdure.core.text import Json, dumps
from perdure.core.wire.checks import check_id

_FOR_A_PAGE = {
    *("at", "event", "request", "action", "kept_chars", "cause", "reason", "outcome"),
    *("tool", "call", "result", "input_tokens", "output_tokens", "estimated"),
}
"""The timeline is the operator's. It also has what a provider said and what a tool raised, which can quote a secret."""


class Turns:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def answer(self, request: Request) -> Response:
        store = self._runtime.node.process.store
        rows = await store.read_kept((NAME, check_id(request.query_params.get("chat", ""), "`chat`")))
        turns = _turns(rows)
        for event in timeline(rows):
            turn = turns.get(event.get("turn", ""))
            if turn is None:
                continue
            turn["events"].append(_shown(event))
            if event["event"] == "child started":
                child_rows = await store.read_kept((event["agent"], event["conversation"]))
                turn["children"].append({"name": event["tool"], "events": [*map(_shown, timeline(child_rows))]})
        return json_response(dumps(list(turns.values())))


def _shown(event: Json) -> Json:
    return {name: value for name, value in event.items() if name in _FOR_A_PAGE}


def _turns(rows: list[Row]) -> dict[str, Json]:
    """Each turn with its question, which is all that the page can hang a mark on when there is no reply."""
    state = State(codec_for("ai-sdk"))
    turns: dict[str, Json] = {}
    for row in rows:
        record, _ = r.parse_row(row.body)
        active = state.active
        state.fold(row, record)
        match record:
            case r.Submitted():
                turns[record.turn] = {"id": record.turn, "request": record.request, "events": [], "children": []}
                if record.message:
                    turns[record.turn]["question"] = _question(record.message)
            case r.Began() if state.transcript:  # a regenerate brings no message of its own
                turns[record.turn]["question"] = _question(state.transcript.message(len(state.transcript) - 1))
            case r.Ended() if active:
                turns[active.id]["replied"] = bytes(record.message) != b"null"
    return turns


def _question(message: Json) -> Json:
    return {"id": message["id"], "text": text_of(message)}
