"""What every part of the runtime takes from the process that it runs in: a clock, tasks, threads and the store."""

import logging
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine, Mapping
from typing import Any, Literal, TypeVar

import anyio
from anyio.abc import TaskGroup

from perdure.adapters.mcp.connections import Connections
from perdure.adapters.metrics import Metrics
from perdure.adapters.telemetry import log, log_exception
from perdure.storage import Store, StoreUnavailable
from perdure.storage.loops import asyncio_loop

T = TypeVar("T")

TOOL_THREADS = 1024
FIRST_RETRY_SECONDS = 0.025
MAX_RETRY_SECONDS = 0.5


class ShuttingDown(RuntimeError):
    """The runtime has handed its conversations over, or has closed. An input that was on its way may still be taken."""

    def __init__(self) -> None:
        super().__init__("This runtime has handed its conversations over, or has closed.")


async def persistently(call: Callable[[], Awaitable[T]]) -> T:
    """Repeat a store call until the store is back. Each is safe to repeat."""
    delay = 0.0
    while True:
        try:
            return await call()
        except StoreUnavailable as error:
            if not delay:
                log(logging.WARNING, "store unavailable", reason=str(error))
            delay = min(MAX_RETRY_SECONDS, 2 * delay or FIRST_RETRY_SECONDS)
            await anyio.sleep(delay)


class Process:
    def __init__(self, store: Store, tasks: TaskGroup, metrics: Metrics, resources: Mapping[str, Any]) -> None:
        self.store = store
        self.metrics = metrics
        self.resources = resources
        """What each agent's lifespan yielded, by the agent's name."""
        self.mcp = Connections(self.spawn)
        self.threads = anyio.CapacityLimiter(TOOL_THREADS)
        self._stage: Literal["serving", "closing", "closed"] = "serving"
        self._tasks = tasks
        self._warming: anyio.Event | None = None
        loop = asyncio_loop()
        self._clock = loop.time if loop else anyio.current_time  # anyio would look for the loop at every reading
        # Wall time for the log, on a clock that cannot step backwards for the timers.
        self._epoch = time.time() - self._clock()

    def now(self) -> float:
        return self._epoch + self._clock()

    @property
    def closing(self) -> bool:
        """Whether the handover has begun. From then on no conversation is claimed."""
        return self._stage != "serving"

    @property
    def closed(self) -> bool:
        return self._stage == "closed"

    def begin_closing(self) -> None:
        if not self.closing:
            self._stage = "closing"

    def close(self) -> None:
        self._stage = "closed"

    def spawn(self, what: str, job: Callable[..., Awaitable[object]], *args: Any) -> None:
        """Run a job whose failure must harm nothing else."""

        async def contained() -> None:
            try:
                await job(*args)
            except ShuttingDown:
                pass
            except Exception as error:
                log_exception(f"{what} failed", error)

        if not self._tasks.cancel_scope.cancel_called:
            self._tasks.start_soon(contained, name=what)

    def spawn_vital(self, job: Callable[..., Coroutine[Any, Any, object]], *args: Any) -> None:
        """Run a job whose failure ends the runtime."""
        self._tasks.start_soon(job, *args)

    def warm_up(self, jobs: Collection[Callable[[], object]]) -> None:
        """Run imports and the like in a thread, so that the first turn does not wait for them."""
        warmed = anyio.Event()
        self._warming = warmed

        async def run() -> None:
            try:
                for job in jobs:
                    await anyio.to_thread.run_sync(job, abandon_on_cancel=True)
            finally:
                self._warming = None
                warmed.set()

        self.spawn("warming up", run)

    async def warmed(self) -> None:
        if self._warming:
            await self._warming.wait()
