"""A conversation's messages as a tree of ids, and every list that a client could rightly have been given."""

from itertools import dropwhile
from typing import NamedTuple

from perdure.core.text import Json
from tests.simulation.oracles.tape import Violation


class _Message(NamedTuple):
    id: str
    path: list[int]
    """The numbers of the messages before it on its branch."""


class History:
    def __init__(self) -> None:
        self._listings: list[list[str]] = [[]]
        self.clear()

    @property
    def transcript(self) -> list[str]:
        return [self._tree[number].id for number in self._branch]

    @property
    def removed(self) -> list[str]:
        return [self._tree[number].id for number in dict.fromkeys(self._left) if number not in self._branch]

    def has_ever_left(self, id: str) -> bool:
        return any(self._tree[number].id == id for number in self._left)

    def add(self, id: str | None) -> None:
        if id:
            self._tree.append(_Message(id, self._branch.copy()))
            self._branch.append(len(self._tree) - 1)

    def rewrite(self, row: Json) -> None:
        self._left += self._branch[row["keep"] :]
        self._branch[row["keep"] :] = [number for span in row.get("rejoined", ()) for number in range(*span)]
        if self._branch and self._tree[self._branch[-1]].path != self._branch[:-1]:
            raise Violation(7, f"the history became {self.transcript}, which is no stored branch")
        for message in row.get("tail", ()):
            self.add(message["id"])

    def clear(self) -> None:
        self._tree: list[_Message] = []
        self._branch: list[int] = []
        self._left: list[int] = []

    def note_listing(self, ids: list[str]) -> None:
        if ids != self._listings[-1]:
            self._listings.append(ids)

    def check_page(self, ids: list[str], before: str | None, limit: int) -> None:
        """A page is cut from the history as it was at one moment."""
        for listing in self._listings:
            if before is None and ids == listing[-limit:]:
                return
            if before in listing and ids == listing[: listing.index(before)][-limit:]:
                return
        raise Violation(7, f"the {limit} messages before {before} were never {ids}")

    def check_missing(self, id: str | None) -> None:
        """A client was told that the history no longer has a message."""
        listings = dropwhile(lambda listing: id not in listing, self._listings)
        if all(id in listing for listing in listings):
            raise Violation(1, f"a client was told that {id} is gone before that was stored")
