"""Which event loop is running: trio and asyncio are woken, and cancelled, in different ways."""

import asyncio


def asyncio_loop() -> asyncio.AbstractEventLoop | None:
    """The loop of the calling task, or None if that is a trio task."""
    try:
        task = asyncio.current_task()
    except RuntimeError:
        return None
    return task.get_loop() if task else None
