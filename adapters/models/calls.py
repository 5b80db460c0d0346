"""The tool calls of one response, held back until the response is whole."""

from msgspec import Struct

from perdure.core.model import Finish, FinishReason, ModelEvent, ToolCall, ToolInput
from perdure.core.text import Json


class PendingCall(Struct):
    index: int
    id: str
    name: str
    pieces: list[str] = []
    data: Json | None = None
    withdrawn: bool = False

    def add(self, piece: str) -> ToolInput:
        if piece:
            self.pieces.append(piece)
        return ToolInput(self.index, self.id, self.name, piece)


class PendingCalls:
    def __init__(self) -> None:
        self.all: list[PendingCall] = []

    def open(self, id: str, name: str) -> PendingCall:
        call = PendingCall(len(self.all), id, name)
        self.all.append(call)
        return call

    def withdraw(self) -> None:
        """None of the calls so far is to run."""
        for call in self.all:
            call.withdrawn = True

    def finish(
        self, reason: FinishReason, raw_reason: str | None, model: str | None = None, **usage: int | None
    ) -> list[ModelEvent]:
        """The calls and the `Finish`. No arguments mean `{}` only if the model was not cut short of writing them."""
        ended_itself = reason in ("stop", "tool-calls")
        events: list[ModelEvent] = []
        standing = [call for call in self.all if not call.withdrawn]
        for call in standing:
            arguments = "".join(call.pieces)
            if ended_itself and not arguments.strip():
                arguments = "{}"
            events.append(ToolCall(call.index, call.id, call.name, arguments, call.data))
        if ended_itself:  # some providers say "stop" after a call
            reason = "tool-calls" if standing else "stop"
        counts = {name: count for name, count in usage.items() if isinstance(count, int)}
        return [*events, Finish(reason, counts, raw_reason, model)]


def count(usage: object, *path: str) -> int | None:
    """A number from a usage report, in which any level may be missing or null."""
    for key in path:
        usage = usage.get(key) if isinstance(usage, dict) else None
    return usage if isinstance(usage, int) else None
