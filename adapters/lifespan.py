"""`lifespan=`: opens an agent's pools and clients before its first turn, and closes them after its last."""

import inspect
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Any, TypeAlias

Lifespan: TypeAlias = Callable[[], AbstractAsyncContextManager[Any]]

_FORM = "lifespan= takes a function with no arguments that returns an async context manager"


def check_lifespan(lifespan: object) -> None:
    if lifespan is None:
        return
    is_opened_already = isinstance(lifespan, AbstractAsyncContextManager) and not isinstance(lifespan, type)
    if is_opened_already or not callable(lifespan):
        raise TypeError(f"{_FORM}, not {lifespan!r}. Pass the function itself, without calling it.")
    if inspect.isasyncgenfunction(lifespan) or inspect.iscoroutinefunction(lifespan):
        raise TypeError(f"{_FORM}. Have it `yield`, and decorate it with @contextlib.asynccontextmanager.")
    try:
        inspect.signature(lifespan).bind()
    except TypeError as error:
        raise TypeError(f"{_FORM}, and this one is {error}.") from None


@asynccontextmanager
async def open_lifespans(lifespans: Mapping[str, Lifespan | None]) -> AsyncIterator[dict[str, Any]]:
    """What each agent's lifespan yields, by the agent's name. One that agents share is opened once."""
    opened: dict[Lifespan | None, Any] = {None: None}
    async with AsyncExitStack() as stack:
        for lifespan in lifespans.values():
            if lifespan and lifespan not in opened:
                opened[lifespan] = await stack.enter_async_context(_entered(lifespan))
        yield {agent: opened[lifespan] for agent, lifespan in lifespans.items()}


def _entered(lifespan: Lifespan) -> AbstractAsyncContextManager[Any]:
    context = lifespan()
    if not isinstance(context, AbstractAsyncContextManager):
        raise TypeError(f"{_FORM}, and {lifespan!r} returned {context!r}.")
    return context
