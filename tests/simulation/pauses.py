"""Where a node waits for the outside: the store, the model, a tool, a hook. The world says how each wait ends."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import trio

Order = tuple[Any, ...]
"""How a wait ends: a word, and perhaps arguments."""


class Injected(Exception):
    """A failure that the world caused. Any other that the runtime logs is a fault of its own."""


class Pause:
    def __init__(self, due: str, faults: Sequence[Order]) -> None:
        self.orders = [(due,), *faults]
        """The first comes in the end. The others may come in its place."""
        self.order: Order = ()
        self.ended = trio.Event()

    @property
    def words(self) -> set[str]:
        return {order[0] for order in self.orders}


class Pauses:
    def __init__(self) -> None:
        self._pending: list[Pause] = []
        self._over = False

    async def wait(self, due: str, faults: Sequence[Order] = ()) -> Order:
        pause = Pause(due, faults)
        if not self._over:
            self._pending.append(pause)
            try:
                await pause.ended.wait()
            finally:
                self._pending = [other for other in self._pending if other is not pause]
        if self._over:
            raise Injected("the process is dead")
        return pause.order

    def steps(self, node: int, *, faults: bool) -> Iterator[Order]:
        """Each is a word, the node, the place among the waits that this word can end, and the order's arguments."""
        earlier = Counter[str]()
        for pause in self._pending:
            for word, *arguments in pause.orders[1:] if faults else pause.orders[:1]:
                yield word, node, earlier[word], *arguments
            earlier.update(pause.words)

    def end(self, word: str, at: int = 0, *arguments: Any) -> None:
        pause = [pause for pause in self._pending if word in pause.words][at]
        pause.order = word, *arguments
        pause.ended.set()

    def end_all(self) -> None:
        """The process is dead. Even a task that is shielded from cancellation gets no further."""
        self._over = True
        for pause in self._pending:
            pause.ended.set()
