"""One WebSocket: the state that it is in, and what it has asked for."""

from collections import deque
from collections.abc import Sequence
from math import inf
from typing import TypeAlias

from msgspec import Struct

from perdure.core import inputs as i
from perdure.core.events import SocketOpened
from perdure.core.state.turn import Run
from perdure.core.viewers.copies import Copy
from perdure.core.viewers.tabs import Tab
from perdure.core.wire.cloudflare import Probe

REQUESTS_REMEMBERED = 64


class Idle(Struct, frozen=True):
    """It listens, and will get the next run live from its start."""


class Greeted(Struct, frozen=True):
    """It is expected to probe. If it has not by `until`, it is offered the run unasked."""

    until: float


class Probing(Struct, frozen=True):
    """Its probe has no answer yet."""

    probe: Probe
    remind_at: float


class Live(Struct, frozen=True):
    """It gets the current run's chunks as they come, in frames that begin with `head`."""

    head: bytes
    attached: bool
    """Whether it reads them as a stream of its own, rather than watching."""
    acked: bool = False
    """Whether it took an offer of this run. A tab ignores a second one."""


SocketState: TypeAlias = Idle | Greeted | Probing | Live


class Offer(Struct, frozen=True):
    request: str
    probed: bool


class Requests:
    """What a socket has sent, and still expects to hear of."""

    def __init__(self) -> None:
        self.unanswered: dict[str, i.Input] = {}
        """Its inputs that have no receipt yet."""
        self.own: set[str] = set()
        """Its requests that have not ended."""
        self.made: deque[str] = deque(maxlen=REQUESTS_REMEMBERED)
        """The names that its latest sends and answers give to a run, if they begin one."""
        self.last_answered: str | None = None
        """The id of its latest input that has a receipt."""
        self.lost: Sequence[str] | None = None
        """The requests that its last probe asked for, or None before its first. It reads no stream of those."""

    def send(self, input: i.Input) -> None:
        self.unanswered[input.id] = input
        if isinstance(input, i.Submit | i.Respond):
            self.made.append(input.request or input.id)
            if input.request:
                self.own.add(input.request)

    def answer(self, input_id: str) -> i.Input | None:
        if input_id in self.unanswered:
            self.last_answered = input_id
        return self.unanswered.pop(input_id, None)

    def end(self, request: str) -> None:
        self.own.discard(request)

    def probe(self, probe: Probe) -> None:
        self.lost = (self.lost or ()) if probe.id is None else probe.requests

    def reads(self, request: str) -> bool:
        """Whether it sent the request, and still reads the answer as a stream of its own."""
        return request in self.own and request not in (self.lost or ())

    @property
    def answers(self) -> list[i.Answer]:
        responses = [input for input in self.unanswered.values() if isinstance(input, i.Respond)]
        return [answer for response in responses for answer in response.answers]

    @property
    def clears(self) -> bool:
        return any(isinstance(input, i.Clear) for input in self.unanswered.values())

    def bear_on(self, probe: Probe) -> bool:
        """Whether a probe's answer must wait for the receipt of an input."""
        for input in self.unanswered.values():
            if isinstance(input, i.Respond) and not input.request:
                return True
            if isinstance(input, i.Submit | i.Respond) and input.request in probe.requests:
                return True
        return False


class Socket:
    def __init__(self, opened: SocketOpened, requests: Requests, tab: Tab, limit: int | None) -> None:
        self.viewer = opened.viewer
        self.caller = opened.caller
        self.vocabulary = opened.vocabulary
        self.requests = requests
        self.tab = tab
        self.copy = Copy(is_kept_by_client=opened.vocabulary is not None, limit=limit)
        self.state: SocketState = Idle()
        self.offer: Offer | None = None
        """An offer that it has not acked. This stands beside the state, as the next run may begin before the ack."""
        self.holds: Run | None = None
        """The resumed run whose earlier chunks it has, so that it needs only the rest."""
        self.acked_at = -inf

    def enter(self, state: SocketState) -> None:
        self.state = state
        if isinstance(state, Live):
            self.holds = None

    def hold(self, run: Run | None) -> None:
        self.holds = run

    def make_offer(self, offer: Offer) -> None:
        self.offer = offer

    def ack(self, request: str, now: float) -> Offer | None:
        """The offer that this accepts, if there is one."""
        offer = self.offer
        if offer is None or offer.request != request:
            return None
        self.offer = None
        self.acked_at = now
        return offer
