"""Drives every libcurl transfer of an event loop.

A token has to wait for the next commit anyway, so it may as well wait in the kernel. The pump therefore keeps its
sockets in two sets. An *eager* socket is served as soon as it is ready: it is connecting, or has yet to bring its first
output. The *patient* ones are read together, in a *sweep*, and then left to rest for as long as the committer would
rest with that many streams. If a rest ends and nothing has come, the next token starts a sweep at once.

The patient sockets are dealt into a few *shifts*. With many streams, each sweep reads only one shift, and the shifts
take turns. A sweep and its commit then hold up the event loop only briefly, so a turn that begins does not wait long.

The pump is idle while there are no transfers. Connections stay open between them, and all models share them.
"""

import itertools
import math
import selectors
from time import monotonic
from typing import Protocol

import pycurl
from anyio.lowlevel import RunVar

from perdure.adapters.models.http.waker import Waker, waker
from perdure.adapters.models.pacing import REST_PER_STREAM, Sweeps, rest_for
from perdure.adapters.telemetry import log_exception

MAX_KEPT_CONNECTIONS = 4096
"""It limits reuse, and not how many streams run at once."""
KEEP_SECONDS = 30
"""A connection that has been idle for longer is not used again."""
SHIFTS = 4
MANY_STREAMS = 120
MAX_ROUND = 0.064
"""Seconds in which every shift has its turn."""

_EVENTS = {
    pycurl.POLL_IN: selectors.EVENT_READ,
    pycurl.POLL_OUT: selectors.EVENT_WRITE,
    pycurl.POLL_INOUT: selectors.EVENT_READ | selectors.EVENT_WRITE,
}


class Receiver(Protocol):
    can_wait: bool

    def deliver(self) -> None: ...

    def end(self, code: int) -> None:
        """`code` is libcurl's, and 0 for a response that came whole."""


