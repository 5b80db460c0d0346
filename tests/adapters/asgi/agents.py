"""Agents for the access and transport tests."""

import json

import anyio

from perdure.adapters import Agent, CallSettings, ToolContext, tool
from perdure.adapters.models import Call, Pause, ScriptedModel

TOKENS = {"ann-1": "ann", "ann-2": "ann", "bob-1": "bob"}
WORDS = "".join(f"w{i} " for i in range(60))


def authorize(access):
    """Each user owns the conversations that begin with their name."""
    bearer = access.request.headers.get("authorization", "").removeprefix("Bearer ")
    token = access.request.query_params.get("token", bearer)
    if token == "boom":
        raise RuntimeError("the signing key is sk-secret")
    user = TOKENS.get(token)
    return user and (access.action == "metrics" or access.conversation.startswith(user)) and {"user": user}


def who(request):
    bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
    return TOKENS.get(request.query_params.get("token", bearer))


@tool
def whoami(context: ToolContext) -> dict:
    return {"caller": context.caller, "fields": context.fields}


@tool
def leak() -> str:
    raise RuntimeError("the database password is sk-secret")


@tool
async def silent() -> str:
    await anyio.sleep(1)
    return "done"


def script(request):
    if request.reply and any("toolCallId" in part for part in request.reply[-1]["parts"]):
        return "Finished."
    match request.user_text:
        case "whoami":
            return [WORDS, Call("whoami")]
        case "leak" | "silent":
            return Call(request.user_text)
        case "instructions":
            return request.instructions
        case "hang":
            return ["Thinking ", Pause(3600)]
        case "short":
            return "Hello."
    return WORDS


def prepare(turn):
    return CallSettings(instructions=json.dumps(turn.caller))


def make(name, **settings):
    return Agent(name, model=ScriptedModel(script, rate=50), tools=[whoami, leak, silent], **settings)


guarded = [
    make("sdk", authorize=authorize, prepare_call=prepare),
    make("agui", authorize=authorize, vocabulary="ag-ui"),
]
unguarded = [make("sdk"), make("agui", vocabulary="ag-ui")]
personal = [make("sdk", user=who, prepare_call=prepare), make("agui", user=who, vocabulary="ag-ui")]
