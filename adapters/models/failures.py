"""A provider's errors as `ModelError`s. Its free text can quote a key or a prompt, so only codes are passed on."""

import datetime
import email.utils
import math
import re
import time
from collections.abc import Mapping

from perdure.adapters.models.model import ModelError

_CODE = re.compile(r"[A-Za-z_]{1,48}")
_TRANSIENT_CODE = re.compile(
    r"server|internal|overload|rate_limit|time_?out|unavailable|api_error|stream", re.IGNORECASE
)


class ProviderError(ModelError):
    """An error that the provider reported, with the HTTP status that it has or stands for."""

    status: int | None = None


def from_status(status: int, headers: Mapping[str, str], body: object) -> ProviderError:
    code = _code(body)
    # An empty account is reported as a 429, and waiting does not fill it.
    transient = _is_transient(status) and code != "insufficient_quota"
    advice = headers.get("x-should-retry")
    if advice in ("true", "false"):
        transient = advice == "true"
    cause = _with_code(f"the provider answered HTTP {status}", code)
    failure = ProviderError(cause, transient=transient, retry_after=_retry_after(headers) if transient else None)
    failure.status = status
    return failure


def from_event(error: object) -> ProviderError:
    """An error inside a stream that began with a 200."""
    status = error.get("code") if isinstance(error, dict) else None
    if isinstance(status, int) and 400 <= status < 600:
        return from_status(status, {}, error)
    code = _code(error)
    cause = _with_code("the provider failed mid-response", code)
    return ProviderError(cause, transient=not code or bool(_TRANSIENT_CODE.search(code)))


def _is_transient(status: int) -> bool:
    return status in (408, 409, 429) or status >= 500


def _with_code(cause: str, code: str) -> str:
    return f"{cause} ({code})" if code else cause


def _code(error: object) -> str:
    if not isinstance(error, dict):
        return ""
    if isinstance(error.get("error"), dict):
        error = error["error"]
    for name in (error.get("code"), error.get("type")):
        if isinstance(name, str) and name != "error" and _CODE.fullmatch(name):
            return name
    return ""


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
