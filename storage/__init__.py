"""Where the logs live: the store contract, and SQLite and Postgres behind it."""

from perdure.storage.store import (
    Claim,
    Found,
    Key,
    News,
    Overview,
    Recency,
    Store,
    StoreError,
    StoreUnavailable,
    Sums,
    Write,
)
from perdure.storage.urls import open_store

__all__ = [
    "Claim",
    "Found",
    "Key",
    "News",
    "Overview",
    "Recency",
    "Store",
    "StoreError",
    "StoreUnavailable",
    "Sums",
    "Write",
    "open_store",
]
