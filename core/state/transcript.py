"""A conversation's finished messages, as a tree.

Messages are numbered in the order in which they were stored, and each has the one before it as its parent. A
regenerate or an edit starts a new branch, and removes nothing. The transcript is the one branch that is current, and
the messages that share a parent are versions of one another.

A message stays in the row that brought it. After a load from a checkpoint, the branch is known in full, as numbers,
but older messages are in memory only once they have been recalled.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from perdure.core.state.tree import NO_PARENT, Tree
from perdure.core.text import Json, loads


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
    at: float
    """When a user's message was taken, or a reply ended."""


class Transcript:
    def __init__(self, tree: Tree | None = None, ranges: Iterable[tuple[int, int]] = ()) -> None:
        self.tree = tree or Tree()
        self.branch = _numbers_in(ranges)
        """The numbers of the current branch's messages. They rise, since a parent is older than its child."""
        self.archived: list[int] = []
        """The messages that have left the branch, in the order in which they left. Some may be back."""
        self.in_memory: dict[int, Message] = {}
        self._numbers: dict[str, list[int]] = {}
        """The messages in memory with each id, oldest first. An edit gives an id to a second message."""
        self.held_from = len(self.branch)
        """From this position on, all of the branch is in memory."""

    def __len__(self) -> int:
        return len(self.branch)

    @property
    def count(self) -> int:
        """How many messages the tree has."""
        return self.tree.count

    @property
    def last(self) -> int | None:
        """The number of the branch's last message."""
        return self.branch[-1] if self.branch else None

    @property
    def first_id(self) -> str | None:
        """The id of the branch's first message, if it is in memory."""
        first = self.in_memory.get(self.branch[0]) if self.branch else None
        return first.place.id if first else None

    def is_on_branch(self, number: int) -> bool:
        position = bisect_left(self.branch, number)
        return position < len(self.branch) and self.branch[position] == number

    def number(self, id: str | None) -> int | None:
        """The message in memory that an id means: the one on the branch, or else the newest."""
        numbers = self._numbers.get(id or "")
        if not numbers:
            return None
        return next(filter(self.is_on_branch, reversed(numbers)), numbers[-1])

    def off_branch(self, id: str | None) -> Message | None:
        """The message that an id means, if it is on a branch that was left."""
        number = self.number(id)
        return None if number is None or self.is_on_branch(number) else self.in_memory[number]

    def position(self, id: str | None) -> int | None:
        """Where the message with this id is on the branch, if it is there and in memory."""
        number = self.number(id)
        if number is None or not self.is_on_branch(number):
            return None
        return bisect_left(self.branch, number)

    def message(self, position: int) -> Json:
        message: Json = loads(self.in_memory[self.branch[position]].body)
        return message

    def bodies(self, start: int = 0, stop: int | None = None) -> list[bytes]:
        """The branch's messages between two positions."""
        in_memory = self.in_memory
        return [in_memory[number].body for number in self.branch[start:stop]]

    def after(self, number: int) -> list[Message]:
        """The branch's messages after the one with this number."""
        in_memory = self.in_memory
        return [in_memory[later] for later in self.branch[self.position_after(number) :]]

    def position_after(self, number: int) -> int:
        return bisect_left(self.branch, number + 1)

    def absent(self, start: int = 0, stop: int | None = None) -> list[int]:
        """The numbers of those that must be recalled first."""
        stop = self.held_from if stop is None else min(stop, self.held_from)
        return [number for number in self.branch[start:stop] if number not in self.in_memory]

    def archive(self) -> list[bytes]:
        """The messages that are not on the branch."""
        gone = [number for number in dict.fromkeys(self.archived) if not self.is_on_branch(number)]
        return [self.in_memory[number].body for number in gone]

    # For the fold

    def add(self, id: str, body: bytes, seq: int, at: float, slot: int = 0) -> Message:
        parent = self.branch[-1] if self.branch else NO_PARENT
        number = self.tree.add(parent)
        message = Message(Place(id, number, parent, slot), seq, body, at)
        self._hold(message)
        self.branch.append(number)
        return message

    def cut(self, keep: int, rejoined: Sequence[tuple[int, int]] = ()) -> None:
        """Keep the first messages on the branch, and put older ones back after them."""
        self.archived += self.branch[keep:]
        self.branch[keep:] = _numbers_in(rejoined)
        self.held_from = len(self.branch) if rejoined else min(keep, self.held_from)
        self._note_what_is_held()

    def restore(self, messages: Iterable[Message], archived: Iterable[int] = ()) -> None:
        """Take in what was recalled from before the checkpoint."""
        for message in messages:
            self._hold(message)
        self.archived[:0] = archived
        self._note_what_is_held()

    def _hold(self, message: Message) -> None:
        id, number, _, _ = message.place
        if number not in self.in_memory:
            insort(self._numbers.setdefault(id, []), number)
        self.in_memory[number] = message

    def _note_what_is_held(self) -> None:
        while self.held_from and self.branch[self.held_from - 1] in self.in_memory:
            self.held_from -= 1


class Bodies(Sequence[bytes]):
    """The transcript as it is now, whatever becomes of it. Nothing is copied until it is read."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._length = len(transcript)
        self._last = transcript.branch[-1] if transcript.branch else NO_PARENT

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        return self._all[index]

    def __eq__(self, other: object) -> bool:
        return self._all == other

    def __reversed__(self) -> Iterator[bytes]:
        number = self._last
        while number != NO_PARENT:
            message = self._transcript.in_memory[number]
            yield message.body
            number = message.place.parent

    @cached_property
    def _all(self) -> list[bytes]:
        return [*reversed(self)][::-1]


def _numbers_in(ranges: Iterable[tuple[int, int]]) -> list[int]:
    numbers: list[int] = []
    for start, stop in ranges:
        numbers += range(start, stop)
    return numbers


def as_ranges(numbers: Sequence[int]) -> list[tuple[int, int]]:
    """Rising numbers as ranges, each with its start and without its end."""

    def skipped_before(position: int) -> int:
        return numbers[position] - position

    ranges: list[tuple[int, int]] = []
    start = 0
    while start < len(numbers):
        stop = bisect_right(range(len(numbers)), skipped_before(start), lo=start, key=skipped_before)
        ranges.append((numbers[start], numbers[stop - 1] + 1))
        start = stop
    return ranges
