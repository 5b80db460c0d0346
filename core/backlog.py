"""What clients have asked and the conversation has not yet dealt with, because something must be recalled first.

Order is kept: a stop must not overtake the send that it is meant for. For a short conversation, and for nearly all
that is asked of a long one, nothing needs recalling and an item leaves in the event that brought it.
"""

from typing import TypeAlias

from msgspec import Struct

from perdure.core import events as e
from perdure.core import needs
from perdure.core.gate import Gate
from perdure.core.inputs import Input, Unreadable
from perdure.core.log import Recall
from perdure.core.state.fold import State
from perdure.core.state.turn import Turn


class Ask(Struct, frozen=True):
    """An input that came through this process."""

    input: Input


class Mail(Struct, frozen=True):
    """An input that another process left in the inbox."""

    input: Input | Unreadable


class TakeOver(Struct, frozen=True):
    """Stands behind the mail that was there at a claim, which may hold a stop or a tool's result."""

    cut: Turn | None


Item: TypeAlias = Ask | Mail | TakeOver | e.ViewerEvent


class Backlog:
    def __init__(self, state: State, gate: Gate) -> None:
        self._state = state
        self._gate = gate
        self.items: list[Item] = []
        self._recalling: set[Recall] = set()

    @property
    def holds_takeover(self) -> bool:
        return TakeOver in map(type, self.items)

    def add(self, item: Item) -> None:
        self.items.append(item)

    def add_first(self, item: Item) -> None:
        self.items.insert(0, item)

    def take(self, *, owned: bool) -> Item | None:
        """The next item, if the state has all that it needs."""
        if not self.items:
            return None
        recall = self._need(self.items[0], owned=owned)
        if recall:
            self.recall(recall)
            return None
        return self.items.pop(0)

    def recall(self, recall: Recall) -> None:
        if recall not in self._recalling:
            self._recalling.add(recall)
            self._gate.emit(recall)

    def recalled(self, recall: Recall) -> None:
        self._recalling.discard(recall)

    def _need(self, item: Item, *, owned: bool) -> Recall | None:
        if not self._state.base:
            return None
        match item:
            case Ask() | Mail() if owned:
                return needs.input(self._state, item.input)
            case e.SocketOpened():
                return needs.socket(self._state, item)
            case e.StreamOpened():
                return needs.stream(self._state, item)
        return None
