"""The routes of Cloudflare's `tanstack-recovery` harness, so that its scenarios can be run against Perdure."""

from attrs import define
from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from perdure.adapters.agent import Agent
from perdure.adapters.asgi.http import json_response, read_body
from perdure.adapters.chat import Refused
from perdure.adapters.hooks import CallSettings, Turn
from perdure.adapters.models import Call, Model, ModelRequest, ScriptedModel
from perdure.adapters.runtime.runtime import Runtime
from perdure.adapters.tools import tool
from perdure.core import Conversation, needs
from perdure.core.log import Row
from perdure.core.prompt import text_of
from perdure.core.state import records as r
from perdure.core.text import Json, dumps, loads
from perdure.core.wire.checks import check_id, parse

NAME = "tan-stack-agent"
WORDS = 200
RATE = 20
_SCRIPTED = (None, "faux", "scripted")


class _Start(Struct, rename="camel"):
    text: str = "hello tanstack"
    with_tool: bool = False
    persist: bool = True
    provider: str | None = None


@tool(idempotent=True)
async def lookup(query: str) -> dict[str, str]:
    """Look something up."""
    return {"query": query, "answer": "found"}


def _scripted(with_tool: bool) -> ScriptedModel:
    def script(request: ModelRequest) -> str | Call:
        if with_tool and not any("toolCallId" in part for message in request.reply for part in message["parts"]):
            return Call("lookup", {"query": request.user_text})
        return f'tanstack reply to "{request.user_text}": ' + " ".join(f"word{i}" for i in range(WORDS)) + "."

    return ScriptedModel(script, rate=RATE)


def harness_agent(real: Model | None) -> Agent:
    def prepare(turn: Turn) -> CallSettings:
        if turn.fields.get("provider") not in _SCRIPTED and real:
            return CallSettings(model=real, tools=[lookup] if turn.fields.get("withTool") else [])
        return CallSettings(model=_scripted(bool(turn.fields.get("withTool"))))

    return Agent(NAME, model=real or _scripted(False), tools=[lookup], vocabulary="ag-ui", prepare_call=prepare)


class Harness:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def start(self, request: Request) -> Response:
        start = parse(await read_body(request) or b"{}", _Start, "request body")
        if start.provider not in _SCRIPTED and isinstance(self._runtime.agents[NAME].model, ScriptedModel):
            raise HTTPException(400, "A real provider needs `perdure demo --base-url URL --model NAME`.")
        fields = {"withTool": start.with_tool, "provider": start.provider}
        try:
            await self._runtime.chat(NAME, _session(request)).send(start.text, fields=fields, persist=start.persist)
        except Refused as refusal:
            raise HTTPException(429, str(refusal)) from None
        return json_response(dumps({"started": True}))

    async def status(self, request: Request) -> Response:
        key = (NAME, _session(request))
        async with self._runtime.node.room(key) as room:
            rows = await room.process.store.read_kept(key)
            status = await room.read(lambda core: _status(core, _tally(rows)), needs.everything)
        return json_response(dumps(status))


def _session(request: Request) -> str:
    return check_id(request.query_params.get("session", "default"), "session")


@define
class _Tally:
    """What the harness asks about, and the state has no use for."""

    progress: int = 0
    recovery: r.Attempted | None = None
    """The latest turn's last attempt to recover."""
    had_settled_tool: bool = False


def _tally(rows: list[Row]) -> _Tally:
    tally = _Tally()
    has_settled_tool = False
    for row in rows:
        record, _ = r.parse_row(row.body)
        match record:
            case r.Began():
                tally = _Tally(tally.progress)
                has_settled_tool = False
            case r.Progressed() | r.Planned():
                tally.progress += 1
            case r.CallSettled():
                tally.progress += record.result.kind == "ok"
                has_settled_tool = True
            case r.Attempted() if record.action != "step":
                tally = _Tally(tally.progress, record, has_settled_tool)
    return tally


def _status(core: Conversation, tally: _Tally) -> Json:
    state = core.state
    turn = state.latest
    transcript = [{"role": message["role"], "text": text_of(message)} for message in map(loads, core.messages())]
    reply = state.reply_of(turn) if turn else None
    chars = len(text_of(reply)) if reply else 0
    recovery = tally.recovery if turn else None
    unfinished = [other for other in state.turns.values() if other.run.ending is None]
    return {
        "transcript": transcript,
        "assistantCount": sum(message["role"] == "assistant" for message in transcript),
        "fiberRows": len(unfinished),
        "incidentCount": sum(other.spent.interruptions > 0 for other in state.turns.values()),
        "recovering": bool(turn and turn.recovering),
        "progress": tally.progress,
        "recoveredVia": recovery.action if recovery else None,
        "recoveryGeneratedChars": chars - recovery.kept_chars if turn and recovery and not turn.recovering else 0,
        "partialPrefixChars": recovery.kept_chars if recovery else 0,
        "persistPolicy": turn.submitted.persist if turn else True,
        "partialHadSettledTool": bool(recovery) and tally.had_settled_tool,
        "bufferedChars": chars if state.streaming else 0,
    }
