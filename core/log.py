"""What the core asks of a store: an append-only list of rows for each conversation."""

from typing import Literal, NamedTuple, TypeAlias

from attrs import Factory, define

Status: TypeAlias = Literal["empty", "idle", "running", "waiting"]
"""`running` needs an owner even with no client. `waiting` waits for a person. `empty` was never used, or cleared."""


class Row(NamedTuple):
    seq: int
    """Starts at 1 and only rises. Dropped and expired rows leave gaps."""
    kept: bool
    """False for a reply's chunks, which may expire once the turn has ended."""
    body: bytes


@define
class Append:
    """Store all of this or none of it, then report `Committed(seq)` with the last row's `seq`."""

    rows: list[Row]
    status: Status | None = None
    """The conversation's new status, if it changed."""
    floor: int | None = None
    """If set: unkept rows below this `seq` belong to earlier turns, and a full read may leave them out."""
    drops: list[tuple[int, int]] = Factory(list)
    """After adding `rows`, delete every row with `low <= seq < high`. The new rows say all that those did."""
    consumed: list[str] = Factory(list)
    """Ids of posted inputs to remove from the inbox."""

    def extend(self, later: "Append") -> None:
        """Take in the conversation's next append, so that one write carries both."""
        self.rows += later.rows
        self.status = later.status or self.status
        self.floor = later.floor or self.floor
        self.drops += later.drops
        self.consumed += later.consumed
