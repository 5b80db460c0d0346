"""Citations and generated files, which the APIs spell in much the same way."""

import base64
from collections.abc import Iterable

from perdure.adapters.models.body import Author
from perdure.adapters.models.model import ModelError
from perdure.core.model import File, Source
from perdure.core.text import Json


def source_from(citation: Json, author: Author) -> Source:
    """The fields that a source has no place for, such as the cited text and its position, stay in its data."""
    url = web_link(_first_text(citation, "url", "source"))
    title = _first_text(citation, "title", "document_title")
    rest = {name: value for name, value in citation.items() if value is not None and value not in (url, title)}
    return Source(url, title, _first_text(citation, "filename"), author.sign(rest) if rest else None)


def web_link(url: object) -> str | None:
    """Clients put a source's address in a link as it is, so only one of the web is kept."""
    return url if isinstance(url, str) and url.lower().startswith(("http://", "https://")) else None


def file_from(pieces: Iterable[str], media_type: str) -> File:
    """Each piece is in base64."""
    try:
        return File(b"".join([base64.b64decode(piece + "==") for piece in pieces]), media_type)
    except ValueError:
        raise ModelError("the provider sent a file that could not be read", transient=True) from None


def _first_text(citation: Json, *names: str) -> str | None:
    return next((citation[name] for name in names if citation.get(name) and isinstance(citation[name], str)), None)
