"""A process that owns conversations A and B, for tests to kill and freeze."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import trio

from perdure.storage import open_store
from tests.storage.writes import A, B, begin, chunks, eventually, write


def start_owner(url, lease=3600, environment=(), stderr=None):
    """Once sent a line, it writes rows 2 and 3 of both and prints whether each was accepted."""
    return subprocess.Popen(
        [sys.executable, "-m", "tests.storage.owner", url, str(lease)],
        cwd=Path(__file__).parents[2],
        env=os.environ | dict(environment),
        text=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
    )


@contextmanager
def owner_process(url, lease=3600, environment=()):
    """Gives the process once it owns both, and kills it at the end."""
    with start_owner(url, lease, environment) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            yield process
        finally:
            process.kill()


async def main(url, lease):
    async with open_store(url, lease=float(lease)) as store:
        epochs = {key: await begin(store, key) for key in (A, B)}
        await write(store, A, epochs[A], chunks(2))
        if url.startswith("sqlite") and os.fork() == 0:  # a child that outlives it, until the test closes stdin
            os.read(0, 1)
            os._exit(0)
        print("ready", flush=True)
        await trio.to_thread.run_sync(sys.stdin.readline)

        async def add_rows():
            return [await write(store, key, epoch, chunks(2, 3)) for key, epoch in epochs.items()]

        print(*await eventually(add_rows), flush=True)


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
