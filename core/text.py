"""JSON in and out, for text that may hold half of a surrogate pair.

JavaScript strings and provider deltas can split an emoji in two. UTF-8 cannot encode a half, so whole pairs are
rejoined and a lone half becomes U+FFFD.
"""

import re
from collections.abc import Callable
from typing import Any, TypeAlias

import msgspec

Json: TypeAlias = dict[str, Any]

_encode = msgspec.json.Encoder().encode
_MOST_LONE_HALVES = 100_000
"""Mending one takes 100 bytes of memory. A document with more is left invalid."""
_LONE_HALF = re.compile(rb"\\u[dD](?i:[89ab]..(?!\\ud[c-f])|(?<!\\ud[89ab]..\\ud)[c-f]..)")


def mend(text: str) -> str:
    """Rejoin split surrogate pairs and replace lone halves."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def dumps(value: object) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return _encode(_mended(msgspec.to_builtins(value, builtin_types=[msgspec.Raw])))


def as_text(value: object) -> str:
    """A string as it is, and any other value as JSON."""
    return value if isinstance(value, str) else dumps(value).decode()


def loads(data: bytes | str | msgspec.Raw, shape: Any = Any, hook: Callable[[type, Any], Any] | None = None) -> Any:
    """Parse JSON into `shape`. Raises `msgspec.DecodeError`, also for bytes that are not UTF-8 or nest too deep."""
    try:
        try:
            return msgspec.json.decode(data, type=shape, dec_hook=hook)
        except msgspec.ValidationError:
            raise
        except (msgspec.DecodeError, UnicodeEncodeError):
            raw = mend(data).encode() if isinstance(data, str) else bytes(data)
            return msgspec.json.decode(_without_lone_halves(raw), type=shape, dec_hook=hook)
    except RecursionError:
        raise msgspec.DecodeError("JSON is nested too deeply") from None
    except UnicodeDecodeError:
        raise msgspec.DecodeError("JSON is not valid UTF-8") from None


def _without_lone_halves(raw: bytes) -> bytes:
    """Escaped backslashes are set aside meanwhile, so that each one that is left begins an escape."""
    if b"\0" in raw:
        return raw  # it is not JSON anyway
    mended = _LONE_HALF.sub(rb"\\ufffd", raw.replace(b"\\\\", b"\0"), _MOST_LONE_HALVES)
    return mended.replace(b"\0", b"\\\\")


def _mended(value: Any) -> Any:
    if isinstance(value, str):
        return mend(value)
    if isinstance(value, dict):
        return {_mended(key): _mended(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_mended(item) for item in value]
    return value
