"""What both stores make of the fact that keys hold no control characters."""

from collections.abc import Iterable

from perdure.storage.store import Key


def to_lines(keys: Iterable[Key]) -> str:
    return "\n".join(map("\t".join, keys))


def from_lines(lines: str) -> list[Key]:
    fields = lines.replace("\n", "\t").split("\t")
    return list(zip(fields[::2], fields[1::2], strict=False))


def first_key(agent: str | None, after: Key | None) -> Key:
    """The lowest key that a page of conversations may hold."""
    return max((agent or "", ""), (after[0], after[1] + "\x01") if after else ("", ""))
