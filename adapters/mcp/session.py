"""One connection to a server, on the official SDK, and what each way of failing says about a call.

A call that fails was either surely not run, or its answer is lost. It is surely not run only on evidence: no connection
was made, or the server itself refused it. Everything else counts as lost.
"""

import base64
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from typing import Any

import anyio
import httpx2
from mcp import Client, StdioServerParameters, types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from perdure.adapters.json_schema import JsonSchema
from perdure.adapters.mcp.listed import AnswerLost, ListedTool, NotReceived
from perdure.adapters.mcp.server import Address, Http, Stdio
from perdure.adapters.telemetry import log
from perdure.adapters.tools import ToolError, show_progress
from perdure.core.model import File
from perdure.core.policy import MAX_MESSAGE_BYTES
from perdure.core.text import Json, dumps

CONNECT_SECONDS = 10.0
IDEMPOTENCY_KEY = "perdure/idempotencyKey"

_MADE_UP_BY_THE_SDK = (types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT, types.PARSE_ERROR, types.INVALID_REQUEST)
"""The SDK gives these codes to answers that it could not read, so they may not be the server's word."""
_statuses: ContextVar[list[int]] = ContextVar("statuses")
"""The HTTP statuses that a call has had. The SDK reports a 401 and a 502 alike, but sends in its caller's context."""


