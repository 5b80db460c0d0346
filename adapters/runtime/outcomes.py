"""Whether a tool that raised may have had its effect all the same.

Every library has its own exceptions, and none is imported here: they are told by the names of their classes.
"""

import re
from collections.abc import Iterator
from contextlib import suppress

from perdure.adapters.tools import ToolError

_CUT_IN_FLIGHT = re.compile(
    r"(Read|Write)(Timeout|Error)|RemoteProtocolError|ChunkedEncodingError|ClientPayloadError|IncompleteRead"
    r"|Connection(Reset|Aborted|Closed|Lost|DoesNotExist)|Disconnected|BrokenPipe|BrokenResource|EndOfStream|SSLEOF"
)
_NEVER_CONNECTED = re.compile(r"Connect(Error|Timeout|or)|ConnectionRefused|NewConnection|PoolTimeout|gaierror")
_TIMED_OUT_OR_BROKEN = re.compile(r"Timeout|TimedOut|TooSlow|DeadlineExceeded|ConnectionError|ConnectionFailure")
"""These do not say how far the request had come."""
_GATEWAY_STATUSES = (502, 503, 504, 520, 524)
"""The last two are Cloudflare's. Envoy answers 503 when the service behind it dies with the request."""
_STATUS_FIELDS = ("status_code", "status", "http_status", "code")
_MAX_DEPTH = 200


def may_have_taken_effect(error: BaseException) -> bool:
    """Whether a timeout, a broken connection or a gateway's error is anywhere among the exception's causes.

    The request may then have arrived, and only its answer been lost. That is not so if there never was a connection.
    """
    return any(map(_tells_of_a_lost_answer, _chains(error, ())))


def _tells_of_a_lost_answer(chain: tuple[BaseException, ...]) -> bool:
    if any(_is_a(_CUT_IN_FLIGHT, error) or _is_from_a_gateway(error) for error in chain):
        return True
    never_connected = any(_is_a(_NEVER_CONNECTED, error) for error in chain)
    return not never_connected and any(_is_a(_TIMED_OUT_OR_BROKEN, error) for error in chain)


def _chains(error: BaseException, outer: tuple[BaseException, ...]) -> Iterator[tuple[BaseException, ...]]:
    """Each way from the exception down to a first cause. A group has one for each of its members."""
    chain = (*outer, error)
    causes = [cause for cause in _causes(error) if not any(cause is seen for seen in chain)]
    if not causes or len(chain) == _MAX_DEPTH:
        yield chain
        return
    for cause in causes:
        yield from _chains(cause, chain)


def _causes(error: BaseException) -> tuple[BaseException, ...]:
    if isinstance(error, BaseExceptionGroup):
        return error.exceptions
    if isinstance(error, ToolError) and error.__suppress_context__ and error.__cause__ is None:
        return ()  # `raise ToolError(...) from None` is the tool's own word that nothing happened
    cause = error.__context__ if error.__cause__ is None else error.__cause__
    return () if cause is None else (cause,)


def _is_a(names: re.Pattern[str], error: BaseException) -> bool:
    return any(names.search(kind.__name__) for kind in type(error).__mro__)


def _is_from_a_gateway(error: BaseException) -> bool:
    with suppress(Exception):  # any of these may be a property that raises
        holders = (error, getattr(error, "response", None))
        return any(getattr(holder, name, None) in _GATEWAY_STATUSES for holder in holders for name in _STATUS_FIELDS)
    return False
