"""From a URL to an open store."""

import re
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial

from perdure.storage.store import Store, StoreError

FORMS = "sqlite:///relative.db, sqlite:////absolute.db, sqlite:// (in memory) or postgresql://user@host/database"


@asynccontextmanager
async def open_store(url: str, *, lease: float = 10.0, observer: bool = False) -> AsyncIterator[Store]:
    """Open a store, under trio or asyncio, and bring its schema up to date. Leaving releases every conversation.

    A node that is silent for `lease` seconds loses its conversations. An `observer` can only read, and leaves no trace.
    Raises `StoreUnavailable` if the store may open later, and `StoreError` if it will not.
    """
    if not 0 < lease < float("inf"):
        raise StoreError(f"The lease must be a positive number of seconds, not {lease!r}.")
    async with opener(url)(lease, observer) as store:
        yield store


def opener(url: str) -> Callable[[float, bool], AbstractAsyncContextManager[Store]]:
    """Imports the URL's kind of store. What it returns takes `lease` and `observer`."""
    trimmed = url.strip()  # one read from a file or a secret often ends in a newline
    if trimmed.startswith(("postgresql://", "postgres://")):
        from perdure.storage.postgres.store import open_postgres

        return partial(open_postgres, trimmed)
    if trimmed == "sqlite://" or trimmed.startswith(("sqlite:///", "sqlite://~/")):
        from perdure.storage.sqlite.store import open_sqlite

        return lambda _, observer: open_sqlite(url, observer)
    # Anything past the scheme may be a password.
    scheme = re.match(r"[\w+.-]+://", trimmed)
    found = f"This {scheme[0]} URL is not a store URL" if scheme else "The store URL has no scheme"
    raise StoreError(f"{found}. Use {FORMS}.")