class Session:
    def __init__(self, address: Address, on_change: Callable[[], None]) -> None:
        self.ended = anyio.Event()
        """Set once no new call should be sent here."""
        self.last_status: int | None = None
        """Over HTTP, for the log."""
        self._address = address
        self._on_change = on_change
        self._client = Client(
            self._http(address) if isinstance(address, Http) else self._stdio(address),
            message_handler=self._hear,
            cache=None,
            validate_tool_results=False,  # by then the call has had its effect, so it must not become a failure
        )

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        async with self._client:
            yield

    # Transports

    @asynccontextmanager
    async def _http(self, address: Http) -> AsyncIterator[Any]:
        http = httpx2.AsyncClient(
            headers=address.headers,
            auth=address.auth,
            timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),  # a slow answer is for the tool's timeout to judge
            limits=httpx2.Limits(max_connections=None),
            event_hooks={"response": [self._note_status]},
        )
        transport = streamable_http_client(
            address.url, http_client=http, max_sse_event_size=MAX_MESSAGE_BYTES, keep_open_on_network_error=True
        )
        async with http, transport as streams:
            yield streams

    @asynccontextmanager
    async def _stdio(self, address: Stdio) -> AsyncIterator[Any]:
        """The SDK does not say when the process has ended, so its messages are passed along here, to see the last."""
        program, *arguments = address.command
        process = StdioServerParameters(command=program, args=arguments, env=dict(address.env), cwd=address.cwd)
        passing, passed = anyio.create_memory_object_stream[Any]()

        async def pass_along() -> None:
            with passing, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in incoming:
                    await passing.send(message)
            self.ended.set()

        with passing, passed:
            async with stdio_client(process) as (incoming, outgoing), anyio.create_task_group() as tasks:
                tasks.start_soon(pass_along)
                yield passed, outgoing
                tasks.cancel_scope.cancel()

    async def _note_status(self, response: httpx2.Response) -> None:
        if response.request.method == "POST":
            _statuses.get([]).append(response.status_code)
            self.last_status = response.status_code

    async def _hear(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._on_change()

    # Listing

    async def list_tools(self) -> list[ListedTool]:
        try:
            page = await self._client.list_tools()
            tools = list(page.tools)
            while page.next_cursor:
                page = await self._client.list_tools(cursor=page.next_cursor)
                tools += page.tools
        except MCPError:
            self._distrust()
            raise
        return [_as_listed(tool) for tool in tools if self._has_valid_schema(tool)]

    def _has_valid_schema(self, tool: types.Tool) -> bool:
        """A provider would refuse every request that held a bad one."""
        try:
            JsonSchema(tool.input_schema).checked()
        except ValueError as error:
            log(logging.WARNING, "MCP tool left out", server=str(self._address), tool=tool.name, reason=str(error))
            return False
        return True

    # Calling

    async def call(self, name: str, arguments: Json, idempotency_key: str) -> Any:
        """The tool's output. Raises `ToolError`, `NotReceived` or `AnswerLost`."""
        statuses: list[int] = []
        _statuses.set(statuses)
        progress = _Progress()
        meta: Any = {IDEMPOTENCY_KEY: idempotency_key}
        try:
            result = await self._client.call_tool(name, arguments, progress_callback=progress.note, meta=meta)
        except MCPError as error:
            raise self._meaning(error, statuses[-1] if statuses else None) from None
        except Exception as error:
            raise AnswerLost(f"The MCP server's answer could not be read ({type(error).__name__}).") from None
        finally:
            progress.end()
        if result.is_error:
            texts = [block.text for block in result.content if isinstance(block, types.TextContent)]
            raise ToolError("\n".join(texts) or dumps(result.structured_content or "The tool failed.").decode())
        return _output(result)

    def _meaning(self, error: MCPError, status: int | None) -> Exception:
        if isinstance(error, SessionNotFoundError) or _never_connected(error, status):
            self.ended.set()
            return NotReceived()
        was_cut = isinstance(error, ConnectionClosedError)  # any status is then an earlier try's, as before a login
        if status is not None and 400 <= status < 500 and not was_cut:
            if error.code != types.INVALID_PARAMS:
                self._distrust()
            said = "" if error.code == types.INTERNAL_ERROR else f" {error.message}"
            return ToolError(f"Not run: the MCP server refused the call with HTTP {status}.{said}")
        reached_the_server = status == 200 or isinstance(self._address, Stdio)
        if reached_the_server and error.code not in _MADE_UP_BY_THE_SDK:
            return ToolError(error.message)
        self._distrust()
        return AnswerLost("The MCP server gave no answer." + (f" HTTP {status}." if status not in (None, 200) else ""))

    def _distrust(self) -> None:
        """A server behind HTTP may have restarted, and not every one says that it has forgotten the session."""
        if isinstance(self._address, Http):
            self.ended.set()


def _never_connected(error: MCPError, status: int | None) -> bool:
    """With a status, the failure to connect came later, in trying to resume the answer."""
    could_not_connect = isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
    return status is None and isinstance(error, ConnectionClosedError) and could_not_connect


class _Progress:
    """Shows the latest report. Those that come while one is being stored replace each other."""

    def __init__(self) -> None:
        self._show = show_progress.get(None)
        self._latest: Json | None = None
        self._showing = False

    async def note(self, progress: float, total: float | None, message: str | None) -> None:
        self._latest = {"progress": progress, "total": total, "message": message}
        if self._showing:
            return
        self._showing = True
        while self._latest and self._show:
            report = self._latest
            self._latest = None
            await self._show(report)
        self._showing = False

    def end(self) -> None:
        self._show = None


def _as_listed(tool: types.Tool) -> ListedTool:
    hints = tool.annotations or types.ToolAnnotations()
    return ListedTool(
        name=tool.name,
        description=tool.description or tool.title or "",
        parameters=tool.input_schema,
        hints_idempotent=bool(hints.read_only_hint or hints.idempotent_hint),
    )


def _output(result: types.CallToolResult) -> Any:
    """Structured content repeats the content, an image's base64 too, so it is used only where there is no other."""
    if not result.content:
        return result.structured_content
    pieces = [_piece(block) for block in result.content]
    return pieces[0] if len(pieces) == 1 else pieces


def _piece(block: types.ContentBlock) -> Any:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent() | types.AudioContent():
            return _file(block.data, block.mime_type)
        case types.EmbeddedResource(resource=types.BlobResourceContents() as blob):
            return _file(blob.blob, blob.mime_type or "application/octet-stream", blob.uri.rpartition("/")[2])
        case types.EmbeddedResource(resource=types.TextResourceContents() as text):
            return {"uri": text.uri, "text": text.text}
        case _:
            return block.model_dump(mode="json", by_alias=True, exclude_none=True)


def _file(encoded: str, media_type: str, name: str | None = None) -> Any:
    try:
        return File(base64.b64decode(encoded), media_type, name)
    except ValueError:
        return "[The tool returned a file that could not be read.]"
