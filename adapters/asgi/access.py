"""Who may reach the server: the `Host` and `Origin` checks, and `authorize`."""

import ipaddress
import logging
from collections.abc import Collection
from typing import Any
from urllib.parse import urlsplit

from attrs import frozen
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

from perdure.adapters.chat import stored_form
from perdure.adapters.hooks import Access, Hook, call_hook
from perdure.adapters.telemetry import log, log_exception

_PROXIED = ("forwarded", "x-forwarded-for", "x-real-ip")
_UNCHECKED = "The server could not check this request."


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


@frozen
class Guard:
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
            if not self.open and not self._is_local(access.request):
                raise HTTPException(403, "With no authorize hook only this machine is served. Add one, or use --open.")
            return None
        try:
            caller = await call_hook(authorize, access)
            allowed = bool(caller)
        except HTTPException:
            raise
        except Exception as error:
            log_exception("authorize failed", error, agent=access.agent, conversation=access.conversation)
            raise HTTPException(500, _UNCHECKED) from None
        if not allowed:
            raise HTTPException(403, "You are not allowed to use this conversation.")
        try:
            return stored_form(caller, "identity that authorize returns")
        except (TypeError, ValueError) as error:
            log(logging.ERROR, "authorize failed", agent=access.agent, reason=str(error))
            raise HTTPException(500, _UNCHECKED) from None

    def _is_local(self, connection: HTTPConnection) -> bool:
        peer = connection.client.host if connection.client else None
        proxied = any(header in connection.headers for header in _PROXIED)
        return is_loopback(peer) and is_loopback(_hostname(f"//{connection.headers.get('host', '')}")) and not proxied
