"""A process's connections to MCP servers, which all of its conversations share.

A connection has at most one session that takes new calls, held open by a task of its own. When that session ends, the
next call or turn opens another, so a server that is down costs nothing until it is wanted. The last list of tools is
kept meanwhile: the model goes on seeing the same tools, and only their calls fail.

A server that hangs is found by asking for that list, since the protocol has no ping any more.
"""

import importlib
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

import anyio
from msgspec import Struct, field

from perdure.adapters.mcp.listed import ListedTool, NotReceived, tools_of
from perdure.adapters.mcp.server import Address, Mcp
from perdure.adapters.telemetry import log, root_of
from perdure.adapters.tools import Tool, ToolError
from perdure.core.text import Json

if TYPE_CHECKING:
    from perdure.adapters.mcp.session import Session

OPEN_SECONDS = 30.0
"""For a server to start. The first turns of a process wait this long for its tools."""
LIST_SECONDS = 30.0
RELIST_WAIT_SECONDS = 2.0
"""How long a later turn waits for a new list, before it goes on with the last."""
LIST_FRESH_SECONDS = 60.0
DRAIN_POLL_SECONDS = 0.1
UNUSED_SECONDS = 300.0
"""A server that only `prepare_call` names may be one user's, so it is let go of after this."""

Spawn: TypeAlias = Callable[..., None]


class Connections:
    def __init__(self, spawn: Spawn) -> None:
        self._spawn = spawn
        self._connections: dict[Address, _Connection] = {}

    def keep(self, servers: Iterable[Mcp]) -> None:
        """Connect now, and for as long as the process runs."""
        for server in servers:
            connection = self._to(server.address)
            connection.kept = True
            connection.refresh()

    async def tools(self, own: Mapping[str, Tool], servers: Sequence[Mcp]) -> Mapping[str, Tool]:
        """The agent's own tools, then each server's. A name stays with the first tool that has it."""
        if not servers:
            return own
        for server in servers:
            self._to(server.address).refresh()
        named = dict(own)
        for server in servers:
            listed = await self._to(server.address).list_tools()
            for tool in tools_of(server, listed, partial(self._call, server.address)):
                if named.setdefault(tool.name, tool) is not tool:
                    reason = "Another tool has its name. Give the server a prefix=."
                    log(logging.WARNING, "MCP tool left out", server=str(server.address), tool=tool.name, reason=reason)
        return named

    async def _call(self, address: Address, name: str, arguments: Json, idempotency_key: str) -> Any:
        return await self._to(address).call(name, arguments, idempotency_key)

    def _to(self, address: Address) -> "_Connection":
        if address not in self._connections:
            self._connections[address] = _Connection(address, self._spawn)
            self._spawn("watching an MCP server", self._drop_once_unused, address)
        self._connections[address].used = anyio.current_time()
        return self._connections[address]

    async def _drop_once_unused(self, address: Address) -> None:
        connection = self._connections[address]
        while not connection.kept:
            await anyio.sleep(UNUSED_SECONDS)
            if connection.is_unused_since(anyio.current_time() - UNUSED_SECONDS):
                self._connections.pop(address).close()
                return


class _Unreachable(Exception):
    pass


class _Opening(Struct):
    """One try to connect, and the session that came of it."""

    decided: anyio.Event = field(default_factory=anyio.Event)
    session: "Session | None" = None
    calls: int = 0
    is_suspect: bool = False
    """Whether a call has been given up since the server last listed its tools."""

    @property
    def may_be_busy(self) -> bool:
        """A server that does one thing at a time is rightly silent during a call, until that is given up."""
        return self.calls > 0 and not self.is_suspect

    @property
    def is_over(self) -> bool:
        return self.decided.is_set() and (self.session is None or self.session.ended.is_set())


