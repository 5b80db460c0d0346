"""All that we use of OpenTelemetry's API package. It is imported only once the app has imported it."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_TRACEPARENT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")


def is_on() -> bool:
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None or not hasattr(trace, "get_tracer_provider"):  # another thread may be importing it
        return False
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider)


def current(header: str = "") -> str:
    """The `traceparent` of the current span, or else a request's own if it is well formed. Empty if tracing is off."""
    if not is_on():
        return ""
    import opentelemetry.trace as trace

    return traceparent(trace.get_current_span()) or (header if _TRACEPARENT.fullmatch(header) else "")


def traceparent(span: "Span") -> str:
    import opentelemetry.trace as trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    carrier: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(carrier, trace.set_span_in_context(span))
    return carrier.get("traceparent", "")


def start(name: str, parent: str, kind: Literal["INTERNAL", "CLIENT"], attributes: dict[str, Any]) -> "Span":
    """With no `parent` it begins a trace, whatever span the calling task happens to have inherited."""
    import opentelemetry.trace as trace
    from opentelemetry.context import Context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    context = TraceContextTextMapPropagator().extract({"traceparent": parent}, Context())
    return trace.get_tracer("perdure").start_span(name, context, trace.SpanKind[kind], attributes)


@contextmanager
def inside(span: "Span") -> Iterator[None]:
    """An exception's text can quote a prompt, so it is not recorded."""
    import opentelemetry.trace as trace

    with trace.use_span(span, record_exception=False, set_status_on_exception=False):
        yield


def fail(span: "Span", kind: str) -> None:
    import opentelemetry.trace as trace

    span.set_attribute("error.type", kind)
    span.set_status(trace.StatusCode.ERROR)
