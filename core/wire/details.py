"""The checks on a conversation's details, which a store keeps in columns and a list shows in full."""

import unicodedata

from msgspec import UNSET, UnsetType

from perdure.core.inputs import Update
from perdure.core.text import Json, dumps, mend
from perdure.core.wire.checks import BadRequest, check_id

MAX_TITLE_LENGTH = 256
MAX_METADATA_BYTES = 8192


def check_owner(owner: object) -> str:
    if not isinstance(owner, str):
        raise TypeError(f"An owner is a user's id as a string, not {owner!r}.")
    return check_id(owner, "owner")


def checked_update(
    id: str, owner: str | UnsetType, title: str | UnsetType | None, metadata: Json | UnsetType
) -> Update:
    if owner is not UNSET:
        check_owner(owner)
    if title is not UNSET and title is not None:
        title = _checked_title(title)
    if metadata is not UNSET:
        _check_metadata(metadata)
    return Update(id, owner, title, metadata)


def _checked_title(title: object) -> str:
    if not isinstance(title, str):
        raise TypeError(f"A title is a string or None, not {type(title).__name__}.")
    if len(title) > MAX_TITLE_LENGTH or any(unicodedata.category(character) == "Cc" for character in title):
        raise BadRequest(f"A title is one line of up to {MAX_TITLE_LENGTH} characters, not {title[:40]!r}.")
    return mend(title)


def _check_metadata(metadata: object) -> None:
    if not isinstance(metadata, dict):
        raise TypeError(f"Metadata is a dict, not {type(metadata).__name__}.")
    size = len(dumps(metadata))
    if size > MAX_METADATA_BYTES:
        raise BadRequest(f"Metadata is limited to {MAX_METADATA_BYTES} bytes of JSON, and this has {size}.")
