"""A provider's errors as `ModelError`s.

A provider's free text can quote a key or a prompt. So the cause, which clients see, names only the status and the
code. The text goes into the `detail`, for the operator, without the request's credentials.
"""

import datetime
import email.utils
import math
import re
import time
from collections.abc import Iterable, Mapping

from perdure.adapters.models.model import ModelError
from perdure.adapters.models.refusals import refusal_in, window_in
from perdure.core.model import ProviderDetail
from perdure.core.text import Json, dumps, mend

MAX_MESSAGE_CHARS = 2000

_CODE = re.compile(r"[A-Za-z_]{1,48}")
_TRANSIENT_CODE = re.compile(
    r"server|internal|overload|rate_limit|too_many_requests|capacity|time_?out|unavailable|api_error|stream",
    re.IGNORECASE,
)
_BAD_SAMPLE = ("tool_use_failed", "output_parse_failed", "json_validate_failed")
"""Groq reports these as bad requests, but it is the model's output that was bad."""
_EMPTY_ACCOUNT = re.compile(r"insufficient_(quota|balance|credits)|billing_|exceeded_current_quota")
_REQUEST_ID_HEADERS = ("x-request-id", "request-id", "apim-request-id", "x-amzn-requestid", "mistral-correlation-id")
_SECRET_HEADER = re.compile(r"auth|key|token|secret|cookie", re.IGNORECASE)
_LOOKS_LIKE_A_KEY = re.compile(r"\b(?:sk-|gsk_|xai-|AIza)[\w*-]{8,}")


class Reported(Exception):
    """An error event inside a stream that began with a 200. `from_status` turns it into a `ModelError`."""

    def __init__(self, error: object) -> None:
        self.error = error


def from_status(
    status: int | None, headers: Mapping[str, str], body: object, secrets: Iterable[str] = ()
) -> ModelError:
    """`status` is None for an error inside a stream. `headers` are the response's, and `body` is the error."""
    error = _innermost(body)
    status = status or _status_in(error)
    names = [name for name in (error.get("code"), error.get("type"), error.get("status")) if _is_code(name)]
    outer_id = body.get("request_id") if isinstance(body, dict) else None
    request_id = next((headers[name] for name in _REQUEST_ID_HEADERS if name in headers), outer_id)
    secrets = list(secrets)
    detail = ProviderDetail(
        status=status,
        code=_scrubbed(names[0] if names else "", secrets),
        message=_scrubbed(_message_of(error), secrets),
        param=_scrubbed(error.get("param"), secrets),
        request_id=_scrubbed(request_id, secrets),
    )
    cause = f"the provider answered HTTP {status}" if status else "the provider failed mid-response"
    if detail.code:
        cause += f" ({detail.code})"
    if any(_EMPTY_ACCOUNT.match(str(name)) for name in names):  # it comes as a 429, but waiting does not fill it
        return ModelError(cause, detail=detail)
    refusal = None if detail.code in _BAD_SAMPLE else refusal_in(detail, doubtful=_is_transient(detail))
    if refusal:
        window = window_in(detail.message, error) if refusal == "too-long" else None
        return ModelError(cause, refusal=refusal, window=window, detail=detail)
    advice = headers.get("x-should-retry")
    transient = advice == "true" if advice in ("true", "false") else _is_transient(detail)
    return ModelError(
        cause, transient=transient, retry_after=_retry_after(headers) if transient else None, detail=detail
    )


def secrets_in(request_headers: Mapping[str, str]) -> list[str]:
    """The credentials that a request carried. A local server's "none" is not one."""
    values = [value.rpartition(" ")[2] for name, value in request_headers.items() if _SECRET_HEADER.search(name)]
    return [value for value in values if len(value) > len("none")]


def _innermost(body: object) -> Json:
    """Gemini wraps its error in a list, most providers in an `error` field, and some send only text."""
    if isinstance(body, list) and body:
        return _innermost(body[0])
    if not isinstance(body, dict):
        return {"message": body}
    inner = body.get("error") or body.get("errors")
    if isinstance(inner, dict | list):
        return _innermost(inner)
    return {"message": inner} | body


def _message_of(error: Json) -> object:
    message = error.get("message") or error.get("detail")
    metadata = error.get("metadata")
    upstream = metadata.get("raw") if isinstance(metadata, dict) else None  # OpenRouter's own message says little
    return f"{message}: {upstream}" if upstream else message


def _status_in(error: Json) -> int | None:
    for value in (error.get("code"), error.get("status_code")):
        if re.fullmatch(r"[45][0-9][0-9]", str(value)):
            return int(str(value))
    return None


def _is_code(name: object) -> bool:
    return isinstance(name, str) and name != "error" and bool(_CODE.fullmatch(name))


def _is_transient(detail: ProviderDetail) -> bool:
    if detail.code in _BAD_SAMPLE:
        return True
    if detail.status is None:
        return not detail.code or bool(_TRANSIENT_CODE.search(detail.code))
    return detail.status in (408, 409, 429, 498) or detail.status >= 500


def _scrubbed(value: object, secrets: list[str]) -> str:
    if value is None:
        return ""
    text = mend(value) if isinstance(value, str) else dumps(value).decode()
    for secret in secrets:
        text = text.replace(secret, "[key]")
    return _LOOKS_LIKE_A_KEY.sub("[key]", text[:MAX_MESSAGE_CHARS])


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        value = headers.get(name, "")
        try:
            seconds = float(value) / per_second
        except ValueError:
            seconds = _seconds_until(value)
        if math.isfinite(seconds):
            return max(0.0, seconds)
    return None


def _seconds_until(http_date: str) -> float:
    """NaN if it is no date."""
    date = email.utils.parsedate_tz(http_date)
    if date is None or date[0] > datetime.MAXYEAR:
        return math.nan
    return email.utils.mktime_tz(date) - time.time()
