"""Makes a cut response look cut to a proxy that speaks HTTP/1.0, as nginx does by default.

Such a body ends where the connection does, so half a reply would pass for a whole one. With `SO_LINGER` at 0 the kernel
ends the connection with a reset, also when the process is killed, and nginx then breaks its own response.
"""

import socket
import struct
from contextlib import suppress
from typing import Any

from starlette.types import Receive, Scope

SOCKET = "perdure.socket"
"""An ASGI extension: the connection's socket."""


class ResetUnlessWhole:
    def __init__(self, scope: Scope, receive: Receive) -> None:
        self._socket = _socket_of(scope, receive) if scope.get("http_version") == "1.0" else None
        self._reset_on_close(True)

    def call_off(self) -> None:
        """Call this before the body's end: a reset would discard what the peer has yet to read."""
        self._reset_on_close(False)

    def _reset_on_close(self, wanted: bool) -> None:
        if self._socket is not None:
            with suppress(OSError):  # the peer is gone
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", wanted, 0))


def _socket_of(scope: Scope, receive: Receive) -> Any:
    """ASGI has no word for the socket. Uvicorn's is behind its `receive`, unless a middleware has wrapped that."""
    ours = (scope.get("extensions") or {}).get(SOCKET)
    exchange = getattr(receive, "__self__", None)
    transport = getattr(exchange, "transport", None)
    return ours or (transport.get_extra_info("socket") if transport else None)
