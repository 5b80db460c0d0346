"""Logs. No line holds a key or a message's text."""

import logging
import traceback
from typing import Any

from perdure.core.text import dumps
from perdure.storage import StoreError

logger = logging.getLogger("perdure")


def log(level: int, event: str, **fields: Any) -> None:
    if logger.isEnabledFor(level):
        shown = " ".join(f"{name}={value!r}" for name, value in fields.items() if name != "traceback")
        logger.log(
            level, "%s %s%s", event, shown, fields.get("traceback", ""), extra={"event": event, "fields": fields}
        )


def root_of(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def log_exception(event: str, error: BaseException, **fields: Any) -> None:
    """An exception's text can quote a prompt or a key, so it is logged only at the debug level. A store's cannot."""
    error = root_of(error)
    if isinstance(error, StoreError):
        fields["reason"] = str(error)
    if logger.isEnabledFor(logging.DEBUG):
        frames = traceback.format_exception(error)
    else:
        frames = [
            f'  File "{f.filename}", line {f.lineno}, in {f.name}\n' for f in traceback.extract_tb(error.__traceback__)
        ]
    log(logging.ERROR, event, **fields, error=type(error).__name__, traceback="\n" + "".join(frames).rstrip())


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        event = getattr(record, "event", None) or record.getMessage()
        line = {"time": round(record.created, 3), "level": record.levelname.lower(), "event": event}
        return dumps(line | {"pid": record.process} | getattr(record, "fields", {})).decode()
