"""The store contract. `tests/storage/test_contract.py` holds every implementation to it."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from attrs import Factory, astuple, define, field, frozen

from perdure.core.log import Append, Mark, Row, Span, Status, Usage
from perdure.core.text import Json, loads, mend

Key: TypeAlias = tuple[str, str]
"""An agent's name and a conversation's name. Neither holds a control character."""

CLOSED = "The store is closed. Use it inside `async with open_store(...)`."
READ_ONLY = "This store was opened as an observer, which can only read."
DUE_AT_ONCE = 1000
MOST_TOKENS = 2**31 - 1


class StoreError(Exception):
    """The store cannot be opened or used, and trying again will not help. The message says what to do."""


class StoreUnavailable(Exception):
    """The store is down, full or out of reach. The call may have taken effect; repeating it unchanged is safe."""


class Write(NamedTuple):
    key: Key
    epoch: int
    append: Append


@frozen
class Claim:
    epoch: int
    rows: list[Row]
    """As `read` gives them, and complete: no earlier owner can add another."""
    inbox: list[bytes]


@frozen
class Found:
    marks: list[Mark]
    """In order of name."""
    rows: list[Row]
    """The rows that the marks name, each once, in order."""


@define
class News:
    changed: set[Key] = Factory(set)
    """Another node wrote to these. Only a hint: readers re-check on a timer."""
    mail: set[Key] = Factory(set)
    """This node owns these, and their inbox is not empty."""
    orphans: set[Key] = Factory(set)
    """These are running, have mail or are due, and have no live owner."""
    only_due: set[Key] = Factory(set)
    """The orphans that are due, and neither run nor have mail. At most `DUE_AT_ONCE` come, the longest due first."""


@frozen
class Overview:
    agent: str
    name: str
    status: Status
    updated_at: float
    """When the status last changed or a turn last began, in Unix time."""
    owner: str | None = None
    title: str | None = None
    metadata: Json = field(factory=dict, hash=False)


class Recency(NamedTuple):
    """A place in the order of `Store.recent`. The name breaks ties, which every group commit makes."""

    updated_at: float
    name: str


@frozen
class Sums:
    """What model requests add up to."""

    requests: int = 0
    estimated_requests: int = 0
    """How many of them have estimated counts, as they were cut before the provider gave its own."""
    input_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0

    def plus(self, other: "Sums") -> "Sums":
        return Sums(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))


class Store(Protocol):
    """One node's handle on the logs. Any method may raise `StoreUnavailable`, and calls may overlap."""

    @property
    def shared(self) -> bool:
        """Whether other nodes can use the same store."""

    @property
    def reachable(self) -> bool:
        """False while commits fail, as on a full disk, or the store is out of touch.

        A shared store may only be restarting, so there it must have lasted for longer than the lease.
        """

    @property
    def outages(self) -> int:
        """How often this node has lost touch with the store. What answers afterwards may be a lagging replica."""

    async def read(self, after: Mapping[Key, int]) -> dict[Key, list[Row]]:
        """Each conversation's rows past a `seq`, in order, from one snapshot. Those with none are left out.

        A read from 0 is a load: it skips every row below the conversation's base, and unkept rows below its floor.
        Reading creates nothing.
        """

    async def read_kept(self, key: Key) -> list[Row]:
        """Every kept row of a conversation, also those below its base, in order and from one snapshot."""

    async def find(self, key: Key, spans: Sequence[Span]) -> Found:
        """The marks in these spans, from one snapshot. The cost follows what is found, not the log's length."""

    async def claim(self, after: Mapping[Key, int]) -> dict[Key, Claim]:
        """Become the writer of each conversation that has no other live owner, under a higher epoch than any before.

        Those that another live node owns are left out.
        """

    def presume(self, key: Key) -> Claim | None:
        """Claim a conversation that seems to be new, with no call. None if this store has nothing to gain by that.

        The first commit creates it. If any node has claimed it before then, that write is stale.
        """

    async def commit(self, writes: Sequence[Write]) -> set[Key]:
        """Durably apply at most one write per conversation, in one transaction.

        Returns the conversations whose epoch is stale; nothing was written to those. A repeated write is applied once.
        In a shared store a write is also stale if it does not follow on from the stored log. A commit that is
        cancelled may still be applied.
        """

    async def release(self, epochs: Mapping[Key, int]) -> None:
        """Give conversations up, so that any node can claim them at once. A stale epoch is ignored."""

    async def post(self, key: Key, id: str, body: bytes) -> None:
        """Durably leave an input for the conversation's owner, present or next. An `id` still waiting is ignored."""

    async def inbox(self, keys: Collection[Key]) -> dict[Key, list[bytes]]:
        """The posted inputs that no write has consumed, oldest first. Empty inboxes are left out."""

    async def news(self, agents: Collection[str]) -> News:
        """Wait until there is news of these agents' conversations. One task calls this, in a loop.

        Mail and orphans are reported again, after a pause, for as long as they last.
        """

    async def unserved(self, agents: Collection[str]) -> dict[str, int]:
        """For each agent but these: how many of its conversations are orphans. Agents with none are left out."""

    async def expire(self, age: float) -> int:
        """Delete unkept rows that ended turns wrote, once the conversation has been idle for `age` seconds.

        Rows below the floor also go while it is in use, one to two `age`s after the floor moved. Returns the count.
        """

    async def conversations(self, agent: str | None, *, after: Key | None = None, limit: int = 100) -> list[Overview]:
        """A page of the conversations that are not empty, ordered by key."""

    async def recent(self, agent: str, owner: str | None, after: Recency | None, limit: int) -> list[Overview]:
        """A page of one owner's conversations that are not empty, or of everyone's, the most recent first."""

    async def belonging_to(self, owner: str, after: Key, limit: int) -> list[Overview]:
        """A page of one owner's conversations with every agent, also the empty ones, ordered by key."""

    async def usage(self, agent: str, owner: str | None, since: float, until: float) -> dict[str, Sums]:
        """For each model, the sums of one owner's requests, or of everyone's, with `since <= at < until`."""

    async def erase_usage(self, owner: str) -> None:
        """Delete one owner's requests to every agent, as thoroughly as a user's deletion does rows."""


def overview(
    agent: str, name: str, status: Status, at: float, owner: str | None, title: str | None, metadata: str | None
) -> Overview:
    """From the columns of the table `conversations`."""
    return Overview(agent, name, status, at, owner, title, loads(metadata or "{}"))


def storable(usage: Usage) -> Usage:
    """Providers choose these values. One that fits no column must not keep the rest of its write from the log."""
    at, model, estimated, *counts = usage
    return Usage(at, mend(model).replace("\0", ""), estimated, *(min(max(0, count), MOST_TOKENS) for count in counts))


def first_key(agent: str | None, after: Key | None) -> Key:
    """The lowest key that a page of `Store.conversations` may hold."""
    start = (agent or "", "")
    if after is None:
        return start
    # Keys have no control characters, so none lies between `after` and this.
    return max(start, (after[0], after[1] + "\x01"))
