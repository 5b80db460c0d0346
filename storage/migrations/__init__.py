"""Schema versions. `<dialect>_<n>.sql` takes a store from version n - 1 to n, and never changes once released."""

from functools import cache
from pathlib import Path
from typing import Literal, TypeAlias

from perdure.storage.store import StoreError

Dialect: TypeAlias = Literal["sqlite", "postgres"]


@cache
def scripts(dialect: Dialect) -> list[str]:
    """Every migration, in order. Their count is the current version."""
    return [path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob(f"{dialect}_*.sql"))]


def pending(dialect: Dialect, version: int, where: str, *, observer: bool) -> list[str]:
    """The migrations that a store at `version` lacks. Refuses a store that this program cannot use."""
    known = scripts(dialect)
    if version > len(known):
        raise StoreError(
            f"{where} has schema version {version}, and this Perdure knows versions up to {len(known)}. "
            "Upgrade Perdure, or use another store."
        )
    if observer and version == 0:
        raise StoreError(f"{where} holds no Perdure store. Check the store URL.")
    if observer and version < len(known):
        raise StoreError(f"{where} has the older schema version {version}. Start a server on it once to migrate it.")
    return known[version:]
