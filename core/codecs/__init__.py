"""Vocabularies of chunks. This package is the only place that knows them.

`codec.py` says what a vocabulary must do, and `draft.py` is the message that all of them fold into. Each vocabulary's
folder has its `codec`, its `fold`, the `shapes` that its clients demand, and the `adopter` for a producer's chunks.
"""

from perdure.core.codecs.ag_ui.codec import AGUICodec
from perdure.core.codecs.ai_sdk.codec import AISDKCodec
from perdure.core.codecs.codec import Codec
from perdure.core.codecs.draft import Partial
from perdure.core.codecs.pi.codec import PiCodec
from perdure.core.codecs.vetting import vocabulary_of
from perdure.core.text import loads

__all__ = ["AGUICodec", "AISDKCodec", "Codec", "Partial", "PiCodec", "codec_for"]

_CODECS = {codec.name: codec for codec in (AISDKCodec(), AGUICodec(), PiCodec())}


def codec_named(name: str, own: Codec) -> Codec | None:
    """The codec for a vocabulary that a log names: the agent's own, or a built-in one."""
    return own if name == own.name else _CODECS.get(name)


def codec_of(lines: bytes, own: Codec) -> Codec:
    """The codec that wrote these chunks, for a log that does not say. A custom codec may use any type of chunk."""
    if own.name not in _CODECS:
        return own
    for line in lines.splitlines():
        name = vocabulary_of(loads(line)["type"])
        if name:
            return codec_named(name, own) or own
    return own


def codec_for(name_or_codec: str | Codec) -> Codec:
    """The built-in codec of that name, or the codec itself. Raises `ValueError` for anything else."""
    if isinstance(name_or_codec, Codec):
        return name_or_codec
    if isinstance(name_or_codec, str) and name_or_codec in _CODECS:
        return _CODECS[name_or_codec]
    names = ", ".join(map(repr, _CODECS))
    raise ValueError(f"unknown vocabulary {name_or_codec!r}: use one of {names}, or an instance of a Codec")
