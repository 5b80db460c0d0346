"""A group commit, as the arguments of the SQL function `perdure.commit`.

Most writes only add a few small rows. Those travel as parallel arrays, with one element for each row, and one string
of all the bodies. Whatever else a write does is a `Change`, and the changes travel as JSON.
"""

from itertools import accumulate
from operator import itemgetter

import msgspec
from msgspec import Struct

from perdure.core.log import Append, Row, Status, Usage
from perdure.storage import payloads
from perdure.storage.postgres.statements import array
from perdure.storage.store import Key, storable

NO_ROWS = [Row(0, False, b"")]
"""Stands in for the rows of a write that has none, so that its epoch is still checked."""


class Owned(Struct):
    """A conversation that this node has claimed."""

    id: int
    epoch: int
    digests: set[bytes] = set()
    """Payloads that the store is known to hold, which need not be sent again."""
    erased_below: int = 0
    creates: Key | None = None
    """Its key, from when it is presumed until its first commit."""

    def erasing(self, below: int) -> None:
        self.erased_below = max(self.erased_below, below)
        self.digests.clear()

    def stored(self, cuts: dict[int, bytes]) -> None:
        """Note that rows with these cuts were committed. Those that are already erased prove nothing."""
        self.digests |= payloads.digests(packed for seq, packed in cuts.items() if seq >= self.erased_below)


class Change(msgspec.Struct, omit_defaults=True):
    id: int
    last: int | None = None
    """The `seq` of the write's last row."""
    creates: Key | None = None
    status: Status | None = None
    floor: int | None = None
    base: int | None = None
    due: str | None = None
    """As text, since JSON has no infinity."""
    cuts: list[tuple[int, bytes]] = []
    payloads: list[tuple[bytes, int, int]] = []
    """Each one's digest, and its start and size in the string of bodies."""
    marks: list[tuple[bytes, int, bytes]] = []
    drops: list[tuple[int, int]] = []
    erased_below: int = 0
    consumed: list[str] = []
    listing: tuple[str | None, str | None, str] | None = None
    """The owner, the title and the metadata."""
    usage: list[Usage] = []


class Group:
    def __init__(self) -> None:
        self._writes: list[tuple[int, int, list[Row]]] = []
        self._changes: list[Change] = []
        self._unsent: list[tuple[Change, bytes, memoryview]] = []
        self.cuts: list[tuple[Owned, dict[int, bytes]]] = []
        """For each write that has payloads."""
        self.created: list[Owned] = []

    def add(self, owned: Owned, append: Append) -> None:
        rows = append.rows
        if owned.creates or not append.only_adds_rows or payloads.any_large(rows):
            rows = self._add_change(owned, append)
        self._writes.append((owned.id, owned.epoch, rows or NO_ROWS))

    def _add_change(self, owned: Owned, append: Append) -> list[Row]:
        """Returns the write's rows, without their payloads."""
        cut = payloads.cut(append.rows)
        if append.only_adds_rows and not (cut.cuts or owned.creates):
            return cut.rows
        change = _describe(owned.id, append)
        self._changes.append(change)
        if owned.creates:
            change.creates = owned.creates
            self.created.append(owned)
        if change.erased_below:
            owned.erasing(change.erased_below)
        if cut.cuts:
            change.cuts = list(cut.cuts.items())
            self.cuts.append((owned, cut.cuts))
            for digest, payload in cut.payloads.items():
                if digest not in owned.digests:
                    self._unsent.append((change, digest, payload))
        return cut.rows

    def arguments(self) -> list[object]:
        """Those that follow the node and the call's number."""
        self._writes.sort(key=itemgetter(0))  # the order in which conversations are locked
        ids: list[int] = []
        epochs: list[int] = []
        seqs: list[int] = []
        kepts: list[int] = []
        bodies: list[bytes | memoryview] = []
        for id, epoch, rows in self._writes:
            for seq, kept, body in rows:
                ids.append(id)
                epochs.append(epoch)
                seqs.append(seq)
                kepts.append(kept)
                bodies.append(body)
        sizes = list(map(len, bodies))
        *starts, end = accumulate(sizes, initial=1)
        for change, digest, payload in self._unsent:
            change.payloads.append((digest, end, len(payload)))
            bodies.append(payload)
            end += len(payload)
        arrays = map(array, (ids, epochs, seqs, kepts, starts, sizes))
        return [*arrays, b"".join(bodies), msgspec.json.encode(self._changes).decode()]


def _describe(id: int, append: Append) -> Change:
    latest_marks = {mark.name: mark for mark in append.marks}
    listing = append.listing
    return Change(
        id=id,
        last=append.rows[-1].seq if append.rows else None,
        status=append.status,
        floor=append.floor,
        base=append.base,
        due=None if append.due is None else str(append.due),
        marks=[(name.encode(), seq, note) for name, seq, note in latest_marks.values()],
        drops=append.drops,
        erased_below=append.erased_below,
        consumed=append.consumed,
        listing=(listing.owner, listing.title, listing.metadata.decode()) if listing else None,
        usage=[storable(request) for request in append.usage],
    )
