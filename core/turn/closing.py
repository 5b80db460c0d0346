"""A turn's last act: what is open is settled, the message is stored, and those who wait for it are owed the news."""

from msgspec import Raw

from perdure.core import commands as c
from perdure.core.clock import Clock
from perdure.core.gate import Gate
from perdure.core.model import ProviderDetail
from perdure.core.policy import Policy
from perdure.core.state import records as r
from perdure.core.state.chunks import PROSE
from perdure.core.state.turn import Turn
from perdure.core.text import dumps
from perdure.core.turn import children
from perdure.core.turn.calls import Calls
from perdure.core.turn.outbox import Outbox
from perdure.core.turn.results import close_calls
from perdure.core.writer import Writer


class Closing:
    def __init__(self, writer: Writer, gate: Gate, clock: Clock, policy: Policy, calls: Calls, outbox: Outbox) -> None:
        self._writer = writer
        self._state = writer.state
        self._gate = gate
        self._clock = clock
        self._policy = policy
        self._calls = calls
        self._outbox = outbox

    def close(
        self,
        turn: Turn,
        outcome: r.TurnOutcome,
        reason: str,
        usage: dict[str, int],
        detail: ProviderDetail | None = None,
    ) -> None:
        writer = self._writer
        self._outbox.call_off_stop(turn)
        self._calls.settle_all(turn)
        writer.output(turn, [*turn.reply.closers(PROSE), *close_calls(turn)])
        writer.output(turn, turn.reply.closers())
        if outcome != "completed" and turn.message():
            writer.output(turn, turn.codec.metadata({"outcome": outcome}))
        message = turn.message()
        body = dumps(message)
        unplanned = [id for id in turn.reply.calls if id not in self._state.call_ids.known]
        writer.write(r.Ended(self._clock.now, outcome, turn.reply.offset, Raw(body), reason, usage, unplanned, detail))
        self._gate.emit(c.TurnEnded(turn, body if message else None))
        self._tell_parent(turn)
        if self._policy.delivers_turn_ends:
            self._outbox.owe_end(turn)

    def pause(self, turn: Turn) -> None:
        """Only the run ends. The turn waits for a person."""
        self._writer.write(r.Paused(self._clock.now, turn.reply.offset))
        self._tell_parent(turn)

    def _tell_parent(self, turn: Turn) -> None:
        if turn.submitted.parent:
            self._outbox.send(children.news(turn), turn.submitted.parent.address)
