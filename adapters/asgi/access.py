"""Who may reach the server: the `Host` and `Origin` checks, and the hooks `user` and `authorize`."""

import ipaddress
import logging
from collections.abc import Collection
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

from perdure.adapters.chat import stored_form
from perdure.adapters.hooks import Access, Hook, call_hook
from perdure.adapters.telemetry import log, log_exception
from perdure.core.turn.admission import NOT_YOURS
from perdure.core.wire.details import check_owner

_PROXIED = ("forwarded", "x-forwarded-for", "x-real-ip")
_TEST_CLIENT = ("testclient", 50000)
"""The peer of Starlette's `TestClient`, which calls the app from within this process. No socket has such an address."""
_UNCHECKED = "The server could not check this request."


@lru_cache(maxsize=32)
def is_loopback(host: str | None) -> bool:
    if host == "localhost" or (host or "").endswith(".localhost"):
        return True
    try:
        address = ipaddress.ip_address(host or "")
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _hostname(url: str) -> str | None:
    try:
        return urlsplit(url).hostname
    except ValueError:
        return None


class Guard(Struct, frozen=True):
    origins: Collection[str]
    hosts: Collection[str] | None
    """Names that the server answers to besides loopback ones. None for any name."""
    open: bool
    """Whether agents with no `authorize` hook serve anyone who can connect."""

    def check(self, connection: HTTPConnection) -> None:
        """Keep other sites' pages out, also those that point their own name at this machine."""
        host = connection.headers.get("host", "")
        origin = connection.headers.get("origin")
        name = _hostname(f"//{host}")
        if self.hosts is not None and not is_loopback(name) and name not in self.hosts:
            raise HTTPException(403, f"The Host {host[:100]!r} is not allowed. Allow it with --allow-host or hosts=.")
        if origin is None or origin in self.origins or "*" in self.origins or origin.partition("://")[2] == host:
            return
        if not (is_loopback(name) and is_loopback(_hostname(origin))):
            raise HTTPException(403, f"The Origin {origin[:100]!r} is not allowed. Use --allow-origin or origins=.")

    async def identify(self, authorize: Hook[Access, Any] | None, access: Access) -> Any:
        """The caller's identity. With no hook there is none, and only this machine is served."""
        if authorize is None:
            if not self.open and not is_local(access.request):
                raise HTTPException(403, "With no authorize hook only this machine is served. Add one, or use --open.")
            return None
        caller = await _ask("authorize", authorize, access, agent=access.agent, conversation=access.conversation)
        if caller is None:
            raise HTTPException(403, NOT_YOURS if access.conversation else "You are not allowed to do this.")
        try:
            return stored_form(caller, "identity that authorize returns")
        except (TypeError, ValueError) as error:
            log(logging.ERROR, "authorize failed", agent=access.agent, reason=str(error))
            raise HTTPException(500, _UNCHECKED) from None


async def user_of(hook: Hook[HTTPConnection, str | None], connection: HTTPConnection, agent: str) -> str:
    user = await _ask("user", hook, connection, agent=agent)
    if user is None:
        raise HTTPException(401, "Log in first.")
    try:
        return check_owner(user)
    except (TypeError, ValueError):
        reason = f"It must return None or an id of 1 to 256 printable characters, and gave a {type(user).__name__}."
        log(logging.ERROR, "user failed", agent=agent, reason=reason)
        raise HTTPException(500, _UNCHECKED) from None


async def _ask(name: str, hook: Hook[Any, Any], argument: object, **where: str) -> Any:
    """What a hook returns, or None if that is false."""
    try:
        return await call_hook(hook, argument) or None
    except HTTPException:
        raise
    except Exception as error:
        log_exception(f"{name} failed", error, **where)
        raise HTTPException(500, _UNCHECKED) from None


def is_local(connection: HTTPConnection) -> bool:
    peer = connection.client.host if connection.client else None
    # With only `proxy_pass`, nginx adds no header and rewrites `Host`. But it speaks HTTP/1.0, as no browser does.
    proxied = connection.scope.get("http_version") == "1.0" or any(name in connection.headers for name in _PROXIED)
    over_loopback = is_loopback(peer) and is_loopback(_hostname(f"//{connection.headers.get('host', '')}"))
    return (over_loopback or connection.client == _TEST_CLIENT) and not proxied
