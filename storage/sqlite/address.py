"""From a `sqlite:` URL to the file that it means."""

import logging
import os
import re

from perdure.storage.store import StoreError

logger = logging.getLogger("perdure.storage")

QUERY = re.compile(r"\?(\w+=[^&/?]*(?:&\w+=[^&/?]*)*)\Z")
"""Any other question mark is part of the file's name."""
TUNING = {"cache", "check_same_thread", "timeout", "uri"}
"""Parameters that other programs put in their URLs, and that Perdure ignores."""


def file_of(url: str) -> str | None:
    """None means a store in memory."""
    literal = url.lstrip().removeprefix("sqlite://").removeprefix("/")
    name, parameters = _split(literal.rstrip())
    meant = os.path.expanduser(name)
    if literal != meant and os.path.isfile(literal):
        return _keep_literal(literal, meant)
    mode = parameters.pop("mode", "rwc")
    unknown = sorted(parameters.keys() - TUNING)
    if unknown:
        raise StoreError(f"Perdure does not know the parameter {unknown[0]!r} of the SQLite URL. Remove it.")
    if mode not in ("rwc", "rw", "memory"):
        raise StoreError(f"The mode of a SQLite URL must be rwc, rw or memory, not {mode!r}.")
    if mode == "memory" or name == ":memory:" or url.strip() == "sqlite://":
        return None
    if not name:
        raise StoreError("The SQLite URL names no file. Write sqlite:///relative.db or sqlite:////absolute.db.")
    if mode == "rw" and not os.path.exists(meant):
        raise StoreError(f"There is no store at {meant}, and mode=rw forbids creating one. Check the store URL.")
    return meant


def _split(text: str) -> tuple[str, dict[str, str]]:
    query = QUERY.search(text)
    if query is None:
        return text, {}
    pairs = [pair.partition("=") for pair in query[1].split("&")]
    return text[: query.start()], {name: value for name, _, value in pairs}


def _keep_literal(literal: str, meant: str) -> str:
    """Earlier releases took the whole URL for the name, so a store may live under it."""
    if os.path.exists(meant):
        raise StoreError(f"The SQLite URL could mean {meant!r} or {literal!r}, and both exist. Move one of them away.")
    logger.warning("Using the store %r. Its URL suggests %r: rename it while no server runs.", literal, meant)
    return literal
