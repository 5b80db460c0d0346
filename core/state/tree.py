"""The shape of the message tree, as numbers alone.

Nearly every message follows the one that was stored just before it. So only the exceptions are kept, and a checkpoint
carries them all: versions can be counted and chosen without reading an old message.
"""

from collections.abc import Iterable

NO_PARENT = -1


class Tree:
    def __init__(self, count: int = 0, offshoots: Iterable[tuple[int, int]] = ()) -> None:
        self.count = count
        self.offshoots: dict[int, int] = {}
        """The parent of each message that does not follow the one before it."""
        self._offshoots_of: dict[int, list[int]] = {}
        for number, parent in offshoots:
            self._note_offshoot(number, parent)

    def parent(self, number: int) -> int:
        return self.offshoots.get(number, number - 1)

    def versions(self, number: int) -> list[int]:
        """A message and the others with its parent, oldest first."""
        parent = self.parent(number)
        first = [] if parent + 1 in self.offshoots else [parent + 1]
        return first + self._offshoots_of.get(parent, [])

    def path(self, number: int) -> list[int]:
        """The branch that ends in this message."""
        path = []
        while number != NO_PARENT:
            path.append(number)
            number = self.parent(number)
        return path[::-1]

    def newest_under(self, number: int) -> int:
        """The last message that was stored on any branch through this one."""
        family = {number}
        for later in range(number + 1, self.count):
            if self.parent(later) in family:
                family.add(later)
        return max(family)

    def add(self, parent: int) -> int:
        number = self.count
        self.count += 1
        if parent != number - 1:
            self._note_offshoot(number, parent)
        return number

    def _note_offshoot(self, number: int, parent: int) -> None:
        self.offshoots[number] = parent
        self._offshoots_of.setdefault(parent, []).append(number)
