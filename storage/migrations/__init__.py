"""Schema versions. `<dialect>_<n>.sql` takes a store from version n - 1 to n, and never changes once released.

A store records its version, and the oldest version whose programs can still use it. A migration that only adds leaves
the second alone, so that neighbouring releases share the store during a deploy or after a rollback.
"""

from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from perdure.storage.store import StoreError

Dialect: TypeAlias = Literal["sqlite", "postgres"]


class Schema(NamedTuple):
    """What a store says of itself."""

    version: int
    oldest: int


@cache
def scripts(dialect: Dialect) -> list[str]:
    """Every migration, in order."""
    return [path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob(f"{dialect}_*.sql"))]


def known_version(dialect: Dialect) -> int:
    return len(scripts(dialect))


def pending(dialect: Dialect, schema: Schema, where: str, *, observer: bool) -> dict[int, str]:
    """The migrations that a store lacks, by version. Refuses a store that this program cannot use."""
    known = known_version(dialect)
    if schema.oldest > known:
        raise StoreError(
            f"{where} has schema version {schema.version}, which needs a Perdure that knows version {schema.oldest}. "
            f"This one knows versions up to {known}. Upgrade Perdure, or use another store."
        )
    if observer and schema.version == 0:
        raise StoreError(f"{where} holds no Perdure store. Check the store URL.")
    if observer and schema.version < known:
        raise StoreError(
            f"{where} has the older schema version {schema.version}. Start a server on it once to migrate it."
        )
    return {version: script for version, script in enumerate(scripts(dialect), start=1) if version > schema.version}