class Pump:
    def __init__(self) -> None:
        self.news: list[Receiver] = []
        """Each receiver adds itself when it has bytes to deliver."""
        self._receivers: dict[pycurl.Curl, Receiver] = {}
        self._eager = selectors.DefaultSelector()
        self._shifts = [selectors.DefaultSelector() for _ in range(SHIFTS)]
        self._shifts_to_fill = itertools.cycle(self._shifts)
        self._shifts_to_read = itertools.cycle(self._shifts)
        self._selector_of: dict[int, selectors.BaseSelector] = {}
        self._timer = math.inf
        """When libcurl wants to be called, even if no socket is ready."""
        self._rest_ends = 0.0
        """Infinite once a rest has ended with nothing to read. The eager selector then watches the shifts."""
        self._waker: Waker | None = None
        self._retired = False
        self._doubts_until = 0.0
        self._sweeps = Sweeps.current()
        self._multi = pycurl.CurlMulti()
        self._multi.setopt(pycurl.M_SOCKETFUNCTION, self._set_interest)
        self._multi.setopt(pycurl.M_TIMERFUNCTION, self._set_timer)
        self._multi.setopt(pycurl.M_MAXCONNECTS, MAX_KEPT_CONNECTIONS)

    @staticmethod
    def current() -> "Pump":
        pump = _pump.get(None)
        if pump is None or pump._retired:
            pump = Pump()
            _pump.set(pump)
        return pump

    @staticmethod
    def retire() -> None:
        """Close this loop's connections once its running transfers have ended. A later one gets a new pump."""
        pump = _pump.get(None)
        if pump and not pump._retired:
            pump._retired = True
            pump._reschedule()

    def add(self, curl: pycurl.Curl, receiver: Receiver) -> None:
        has_doubts = monotonic() < self._doubts_until
        curl.setopt(pycurl.FRESH_CONNECT, has_doubts)
        curl.setopt(pycurl.FORBID_REUSE, has_doubts)
        curl.setopt(pycurl.MAXAGE_CONN, KEEP_SECONDS)
        self._multi.add_handle(curl)
        self._receivers[curl] = receiver
        self._ring()
        self._reschedule()

    def doubt_kept_connections(self) -> None:
        """One was dead, and others may be. Each would cost a turn an attempt, so none is used until all are too old."""
        self._doubts_until = monotonic() + KEEP_SECONDS

    def resume(self, curl: pycurl.Curl) -> None:
        curl.pause(pycurl.PAUSE_CONT)
        self._ring()
        self._reschedule()

    def remove(self, curl: pycurl.Curl) -> None:
        """Hangs up if the response has not ended."""
        if self._receivers.pop(curl, None):
            self._multi.remove_handle(curl)
            self._reschedule()

    def _reschedule(self) -> None:
        """Everything that may change the transfers or the deadlines ends with this."""
        if self._receivers:
            self._waker = self._waker or waker(self._eager.fileno(), self._wake)
            self._waker.call_by(min(self._timer, self._rest_ends))
            return
        if self._waker:
            self._waker.stop()
            self._waker = None
        if self._retired:
            self._close()

    def _wake(self) -> None:
        try:
            self._serve()
        except Exception as error:
            log_exception("reading providers failed", error)
            self._retired = True
            for curl in list(self._receivers):
                self._end(curl, pycurl.E_ABORTED_BY_CALLBACK)
        self._reschedule()

    def _serve(self) -> None:
        for key, events in self._eager.select(0):
            if key.fileobj in self._shifts:
                self._stop_watching_shifts()
            else:
                self._serve_eager(key.fd, events)
        now = monotonic()
        if now >= self._timer:
            self._ring()
        if now >= self._rest_ends:
            self._sweep(now)

    def _serve_eager(self, socket: int, events: int) -> None:
        self._multi.socket_action(socket, events)
        served = self._deliver()
        # libcurl does not say whose socket this is, but if only one transfer got bytes, it is that one's.
        is_flowing = len(served) == 1 and served[0].can_wait
        if is_flowing and self._selector_of.get(socket) is self._eager:
            shift = next(self._shifts_to_fill)
            shift.register(socket, self._eager.unregister(socket).events)
            self._selector_of[socket] = shift

    def _sweep(self, now: float) -> None:
        patient = sum(len(shift.get_map()) for shift in self._shifts)
        if patient >= MANY_STREAMS:
            streams = SHIFTS * self._read(next(self._shifts_to_read))
            self._rest_ends = now + min(MAX_ROUND, REST_PER_STREAM * patient) / SHIFTS
        else:
            streams = sum(map(self._read, self._shifts))
            self._rest_ends = now + rest_for(streams)
            if not streams:
                self._watch_shifts()
        if streams:
            self._deliver()
            self._sweeps.announce(streams)

    def _read(self, shift: selectors.BaseSelector) -> int:
        """Returns how many of its sockets were ready."""
        ready = shift.select(0)
        act = self._multi.socket_action
        for key, events in ready:
            act(key.fd, events)
        return len(ready)

    def _watch_shifts(self) -> None:
        self._rest_ends = math.inf
        for shift in self._shifts:
            self._eager.register(shift, selectors.EVENT_READ)

    def _stop_watching_shifts(self) -> None:
        if self._rest_ends == math.inf:
            self._rest_ends = 0.0
            for shift in self._shifts:
                self._eager.unregister(shift)

    def _ring(self) -> None:
        self._timer = math.inf
        self._multi.socket_action(pycurl.SOCKET_TIMEOUT, 0)
        self._deliver()

    def _deliver(self) -> list[Receiver]:
        """Hand on the bytes that have come, and then the ends. Returns those who got bytes."""
        news = self.news
        self.news = []
        for receiver in news:
            receiver.deliver()
        _, whole, failed = self._multi.info_read()
        for curl in whole:
            self._end(curl, 0)
        for curl, code, _ in failed:
            self._end(curl, code)
        return news

    def _end(self, curl: pycurl.Curl, code: int) -> None:
        receiver = self._receivers.pop(curl)
        self._multi.remove_handle(curl)
        receiver.end(code)

    def _close(self) -> None:
        self._multi.close()
        self._eager.close()
        for shift in self._shifts:
            shift.close()

    # What libcurl calls

    def _set_interest(self, wanted: int, socket: int, _multi: object, _data: object) -> None:
        selector = self._selector_of.pop(socket, None)
        if selector is not None:
            selector.unregister(socket)
        if wanted in _EVENTS:
            self._eager.register(socket, _EVENTS[wanted])
            self._selector_of[socket] = self._eager

    def _set_timer(self, milliseconds: int) -> None:
        self._timer = math.inf if milliseconds < 0 else monotonic() + milliseconds / 1000


_pump: RunVar[Pump] = RunVar("pump")
