"""A TCP connection whose writes never wait, and never interleave or tear when a task is cancelled.

`write` is a plain function, so a group commit can write to thousands of viewers without waking a task for each. It
sends what the kernel takes at once, which is nearly always everything. The rest joins a queue, the *backlog*, and one
task sends that in order and ends when it is empty. The queue has no limit of its own: the caller is told its size, and
decides when a peer is too slow.

A link that fails or is aborted is *broken*. It drops its backlog, ignores writes, and reads as if the peer had closed.
It is also a trio stream, so that trio-websocket's own frames go through the same queue.
"""

import socket
from collections import deque
from contextlib import suppress

import trio

LINGER_SECONDS = 2.0
PAUSE_ABOVE_BYTES = 2**16


class Link(trio.abc.Stream):
    def __init__(self, stream: trio.SocketStream, nursery: trio.Nursery) -> None:
        self._stream = stream
        self._nursery = nursery
        # Trio's own socket sends only from a task. This one shares its descriptor, and is detached before it closes.
        self.socket = socket.socket(fileno=stream.socket.fileno())
        self.socket.setblocking(False)
        self._unsent: deque[memoryview] = deque()
        self._flushed: trio.Event | None = None
        """Exists while the task that sends the backlog runs, and is set when it ends."""
        self.backlog = 0
        self.broken = False
        self.unread = b""
        """Bytes to give the next reader first."""

    def write(self, data: bytes) -> int:
        """Send now what the kernel takes, and the rest in order. Returns the backlog."""
        if self.broken:
            return 0
        sent = 0 if self._unsent else self._send(data)
        if sent < len(data) and not self.broken:
            self._unsent.append(memoryview(data)[sent:])
            self.backlog += len(data) - sent
            if self._flushed is None:
                self._flushed = trio.Event()
                self._nursery.start_soon(self._flush)
        return self.backlog

    def _send(self, data: bytes | memoryview) -> int:
        """How many bytes the kernel took."""
        try:
            return self.socket.send(data)
        except BlockingIOError:
            return 0
        except OSError:
            self.abort()
            return 0

    async def _flush(self) -> None:
        with suppress(trio.ClosedResourceError):
            while self._unsent:
                await trio.lowlevel.wait_writable(self._stream.socket)
                self._send_backlog()
        assert self._flushed is not None
        self._flushed.set()
        self._flushed = None

    def _send_backlog(self) -> None:
        """Send until the backlog is empty or the kernel takes no more."""
        while self._unsent:
            sent = self._send(self._unsent[0])
            if not sent:
                return
            self.backlog -= sent
            rest = self._unsent.popleft()[sent:]
            if rest:
                self._unsent.appendleft(rest)

    def abort(self) -> None:
        if not self.broken:
            self.broken = True
            self.backlog = 0
            self._unsent.clear()
            self.socket.detach()
            self._stream.socket.close()

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        if self.write(bytes(data)) > PAUSE_ABOVE_BYTES:
            await self.wait_send_all_might_not_block()
        if self.broken:
            raise trio.BrokenResourceError

    async def wait_send_all_might_not_block(self) -> None:
        if self._flushed is not None:
            await self._flushed.wait()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if self.unread:
            data = self.unread
            self.unread = b""
            return data
        try:
            return bytes(await self._stream.receive_some(max_bytes))
        except (trio.BrokenResourceError, trio.ClosedResourceError):
            return b""

    async def aclose(self) -> None:
        """Close once the peer has had what was written.

        Closing with unread input makes the kernel send a reset, which can destroy output that the peer has not read
        yet. So this first reads until the peer closes.
        """
        try:
            with trio.move_on_after(LINGER_SECONDS), suppress(OSError, trio.BusyResourceError):
                await self.wait_send_all_might_not_block()
                if not self.broken:
                    self.socket.shutdown(socket.SHUT_WR)
                    while await self.receive_some():
                        pass
        finally:
            self.abort()
