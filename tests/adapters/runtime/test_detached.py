import asyncio
from contextlib import asynccontextmanager

import anyio
import pytest

from perdure.adapters.runtime.detached import detached


def test_a_context_that_fails_in_its_own_task_ends_the_block_with_its_error():
    @asynccontextmanager
    async def failing():
        async def fail():
            raise OSError("the disk is gone")

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(fail)
            yield

    async def main():
        with pytest.RaisesGroup(OSError), anyio.fail_after(10):
            async with detached(failing()):
                await anyio.sleep_forever()
        await asyncio.sleep(0)  # the task is not left cancelled

    asyncio.run(main())
