"""Puts every model request on record: one record before it is sent, and one when it is over.

A request that was cut, or whose provider reports nothing, gets an estimate. The next owner closes those that a crash
left open.
"""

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

    def begin(self, turn: Turn, purpose: r.Purpose, model: str, size: int, offset: int) -> int:
        """`offset` is where in the reply its output will begin. Returns the request's number."""
        number = turn.requests_begun
        self._writer.write(r.Requesting(number, self._clock.now, purpose, model, size, offset))
        return number

    def finish(self, turn: Turn, number: int, finish: Finish, output_size: int | None = None) -> None:
        request = turn.open_requests.get(number)
        if request and finish.usage:
            self._close(request, "completed", finish.usage, finish.model)
        elif request and not request.model:  # a function of the app's wrote it, at a cost that only the app knows
            self._close(request, "completed", {}, finish.model)
        elif request:
            self._close(request, "completed", self._estimate(turn, request, output_size), finish.model, estimated=True)

    def cut(self, turn: Turn, outcome: r.RequestOutcome) -> None:
        """Close every open request. One that failed before any output is not billed."""
        for request in list(turn.open_requests.values()):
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
        self._writer.write(metered)
