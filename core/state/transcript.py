"""A conversation's finished messages, as a tree.

Messages are numbered in the order in which they were stored, and each has the one before it as its parent. A
regenerate or an edit starts a new branch, and removes nothing. The transcript is the one branch that is current.

A message stays in the row that brought it. After a load from a checkpoint, the branch is known in full, as numbers,
but older messages are in memory only once they have been recalled.
"""

from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

from perdure.core.text import Json, loads

NO_PARENT = -1


class Place(NamedTuple):
    """Where a message is, in the tree and in its row."""

    id: str
    number: int
    parent: int
    slot: int
    """Which of the row's messages it is."""


class Message(NamedTuple):
    place: Place
    seq: int
    body: bytes
    """The JSON that clients are sent."""


class Transcript:
    def __init__(self, count: int = 0, ranges: Iterable[tuple[int, int]] = ()) -> None:
        self.count = count
        """How many messages the tree has."""
        self.branch: list[int] = []
        """The numbers of the current branch's messages. They rise, since a parent is older than its child."""
        for start, stop in ranges:
            self.branch += range(start, stop)
        self.archived: list[int] = []
        """The messages that have left the branch, in the order in which they left."""
        self.in_memory: dict[int, Message] = {}
        self._numbers: dict[str, int] = {}
        """The newest message in memory with each id. An edit gives an id to a second message."""
        self._has_branch = not self.branch

    def __len__(self) -> int:
        return len(self.branch)

    def number(self, id: str | None) -> int | None:
        return None if id is None else self._numbers.get(id)

    def position(self, id: str | None) -> int | None:
        """Where the message with this id is on the branch, if it is there and in memory."""
        number = self.number(id)
        if number is None:
            return None
        position = bisect_left(self.branch, number)
        is_on_branch = position < len(self.branch) and self.branch[position] == number
        return position if is_on_branch else None

    def message(self, position: int) -> Json:
        message: Json = loads(self.in_memory[self.branch[position]].body)
        return message

    def bodies(self, start: int = 0, stop: int | None = None) -> list[bytes]:
        """The branch's messages between two positions."""
        in_memory = self.in_memory
        return [in_memory[number].body for number in self.branch[start:stop]]

    def absent(self, start: int = 0, stop: int | None = None) -> list[int]:
        """The numbers of those that must be recalled first."""
        if self._has_branch:
            return []
        return [number for number in self.branch[start:stop] if number not in self.in_memory]

    def archive(self) -> list[bytes]:
        """The messages that a regenerate, an edit or `setMessages` took off the branch."""
        return [self.in_memory[number].body for number in self.archived]

    # For the fold

    def add(self, id: str, body: bytes, seq: int, slot: int = 0) -> Message:
        parent = self.branch[-1] if self.branch else NO_PARENT
        message = Message(Place(id, self.count, parent, slot), seq, body)
        self.in_memory[self.count] = message
        self._numbers[id] = self.count
        self.branch.append(self.count)
        self.count += 1
        return message

    def cut(self, keep: int) -> None:
        """Keep the first messages on the branch."""
        self.archived += self.branch[keep:]
        del self.branch[keep:]
        self._has_branch = not self.absent()

    def restore(self, messages: Iterable[Message], archived: Iterable[int] = ()) -> None:
        """Take in what was recalled from before the checkpoint."""
        for message in messages:
            id, number, _, _ = message.place
            self.in_memory[number] = message
            self._numbers[id] = max(number, self._numbers.get(id, number))
        self.archived[:0] = archived
        self._has_branch = not self.absent()


def as_ranges(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """Rising numbers as ranges, each with its start and without its end."""
    ranges: list[tuple[int, int]] = []
    for number in numbers:
        if ranges and ranges[-1][1] == number:
            ranges[-1] = (ranges[-1][0], number + 1)
        else:
            ranges.append((number, number + 1))
    return ranges
