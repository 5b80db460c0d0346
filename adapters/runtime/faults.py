"""What an exception out of the app's code means."""

import asyncio

import anyio

from perdure.storage.loops import asyncio_loop

_NEEDS_ASYNCIO = (
    "{what} needs asyncio, and runs on trio. Use asyncio.run, the ASGI app, or `perdure serve` without `--loop trio`."
)
_NEEDS_TRIO = "{what} needs trio, and runs on asyncio. Use trio.run, or `perdure serve --loop trio`."
_ASYNCIO_SIGNS = ("no running event loop", "no current event loop", "trio.run received unrecognized yield")
_TRIO_SIGNS = ("must be called from async context", "Task got bad yield")


def is_fault(error: BaseException) -> bool:
    """Whether a user's code failed. A `sys.exit`, or another task's cancellation, must not stop the node."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_fault, error.exceptions))
    if type(error).__module__ == "asyncio.exceptions" and isinstance(error, anyio.get_cancelled_exc_class()):
        task = asyncio.current_task()
        return task is not None and not task.cancelling()
    return not isinstance(error, (anyio.get_cancelled_exc_class(), KeyboardInterrupt, GeneratorExit))


def wrong_loop(error: BaseException, what: str) -> str | None:
    """What to tell the user, if the error says that their code was written for the other event loop."""
    signs, advice = (_TRIO_SIGNS, _NEEDS_TRIO) if asyncio_loop() else (_ASYNCIO_SIGNS, _NEEDS_ASYNCIO)
    if isinstance(error, RuntimeError | TypeError) and any(sign in str(error) for sign in signs):
        return advice.format(what=what)
    return None
