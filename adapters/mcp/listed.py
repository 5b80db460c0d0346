"""Makes a `Tool` of each tool that a server lists, on the terms that the app has set."""

import hashlib
import logging
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias

from msgspec import Struct

from perdure.adapters.mcp.server import Mcp
from perdure.adapters.telemetry import log
from perdure.adapters.tools import OutcomeUnknown, Tool, ToolContext, ToolError
from perdure.core.text import Json

MAX_NAME_LENGTH = 64

CallTool: TypeAlias = Callable[[str, Json, str], Awaitable[Any]]
"""Calls a tool by the server's name for it, with its arguments and its idempotency key."""


class NotReceived(Exception):
    """The session has ended, and the server did not take the call. It is safe to send on a new one."""


class AnswerLost(Exception):
    """The server may have received the call."""


class ListedTool(Struct, frozen=True):
    """One tool, as a server lists it."""

    name: str
    description: str
    parameters: Json
    hints_idempotent: bool


def tools_of(server: Mcp, listed: Sequence[ListedTool], call: CallTool) -> list[Tool]:
    names = {tool.name for tool in listed}
    gated = server.needs_approval if isinstance(server.needs_approval, frozenset) else frozenset()
    missing = (gated | server.idempotent | (server.tools or set())) - names
    if missing and listed:
        log(logging.WARNING, "MCP server lacks tools", server=str(server.address), tools=sorted(missing))
    # A name that is misspelt, or a tool that the server has renamed, must not let a call through unapproved.
    gates_all = not gated <= names
    exposed = [tool for tool in listed if server.tools is None or tool.name in server.tools]
    return [_tool(server, tool, call, gates_all=gates_all) for tool in exposed]


def _tool(server: Mcp, tool: ListedTool, call: CallTool, *, gates_all: bool) -> Tool:
    idempotent = tool.name in server.idempotent or (server.trust_hints and tool.hints_idempotent)

    async def run(_perdure_context: ToolContext, **arguments: Any) -> Any:
        try:
            return await call(tool.name, arguments, _perdure_context.idempotency_key)
        except AnswerLost as lost:
            raise (ToolError if idempotent else OutcomeUnknown)(str(lost)) from None

    return Tool(
        run,
        name=_name_for_models(server.prefix + tool.name),
        description=tool.description,
        parameters=tool.parameters,
        idempotent=idempotent,
        timeout=server.timeout,
        needs_approval=gates_all or _gate(server, tool.name),
    )


def _gate(server: Mcp, name: str) -> bool | Callable[..., Any]:
    gate = server.needs_approval
    if isinstance(gate, bool):
        return gate
    if isinstance(gate, frozenset):
        return name in gate
    return lambda **arguments: gate(name, arguments)


def _name_for_models(name: str) -> str:
    """MCP allows names that providers refuse: longer ones, and ones with a dot."""
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if 0 < len(plain) <= MAX_NAME_LENGTH:
        return plain
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return plain[: MAX_NAME_LENGTH - len(digest)] + digest
