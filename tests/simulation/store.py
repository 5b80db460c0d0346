"""The store contract for one conversation, in memory."""

from perdure.core.log import Append, Row


class Store:
    def __init__(self) -> None:
        self.rows: dict[int, tuple[bool, bytes]] = {}
        self.head = self.floor = self.epoch = 0
        self.status = "empty"
        self.owner: int | None = None
        """The node with a live lease."""
        self.inbox: dict[str, bytes] = {}

    @property
    def orphaned(self) -> bool:
        return self.owner is None and (self.status == "running" or bool(self.inbox))

    def read(self, after: int) -> list[Row]:
        floor = 0 if after else self.floor
        return [Row(seq, *row) for seq, row in self.rows.items() if seq > after and (row[0] or seq >= floor)]

    def claim(self, node: int) -> int | None:
        if self.owner not in (None, node):
            return None
        self.owner = node
        self.epoch += 1
        return self.epoch

    def is_stale(self, epoch: int) -> bool:
        return epoch != self.epoch

    def apply(self, append: Append) -> None:
        for seq, kept, body in append.rows:
            self.rows[seq] = kept, body
        self.head = append.rows[-1].seq
        self.status = append.status or self.status
        self.floor = append.floor or self.floor
        for low, high in append.drops:
            self.rows = {seq: row for seq, row in self.rows.items() if not low <= seq < high}
        for id in append.consumed:
            self.inbox.pop(id, None)

    def release(self, epoch: int) -> None:
        if epoch == self.epoch:
            self.owner = None

    def expire(self) -> int:
        below = self.floor if self.status in ("running", "waiting") else self.head + 1
        before, self.rows = len(self.rows), {seq: row for seq, row in self.rows.items() if row[0] or seq >= below}
        return before - len(self.rows)
