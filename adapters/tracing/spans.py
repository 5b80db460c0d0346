"""One conversation's spans.

A span cannot outlive its process, and a turn can. So each stretch of work on a turn, from a start or a takeover to an
end, a wait or a handover, is an `invoke_agent` span of its own. The turn's log says what they hang under: the request
that began it, or else the first of them. Model requests and tools are their children.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from perdure.adapters.tracing import attributes, otel
from perdure.core import Conversation
from perdure.core.commands import RunTool
from perdure.core.events import Event, Traced
from perdure.core.inputs import Report
from perdure.core.model import Finish
from perdure.core.request import ModelRequest
from perdure.core.state.turn import Turn

if TYPE_CHECKING:
    from opentelemetry.trace import Span


class Work:
    """A model request or a tool's run. With no span, each method does nothing."""

    def __init__(self, span: "Span | None" = None, *, with_content: bool = False) -> None:
        self._span = span
        self._with_content = with_content

    @property
    def traceparent(self) -> str:
        return otel.traceparent(self._span) if self._span else ""

    def sent(self, request: ModelRequest) -> None:
        if self._span and self._with_content:
            self._span.set_attributes(attributes.of_prompt(request))

    def finished(self, finish: Finish) -> None:
        if self._span:
            self._span.set_attributes(attributes.of_finish(finish))

    def reported(self, report: Report) -> None:
        if self._span and report.kind != "ok":
            otel.fail(self._span, report.kind)
        elif self._span and self._with_content:
            self._span.set_attribute("gen_ai.tool.call.result", attributes.encoded(report.output))

    def end(self, error: str | None = None) -> None:
        if self._span and self._span.is_recording():
            if error:
                otel.fail(self._span, error)
            self._span.end()

    @contextmanager
    def current(self) -> Iterator["Work"]:
        """Spans that are made inside the block nest under this one, which ends with it."""
        if self._span is None:
            yield self
            return
        try:
            with otel.inside(self._span):
                yield self
        except Exception as error:  # a cancellation is no failure
            self.end(type(error).__name__)
            raise
        finally:
            self.end()


class Spans:
    def __init__(
        self,
        agent: str,
        core: Callable[[], Conversation],
        handle: Callable[[Event], None],
        now: Callable[[], float],
        *,
        with_content: bool,
    ) -> None:
        self._agent = agent
        self._core = core
        self._handle = handle
        self._now = now
        self._with_content = with_content
        self.open: tuple[Turn, Span] | None = None
        self._used_before: Counter[str] = Counter()
        """The turn's tokens when the open span began. Backends add spans up, so each has only its own."""

    def request(self, turn: str, model: str, provider: str = "") -> Work:
        known = {"gen_ai.request.model": model} | ({"gen_ai.provider.name": provider} if provider else {})
        return self._work(self._turn_span(turn), "chat", model, known)

    def tool(self, run: RunTool) -> Work:
        """A side effect nests under whatever asked for it."""
        call = run.call
        known = {"gen_ai.tool.name": call.name, "gen_ai.tool.call.id": call.id, "gen_ai.tool.type": "function"}
        if self._with_content:
            known["gen_ai.tool.call.arguments"] = call.arguments
        asker = otel.current() if run.ticket else ""
        return self._work(asker or self._turn_span(run.key.turn), "execute_tool", call.name, known)

    @contextmanager
    def turn(self, turn: str) -> Iterator[None]:
        """For the app's code that works on the turn as a whole, such as a producer."""
        if self._turn_span(turn) and self.open:
            with otel.inside(self.open[1]):
                yield
        else:
            yield

    def end_if_over(self) -> None:
        """End the turn's span if this process has stopped working on the turn."""
        core = self._core()
        run = core.state.streaming
        if self.open is None or (core.owned and run and run.turn is self.open[0]):
            return
        turn, span = self.open
        self.open = None
        ending = turn.run.ending
        span.set_attributes(attributes.of_usage(turn.own_usage - self._used_before))
        span.set_attribute("perdure.outcome", ending.outcome if ending else "handed over")
        if ending and ending.outcome == "failed":
            otel.fail(span, "failed")
        reply = turn.message() if self._with_content else None
        if reply and ending:
            span.set_attributes(attributes.of_reply(reply, ending.outcome))
        span.end()

    def _work(self, parent: str, operation: str, subject: str, known: dict[str, Any]) -> Work:
        if not parent:
            return Work()
        known |= {"gen_ai.operation.name": operation, "gen_ai.conversation.id": self._core().name}
        span = otel.start(f"{operation} {subject}", parent, "CLIENT" if operation == "chat" else "INTERNAL", known)
        return Work(span, with_content=self._with_content)

    def _turn_span(self, id: str) -> str:
        """Its `traceparent`. Empty if tracing is off, or the turn is no longer this process's."""
        core = self._core()
        run = core.state.streaming
        if not otel.is_on() or not core.owned or run is None or run.turn.id != id:
            return ""
        if self.open:
            return otel.traceparent(self.open[1])
        turn = run.turn
        known = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": self._agent,
            "gen_ai.conversation.id": core.name,
            "perdure.turn.id": id,
        }
        span = otel.start(f"invoke_agent {self._agent}", turn.trace, "INTERNAL", known)
        self.open = (turn, span)
        self._used_before = turn.own_usage
        traceparent = otel.traceparent(span)
        if not turn.trace:
            self._handle(Traced(self._now(), id, traceparent))
        return traceparent