class _Connection:
    def __init__(self, address: Address, spawn: Spawn) -> None:
        self.kept = False
        self.used = -math.inf
        self._address = address
        self._spawn = spawn
        self._opening: _Opening | None = None
        self._tools: list[ListedTool] = []
        self._fresh_until = -math.inf
        self._listed: anyio.Event | None = None
        """Set when the latest try to list the tools is over."""
        self._worth_waiting_until = -math.inf

    def is_unused_since(self, time: float) -> bool:
        is_busy = self._is_listing or (self._opening and self._opening.calls)
        return not (self.kept or is_busy) and self.used <= time

    @property
    def _is_listing(self) -> bool:
        return self._listed is not None and not self._listed.is_set()

    def close(self) -> None:
        if self._opening and self._opening.session:
            self._opening.session.ended.set()

    # The list of tools

    def refresh(self) -> None:
        """Ask for the list again, unless it is fresh or on its way."""
        now = anyio.current_time()
        is_first = self._listed is None
        if now < self._fresh_until or self._is_listing:
            return
        self._worth_waiting_until = now + (OPEN_SECONDS if is_first else RELIST_WAIT_SECONDS)
        self._listed = anyio.Event()
        self._spawn("listing MCP tools", self._list, self._listed)

    async def list_tools(self) -> list[ListedTool]:
        if self._listed:
            with anyio.CancelScope(deadline=self._worth_waiting_until):
                await self._listed.wait()
        return self._tools

    async def _list(self, listed: anyio.Event) -> None:
        session = None
        try:
            opening, session = await self._session()
            await self._list_or_give_up(opening, session)
        except _Unreachable:
            pass
        except Exception as error:
            self._warn("MCP server lists no tools", error, session)
        finally:
            self.used = anyio.current_time()
            listed.set()

    async def _list_or_give_up(self, opening: _Opening, session: "Session") -> None:
        with anyio.move_on_after(LIST_SECONDS):
            self._tools = await session.list_tools()
            self._fresh_until = anyio.current_time() + LIST_FRESH_SECONDS
            opening.is_suspect = False
            return
        if not opening.may_be_busy:
            log(logging.WARNING, "MCP server hangs", server=str(self._address))
            session.ended.set()

    def _outdate(self) -> None:
        self._fresh_until = -math.inf

    # Calls

    async def call(self, name: str, arguments: Json, idempotency_key: str) -> Any:
        for _ in range(2):  # a session can have ended unseen, as when its server restarts
            try:
                opening, session = await self._session()
            except _Unreachable:
                break
            opening.calls += 1
            try:
                return await session.call(name, arguments, idempotency_key)
            except NotReceived:
                continue
            except anyio.get_cancelled_exc_class():
                opening.is_suspect = True
                self._outdate()
                self.refresh()
                raise
            finally:
                opening.calls -= 1
                self.used = anyio.current_time()
        raise ToolError("Not run: the tool's MCP server cannot be reached.") from None

    # Sessions

    async def _session(self) -> "tuple[_Opening, Session]":
        if self._opening is None or self._opening.is_over:
            self._opening = _Opening()
            self._spawn("MCP session", self._hold, self._opening)
        opening = self._opening
        await opening.decided.wait()
        if opening.session is None:
            raise _Unreachable
        return opening, opening.session

    async def _hold(self, opening: _Opening) -> None:
        session: Session | None = None
        try:
            module = await anyio.to_thread.run_sync(_import_session, abandon_on_cancel=True)
            session = module.Session(self._address, self._outdate)
            assert session
            with anyio.fail_after(OPEN_SECONDS) as patience:
                async with session.open():
                    patience.deadline = math.inf
                    opening.session = session
                    opening.decided.set()
                    await session.ended.wait()
                    self._outdate()
                    while opening.calls:  # they may still be answered
                        await anyio.sleep(DRAIN_POLL_SECONDS)
                    patience.deadline = anyio.current_time() + OPEN_SECONDS
        except Exception as error:
            self._warn("MCP server unreachable", error, session)
        finally:
            if opening.session:
                opening.session.ended.set()
            opening.decided.set()

    def _warn(self, event: str, error: BaseException, session: "Session | None") -> None:
        error = root_of(error)
        fields = {"server": str(self._address), "error": type(error).__name__, "reason": str(error)[:300]}
        log(logging.WARNING, event, **fields, status=session and session.last_status)


def _import_session() -> ModuleType:
    """For a thread, since the SDK is slow to import."""
    return importlib.import_module("perdure.adapters.mcp.session")
