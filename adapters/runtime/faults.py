"""What an exception out of the app's code means."""

import asyncio

import anyio

NEEDS_ASYNCIO = (
    "{what} needs asyncio, and `perdure serve` runs on trio. "
    "Serve the agent with the ASGI app, perdure.adapters.App, under uvicorn."
)
_ASYNCIO_SIGNS = ("no running event loop", "no current event loop", "trio.run received unrecognized yield")


def is_fault(error: BaseException) -> bool:
    """Whether a user's code failed. A `sys.exit`, or another task's cancellation, must not stop the node."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_fault, error.exceptions))
    if type(error).__module__ == "asyncio.exceptions" and isinstance(error, anyio.get_cancelled_exc_class()):
        task = asyncio.current_task()
        return task is not None and not task.cancelling()
    return not isinstance(error, (anyio.get_cancelled_exc_class(), KeyboardInterrupt, GeneratorExit))


def needs_asyncio(error: BaseException) -> bool:
    if not isinstance(error, RuntimeError | TypeError) or not any(sign in str(error) for sign in _ASYNCIO_SIGNS):
        return False
    return getattr(anyio.get_cancelled_exc_class(), "__module__", "").startswith("trio")
