"""Who runs a call, and on what terms: the server, a client, or a producer once a person has approved it.

The terms are stored when a call is planned. A deploy may change the tool before the call has a result, and the call
then runs only if the new tool still meets them.
"""

from collections.abc import Collection

from attrs import frozen
from msgspec.structs import replace

from perdure.core.codecs.draft import is_settled, tool_name
from perdure.core.commands import RunTool
from perdure.core.state.records import Call, Submitted
from perdure.core.state.turn import Turn
from perdure.core.text import Json, dumps, mend
from perdure.core.wire.checks import BadRequest, json_object

ANY_TAB = "perdureAnyTab"
"""The key, in the provider metadata of a producer's call, that marks it as a question which any tab may answer."""


@frozen(kw_only=True)
class ToolTerms:
    """What one of the agent's tools says to one call."""

    client: bool = False
    idempotent: bool = False
    reconcilable: bool = False
    has_effect: bool = False
    needs_approval: bool = False
    wait_timeout: float | None = None
    invalid: str = ""
    """Why it does not take these arguments."""


def assign(call: Call, tool: ToolTerms | None, tools: Collection[str], turn: Submitted) -> Call:
    """A model's call with its terms. `tool` is None if none of the agent's `tools` has its name."""
    if tool and tool.invalid:
        return replace(call, invalid=tool.invalid)
    if tool:
        return replace(
            call,
            runner="client" if tool.client else "server",
            approval="needed" if tool.needs_approval else "",
            idempotent=tool.idempotent,
            reconcilable=tool.reconcilable,
            has_effect=tool.has_effect,
            wait_timeout=tool.wait_timeout,
        )
    client_tools = [given["name"] for given in turn.client_tools]
    if call.name not in client_tools:
        known = ", ".join([*tools, *client_tools]) or "none"
        return replace(call, invalid=f"There is no tool named {mend(call.name)[:64]!r}. The tools are: {known}.")
    try:
        json_object(call.arguments)
    except BadRequest as error:
        return replace(call, invalid=str(error))
    return replace(call, runner="client")


def objection(run: RunTool, tool: ToolTerms | None) -> str | None:
    """Why today's tool must not be given a call that another process planned, if it must not."""
    name = run.call.name
    if tool is None or tool.client:
        return f"Not run: the tool {name!r} is no longer available."
    if tool.invalid:
        return f"Not run: the tool {name!r} has changed. {tool.invalid}"
    if run.reconcile:
        return None if tool.reconcilable else f"The tool {name!r} can no longer look for its result."
    if run.started_before:
        return None if tool.idempotent else f"The tool {name!r} is no longer idempotent."
    if run.call.idempotent and not tool.idempotent:  # or a run that is cut would be repeated, by the stored terms
        return f"Not run: the tool {name!r} has changed. Call it again."
    if tool.needs_approval and not run.call.approval:
        return f"Not run: the tool {name!r} now needs approval. Call it again to ask for that."
    return None


def failure_is_the_outcome(run: RunTool, *, was_called: bool) -> bool:
    """Whether a run that raised shows that its call failed. If not, the call's outcome is unknown.

    A look for a result that fails says nothing of the call. Nor does a failure to start a call that has run before.
    """
    return not run.reconcile and (was_called or not run.started_before)


def left_to_a_person(turn: Turn) -> list[Call]:
    """The calls that a producer ended on, for a client to approve or run."""
    if not turn.reply.unsettled:
        return []
    calls = []
    for part in _parts_after_last_text(turn):
        if "toolCallId" not in part or is_settled(part) or part.get("providerExecuted"):
            continue
        call = Call(part["toolCallId"], tool_name(part), dumps(part.get("input")).decode())
        if part["state"] == "approval-requested":
            calls.append(replace(call, runner="producer", approval=str(part["approval"]["id"])))
        elif part["state"] == "input-available":
            calls.append(replace(call, runner="client", idempotent=_is_for_any_tab(part)))
    return calls


def _is_for_any_tab(part: Json) -> bool:
    data = part.get("callProviderMetadata")
    return isinstance(data, dict) and ANY_TAB in data


def _parts_after_last_text(turn: Turn) -> list[Json]:
    parts = turn.reply.draft().partial().parts
    texts = [at for at, part in enumerate(parts) if part["type"] == "text" and part["text"].strip()]
    return parts[texts[-1] + 1 :] if texts else parts
