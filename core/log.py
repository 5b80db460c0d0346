"""What the core asks of a store: for each conversation, an append-only list of rows and an index of marks.

A driver that always loads every row needs only `rows` and `drops`. The rest lets a store find work with no client,
expire chunks, and load a long conversation from its checkpoint.
"""

from typing import Literal, NamedTuple, TypeAlias

from attrs import frozen
from msgspec import Struct

Status: TypeAlias = Literal["empty", "idle", "running", "waiting"]
"""`running` needs an owner even with no client. `waiting` waits for a person. `empty` was never used, or cleared."""


class Row(NamedTuple):
    seq: int
    """Starts at 1 and only rises. Dropped and expired rows leave gaps."""
    kept: bool
    """False for a reply's chunks, which may expire once the turn has ended."""
    body: bytes


class Mark(NamedTuple):
    """An entry of the index. It names a kept row, so that the row can be found without reading the log."""

    name: str
    """Unique in the conversation: a later mark of the same name replaces the earlier one."""
    seq: int
    note: bytes = b""


class Span(NamedTuple):
    """The marks with `first <= name <= last`, compared as UTF-8 bytes."""

    first: str
    last: str


class Listing(NamedTuple):
    """What a store keeps of a conversation beside its log, to list it without loading it."""

    owner: str | None = None
    """The person whose conversation it is. The store's other methods mean a node by this word."""
    title: str | None = None
    metadata: bytes = b"{}"


class Usage(NamedTuple):
    """One model request, for a store to add up. It outlives the conversation."""

    at: float
    model: str
    estimated: bool = False
    input_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0


@frozen
class Recall:
    """Read part of what the load left out, then report `Recalled`."""

    base: int
    """The `seq` of the checkpoint that the load began with."""
    spans: tuple[Span, ...] | None
    """Read these marks and the rows that they name. With None, read every kept row."""


class Append(Struct):
    """Store all of this or none of it, then report `Committed(seq)` with the last row's `seq`."""

    rows: list[Row]
    status: Status | None = None
    """The conversation's new status, if it changed."""
    floor: int | None = None
    """If set: unkept rows below this `seq` belong to earlier turns, and a load may leave them out."""
    drops: list[tuple[int, int]] = []
    """After adding `rows` and `marks`, delete every row with `low <= seq < high`."""
    consumed: list[str] = []
    """Ids of posted inputs to remove from the inbox."""
    base: int | None = None
    """If set: a load may leave out every row below this `seq`, which is a checkpoint."""
    marks: list[Mark] = []
    due: float | None = None
    """If set: from this Unix time on, the conversation needs an owner whatever its status. Infinity means never."""
    listing: Listing | None = None
    """If set: it replaces the conversation's listing."""
    usage: list[Usage] = []
    """Filed once, under the owner that this append leaves the conversation with, or else the one that it had."""

    @property
    def erased_below(self) -> int:
        """A drop from 0 is a user's deletion. Below this `seq` the marks go too, and no copy of a row may remain."""
        return max((high for low, high in self.drops if low == 0), default=0)

    @property
    def only_adds_rows(self) -> bool:
        if self.status or self.drops or self.consumed or self.marks or self.listing or self.usage:
            return False
        return self.floor is None and self.base is None and self.due is None

    def extend(self, later: "Append") -> None:
        """Take in the conversation's next append, so that one write carries both."""
        self.rows += later.rows
        self.status = later.status or self.status
        self.floor = later.floor or self.floor
        self.drops += later.drops
        self.consumed += later.consumed
        self.base = later.base or self.base
        self.marks += later.marks
        self.due = self.due if later.due is None else later.due
        self.listing = later.listing or self.listing
        self.usage += later.usage
