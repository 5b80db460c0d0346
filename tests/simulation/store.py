"""The store contract in memory: a database, and each node's handle on it. `link.py` puts the faults in between."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from math import inf

from perdure.core.log import Append, Mark, Row, Span, Status
from perdure.storage import payloads
from perdure.storage.store import Claim, Found, Key, News, Overview, Write


class Log:
    """One conversation."""

    def __init__(self) -> None:
        self.rows: dict[int, Row] = {}
        """Without their payloads, as in a real store."""
        self.cuts: dict[int, bytes] = {}
        self.payloads: dict[bytes, bytes] = {}
        self.marks: dict[str, Mark] = {}
        self.inbox: dict[str, bytes] = {}
        self.status: Status = "empty"
        self.head = 0
        self.floor = 0
        self.base = 0
        self.due = inf
        self.epoch = 0
        self.owner: Handle | None = None
        self.updated_at = 0.0
        self.floors: list[tuple[float, int]] = []
        """When the floor moved, and to where."""

    def read(self, after: int) -> list[Row]:
        if after:
            return self.whole(seq for seq in self.rows if seq > after)
        return self.whole(seq for seq, row in self.rows.items() if seq >= self.base and (row.kept or seq >= self.floor))

    def whole(self, seqs: Iterable[int]) -> list[Row]:
        return [self._with_payloads(self.rows[seq]) for seq in seqs if seq in self.rows]

    def _with_payloads(self, row: Row) -> Row:
        if row.seq not in self.cuts:
            return row
        return row._replace(body=payloads.restore(row.body, self.cuts[row.seq], self.payloads))

    def has(self, append: Append) -> bool:
        return bool(append.rows) and append.rows[-1].seq <= self.head

    def apply(self, append: Append, now: float = 0.0) -> None:
        cut = payloads.cut(append.rows)
        self.cuts |= cut.cuts
        for digest, payload in cut.payloads.items():
            self.payloads.setdefault(digest, bytes(payload))
        for row in cut.rows:
            self.rows[row.seq] = row
            self.head = row.seq
        self.marks |= {mark.name: mark for mark in append.marks}
        for low, high in append.drops:
            self.rows = {seq: row for seq, row in self.rows.items() if not low <= seq < high}
        erased_below = append.erased_below
        if erased_below:
            self.marks = {name: mark for name, mark in self.marks.items() if mark.seq >= erased_below}
        for id in append.consumed:
            self.inbox.pop(id, None)
        if append.status or append.floor:
            self.updated_at = now
        if append.floor:
            self.floors.append((now, append.floor))
        self.status = append.status or self.status
        self.floor = append.floor or self.floor
        self.base = append.base or self.base
        self.due = self.due if append.due is None else append.due

    def expire(self, before: float) -> int:
        """Delete the chunks that had been out of use since `before`."""
        below = max((floor for at, floor in self.floors if at <= before), default=0)
        if self.updated_at <= before and self.status not in ("running", "waiting"):
            below = self.head + 1
        count = len(self.rows)
        self.rows = {seq: row for seq, row in self.rows.items() if row.kept or seq >= below}
        return count - len(self.rows)

    @property
    def has_live_owner(self) -> bool:
        return self.owner is not None and self.owner.leased

    def needs_owner(self, now: float) -> bool:
        return self.status == "running" or bool(self.inbox) or self.due <= now


class Database:
    def __init__(self, now: Callable[[], float], *, shared: bool) -> None:
        self.now = now
        self.shared = shared
        self.logs: dict[Key, Log] = {}

    def log(self, key: Key) -> Log:
        if key not in self.logs:
            self.logs[key] = Log()
        return self.logs[key]

    def on_claim(self, by: "Handle", key: Key) -> None:
        """For the oracles, as are the next four."""

    def on_post(self) -> None: ...

    def on_write(self, by: "Handle", key: Key, append: Append) -> None: ...

    def on_release(self, by: "Handle", key: Key) -> None: ...

    def on_expiry(self, key: Key) -> None: ...


class Handle:
    """What each call of `Store` does at the instant that it reaches the database."""

    def __init__(self, database: Database, name: str) -> None:
        self._database = database
        self.name = name
        self.leased = True
        """False once the other nodes take this one for dead."""

    def read(self, after: Mapping[Key, int]) -> dict[Key, list[Row]]:
        logs = self._database.logs
        found = {key: logs[key].read(seq) for key, seq in after.items() if key in logs}
        return {key: rows for key, rows in found.items() if rows}

    def read_kept(self, key: Key) -> list[Row]:
        log = self._database.logs.get(key, Log())
        return log.whole(seq for seq, row in log.rows.items() if row.kept)

    def find(self, key: Key, spans: Sequence[Span]) -> Found:
        log = self._database.logs.get(key, Log())
        names = [name for name in sorted(log.marks) if any(span.first <= name <= span.last for span in spans)]
        marks = [log.marks[name] for name in names]
        return Found(marks, log.whole(sorted({mark.seq for mark in marks})))

    def claim(self, after: Mapping[Key, int]) -> dict[Key, Claim]:
        claims = {}
        for key, seq in after.items():
            log = self._database.log(key)
            if log.owner is self or not log.has_live_owner:
                log.owner = self
                log.epoch += 1
                claims[key] = Claim(log.epoch, log.read(seq), [*log.inbox.values()])
                self._database.on_claim(self, key)
        return claims

    def commit(self, writes: Sequence[Write], creates: Collection[Key] = ()) -> set[Key]:
        self.claim({key: 0 for key in creates if self._database.log(key).epoch == 0})
        stale = set()
        for key, epoch, append in writes:
            log = self._database.log(key)
            if not self.holds(log, epoch):
                stale.add(key)
            elif not log.has(append):
                self._database.on_write(self, key, append)
                log.apply(append, self._database.now())
        return stale

    def holds(self, log: Log, epoch: int) -> bool:
        return log.owner is self and log.epoch == epoch

    def release(self, epochs: Mapping[Key, int]) -> None:
        for key, epoch in epochs.items():
            log = self._database.log(key)
            if log.owner is self and log.epoch == epoch:
                log.owner = None
                self._database.on_release(self, key)

    def post(self, key: Key, id: str, body: bytes) -> None:
        self._database.log(key).inbox.setdefault(id, body)
        self._database.on_post()

    def inbox(self, keys: Collection[Key]) -> dict[Key, list[bytes]]:
        logs = self._database.logs
        return {key: [*logs[key].inbox.values()] for key in keys if key in logs and logs[key].inbox}

    def survey(self, agents: Collection[str], epochs: Mapping[Key, int]) -> News:
        """`epochs` are the claims that the node has heard of. Any other that it holds is as good as ownerless."""
        mail, orphans = [], []
        for key, log in self._database.logs.items():
            if key[0] not in agents or not log.needs_owner(self._database.now()):
                continue
            if log.owner is self and epochs.get(key) == log.epoch:
                mail += [key] if log.inbox else []
            elif log.owner is self or not log.has_live_owner:
                orphans.append(key)
        return News(mail=in_order(mail), orphans=in_order(orphans))

    def unserved(self, agents: Collection[str]) -> dict[str, int]:
        counts: dict[str, int] = {}
        for (agent, _), log in self._database.logs.items():
            if agent not in agents and log.needs_owner(self._database.now()) and not log.has_live_owner:
                counts[agent] = counts.get(agent, 0) + 1
        return counts

    def expire(self, age: float) -> int:
        total = 0
        for key, log in self._database.logs.items():
            count = log.expire(before=self._database.now() - age)
            if count:
                self._database.on_expiry(key)
                total += count
        return total

    def conversations(self, agent: str | None, after: Key | None, limit: int) -> list[Overview]:
        logs = self._database.logs
        keys = [key for key in sorted(logs) if agent in (None, key[0]) and (after is None or key > after)]
        used = [key for key in keys if logs[key].status != "empty"]
        return [Overview(*key, logs[key].status, logs[key].updated_at) for key in used[:limit]]


def in_order(keys: Collection[Key]) -> set[Key]:
    """A set whose order does not depend on the process's hash seed."""
    return dict.fromkeys(keys).keys()
