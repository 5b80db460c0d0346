"""What a streaming conversation costs Postgres: `python -m benchmarks.sizing`. Linux only, as it reads /proc.

Real runtimes stream real turns, so the commits have their true shape, with claims, packing and each turn's records.
"""

import time
from contextlib import AsyncExitStack

import click
import trio

from benchmarks.sides import postgres_cpu
from perdure.adapters import Agent
from perdure.adapters.models import ScriptedModel
from perdure.adapters.runtime.runtime import Runtime
from perdure.storage import open_store
from tests.support.postgres import Postgres

ROWS = "SELECT sum(last) FROM (SELECT max(seq) AS last FROM perdure.log GROUP BY conversation) logs"
WAL = "SELECT pg_current_wal_lsn() - '0/0'"


async def converse(url, conversations, rate, tokens, remote):
    agent = Agent("chat", model=ScriptedModel("word " * tokens, rate=rate))

    async def turn(name, delay):
        await trio.sleep(delay)
        request = await owner.chat(agent, name).send("Hello")
        chunks = [chunk async for chunk in reader.chat(agent, name).follow(request)]
        assert "".join(chunk.get("delta", "") for chunk in chunks) == "word " * tokens

    async with AsyncExitStack() as stack:
        owner = await stack.enter_async_context(Runtime(agent, url))
        reader = await stack.enter_async_context(Runtime(agent, url)) if remote else owner
        async with trio.open_nursery() as nursery:
            for number in range(conversations):
                nursery.start_soon(turn, f"c{number}", number / conversations)


async def expire(url):
    async with open_store(url) as store:
        await store.expire(0)


@click.command(context_settings={"show_default": True})
@click.option("--conversations", default=(20, 400), multiple=True)
@click.option("--rate", default=50, help="Tokens a second in each.")
@click.option("--seconds", default=15, help="The length of each reply.")
def main(conversations, rate, seconds):
    """Postgres's CPU includes expiring the rows and a vacuum."""
    print("| Streams | Viewers on | Rows/s | Tokens a row | CPU a row, µs | WAL a row, B | Cores | WAL, MB/s |")
    print("|--:|---|--:|--:|--:|--:|--:|--:|")
    with Postgres(fsync=True) as postgres:
        for count in conversations:
            for remote in (False, True):
                url = postgres.create_database()
                trio.run(expire, url)  # creates the schema
                wal_before = int(postgres.sql(url, WAL))
                cpu_before = postgres_cpu(postgres)
                began = time.monotonic()
                trio.run(converse, url, count, rate, rate * seconds, remote)
                took = time.monotonic() - began
                trio.run(expire, url)
                postgres.sql(url, "VACUUM perdure.log, perdure.conversations")
                cpu = postgres_cpu(postgres) - cpu_before
                wal = int(postgres.sql(url, WAL)) - wal_before
                rows = int(postgres.sql(url, ROWS))
                cells = [count, "another node" if remote else "the owner", f"{rows / seconds:,.0f}"]
                cells += [f"{count * rate * seconds / rows:.1f}", f"{1e6 * cpu / rows:.0f}", f"{wal / rows:.0f}"]
                cells += [f"{cpu / seconds:.2f}", f"{wal / seconds / 1e6:.1f}"]
                print(f"| {' | '.join(map(str, cells))} |", "(fell behind)" if took > seconds + 3 else "", flush=True)


if __name__ == "__main__":
    main()
