"""What the producers of all frameworks are: a function that drives the framework for one attempt, and its terms."""

from collections.abc import AsyncIterable, Awaitable, Callable, Mapping
from typing import Any

from attrs import frozen

from perdure.adapters.frameworks.recorder import Recorder
from perdure.adapters.frameworks.tool_calls import Terms
from perdure.adapters.hooks import Hook, Turn, call_hook
from perdure.adapters.models.model import Model
from perdure.core.text import Json


@frozen
class FrameworkProducer:
    run: Callable[[Recorder, dict[str, Any]], Awaitable[None]]
    """Gets what `options` returned."""
    terms: Terms
    options: Hook[Turn, Mapping[str, Any]] | None
    summariser: Model | None = None

    @property
    def reads_history(self) -> bool:
        """A framework is given only what its model is shown. The app's `options` may read `turn.messages`."""
        return self.options is not None

    def __call__(self, turn: Turn) -> AsyncIterable[Json]:
        recorder = Recorder(turn, self.terms)

        async def work() -> None:
            options = dict(await call_hook(self.options, turn)) if self.options else {}
            await self.run(recorder, options)

        return recorder.chunks(work)


@frozen(kw_only=True)
class ErasingProducer(FrameworkProducer):
    erase: Callable[[str, str], Awaitable[None]]
    """Deletes what the framework itself has stored for an agent's conversation."""
