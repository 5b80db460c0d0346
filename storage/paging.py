"""Where a page of conversations starts."""

from perdure.storage.store import Key


def first_key(agent: str | None, after: Key | None) -> Key:
    """The lowest key that the page may hold. Keys have no control characters, so none lies just past `after`."""
    return max((agent or "", ""), (after[0], after[1] + "\x01") if after else ("", ""))
