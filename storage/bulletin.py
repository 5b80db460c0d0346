"""When `Store.news` looks for mail and orphans, and when it returns.

A *survey* is one look at the store. There is one every `PAUSE`, and sooner if something prompts it. Word that another
node has changed a conversation needs no survey, and is passed on at once.
"""

from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import suppress

import anyio

from perdure.storage.store import Key, News, StoreUnavailable

PAUSE = 0.5
"""Seconds between surveys when nothing prompts one."""


class Bulletin:
    def __init__(self, survey: Callable[[Collection[str]], Awaitable[News]]) -> None:
        self._survey = survey
        self._agents: Collection[str] = ()
        self._changed: set[Key] = set()
        self._survey_at = float("-inf")
        self._wake: Callable[[], object] = lambda: None

    def prompt(self) -> None:
        """There may be new mail or orphans: survey now."""
        self._survey_at = float("-inf")
        self._wake()

    def changed(self, keys: Iterable[Key]) -> None:
        self._changed.update(key for key in keys if key[0] in self._agents)
        if self._changed:
            self._wake()

    async def wait(self, agents: Collection[str]) -> News:
        self._agents = frozenset(agents)
        while True:
            news = News()
            if anyio.current_time() >= self._survey_at:
                self._survey_at = anyio.current_time() + PAUSE
                with suppress(StoreUnavailable):
                    news = await self._survey(agents)
            elif not self._changed:
                woken = anyio.Event()
                self._wake = woken.set
                with anyio.CancelScope(deadline=self._survey_at):
                    await woken.wait()
            news.changed = self._changed
            self._changed = set()
            if news.changed or news.mail or news.orphans:
                return news
