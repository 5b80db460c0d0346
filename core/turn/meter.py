"""Puts every model request on record: one record before it is sent, and one when it is over.

A request that was cut, or whose provider reports nothing, gets an estimate. The next owner closes those that a crash
left open.
"""

from msgspec.structs import replace

from perdure.core.clock import Clock
from perdure.core.context.squeeze import CHARS_PER_TOKEN, tokens_of
from perdure.core.model import Finish
from perdure.core.state import records as r
from perdure.core.state.turn import Turn
from perdure.core.writer import Writer


class Meter:
    def __init__(self, writer: Writer, clock: Clock) -> None:
        self._writer = writer
        self._state = writer.state
        self._clock = clock
        self._is_sent: dict[int, bool] = {}
        """For the open requests of which that is known. A crash forgets it, and they then count as sent."""

    def begin(
        self, turn: Turn, purpose: r.Purpose, model: str, size: int, offset: int, *, awaits_send: bool = False
    ) -> int:
        """`offset` is where in the reply its output will begin. Returns the request's number."""
        number = turn.requests_begun
        self._writer.write(r.Requesting(number, self._clock.now, purpose, model, size, offset))
        if awaits_send:
            self._is_sent[number] = False
        return number

    def send(self, turn: Turn, number: int, model: str) -> int:
        """The request goes to `model`. If it has gone to another, that one failed. Returns its number from now on."""
        request = turn.open_requests[number]
        if self._is_sent.get(number):
            self._close(request, "failed", {}, None)
            number = self.begin(turn, request.purpose, model, request.size, request.offset)
        elif model != request.model:
            self._writer.write(replace(request, model=model))
        self._is_sent[number] = True
        return number

    def finish(self, turn: Turn, number: int, finish: Finish, output_size: int | None = None) -> None:
        request = turn.open_requests.get(number)
        if request and finish.usage:
            self._close(request, "completed", finish.usage, finish.model)
        elif request and not request.model:  # a function of the app's wrote it, at a cost that only the app knows
            self._close(request, "completed", {}, finish.model)
        elif request:
            self._close(request, "completed", self._estimate(turn, request, output_size), finish.model, estimated=True)

    def cut(self, turn: Turn, how: r.RequestOutcome) -> None:
        """Close every open request. One that failed before any output is not billed."""
        for request in list(turn.open_requests.values()):
            outcome = how if self._is_sent.get(request.number, True) else "unsent"
            estimate = self._estimate(turn, request, None)
            is_free = outcome == "unsent" or (outcome in ("failed", "refused") and not estimate["output_tokens"])
            self._close(request, outcome, {} if is_free else estimate, None, estimated=not is_free)

    def _estimate(self, turn: Turn, request: r.Requesting, output_size: int | None) -> dict[str, int]:
        if output_size is None:
            output_size = max(0, turn.reply.offset - request.offset) if request.purpose == "step" else 0
        is_step = request.purpose == "step"
        input_tokens = tokens_of(request.size, self._state.context) if is_step else request.size // CHARS_PER_TOKEN
        return {"input_tokens": input_tokens, "output_tokens": -(-output_size // CHARS_PER_TOKEN)}

    def _close(
        self,
        request: r.Requesting,
        outcome: r.RequestOutcome,
        usage: dict[str, int],
        model: str | None,
        *,
        estimated: bool = False,
    ) -> None:
        metered = r.Metered(
            number=request.number,
            purpose=request.purpose,
            model=model or request.model,
            started_at=request.at,
            at=self._clock.now,
            outcome=outcome,
            usage=usage,
            estimated=estimated,
        )
        self._is_sent.pop(request.number, None)
        self._writer.write(metered)
