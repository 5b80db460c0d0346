"""Vocabularies of chunks. This package is the only place that knows them."""

from perdure.core.codecs.ag_ui.codec import AGUICodec
from perdure.core.codecs.ai_sdk.codec import AISDKCodec
from perdure.core.codecs.codec import Codec
from perdure.core.codecs.draft import Partial
from perdure.core.codecs.pi.codec import PiCodec

__all__ = ["AGUICodec", "AISDKCodec", "Codec", "Partial", "PiCodec", "codec_for"]

_CODECS = {codec.name: codec for codec in (AISDKCodec(), AGUICodec(), PiCodec())}


def codec_for(name_or_codec: str | Codec) -> Codec:
    """The built-in codec of that name, or the codec itself. Raises `ValueError` for anything else."""
    if isinstance(name_or_codec, Codec):
        return name_or_codec
    if isinstance(name_or_codec, str) and name_or_codec in _CODECS:
        return _CODECS[name_or_codec]
    names = ", ".join(map(repr, _CODECS))
    raise ValueError(f"unknown vocabulary {name_or_codec!r}: use one of {names}, or an instance of a Codec")
