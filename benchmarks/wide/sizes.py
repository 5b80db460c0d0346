"""One large case in a process of its own: `python -m benchmarks.wide.sizes CASE STORE SIZE`. It prints JSON.

Each case runs the real runtime on asyncio, checks its own result, and dies if it outgrows `MEMORY_CAP`.
"""

import asyncio
import json
import resource
import sqlite3
import statistics
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager

from perdure.adapters import Agent, Runtime, tool
from perdure.adapters.collector import collect_seldom
from perdure.adapters.models import Call, ScriptedModel
from perdure.storage import open_store

MEMORY_CAP = 2 * 2**30
WRITERS = 200
OWNED = 1000
"""How many conversations each owner has."""
PAGE = 50
NOTES = "These are the notes that I made on the topic "

Figures = dict[str, float]


@contextmanager
def measured(figures: Figures, name: str, count: int) -> Iterator[None]:
    """The CPU for each of `count` things, and the time for all."""
    began = time.monotonic()
    cpu = time.process_time()
    yield
    figures[f"{name}: CPU µs each"] = 1e6 * (time.process_time() - cpu) / count
    figures[f"{name}: seconds"] = time.monotonic() - began


async def for_each(count: int, job: Callable[[int], Awaitable[object]]) -> None:
    async def writer(numbers: range) -> None:
        for number in numbers:
            await job(number)

    await asyncio.gather(*(writer(range(first, count, WRITERS)) for first in range(WRITERS)))


async def children(store: str, count: int) -> Figures:
    """One step starts them all, and a viewer follows the parent. Each streams for a second, and shows its progress."""
    child = Agent("child", model=ScriptedModel(lambda request: f"{NOTES}{request.user_text}.", rate=10))
    calls = [Call("child", {"task": str(number)}) for number in range(count)]
    model = ScriptedModel([calls, "All done."])
    agent = Agent("parent", model=model, tools=[child.as_tool("Look.")], tool_call_concurrency=None)
    figures: Figures = {}
    await Agent("warm", model=ScriptedModel([calls[0], "Done."]), tools=[*agent.tools.values()]).generate("Import")
    async with Runtime(agent, store) as runtime:
        chat = runtime.chat(agent, "chat")
        with measured(figures, "children", count):
            request = await chat.send("Go")
            async for _ in chat.follow(request):
                pass
        result = await chat.result(request)
    assert [call.output for call in result.calls] == [f"{NOTES}{number}." for number in range(count)]
    return figures


async def timers(store: str, count: int) -> Figures:
    """Each is a send for later, in a conversation of its own. They all come due while no node is running."""
    fired = Counter[str]()
    all_fired = asyncio.Event()

    def reply(request) -> str:
        fired[request.user_text] += 1
        if len(fired) == count:
            all_fired.set()
        return "It is time."

    agent = Agent("chat", model=ScriptedModel(reply))
    due = time.time() + 86_400
    figures: Figures = {}
    async with Runtime(agent, store) as runtime:
        with measured(figures, "setting", count):
            await for_each(count, lambda n: runtime.chat(agent, f"c{n}").send(str(n), at=due))
    async with Runtime(agent, store):
        cpu = time.process_time()
        await asyncio.sleep(2)
        figures["waiting: CPU ms a second"] = 1000 * (time.process_time() - cpu) / 2
    assert not fired
    move_the_clock(due - time.time())
    with measured(figures, "firing", count):
        async with Runtime(agent, store):
            await all_fired.wait()
    assert set(fired.values()) == {1}
    return figures


def move_the_clock(seconds: float) -> None:
    now = time.time
    time.time = lambda: now() + seconds


async def listing(store: str, count: int) -> Figures:
    """The other conversations are only rows of the list's table, since a million real turns would take too long."""
    async with open_store(store):
        pass
    await add_conversations(store, count)
    agent = Agent("chat", model=ScriptedModel("Hello."))
    began = time.monotonic()
    async with Runtime(agent, store) as runtime:
        figures = {"start, ms": 1000 * (time.monotonic() - began)}
        names: list[str] = []
        times = []
        page = []
        for _ in range(OWNED // PAGE):
            began = time.monotonic()
            after = page[-1] if page else None
            page = await runtime.conversations(agent, owner="owner-7", order="recent", after=after, limit=PAGE)
            times.append(time.monotonic() - began)
            names += [overview.name for overview in page]
    assert names == [f"c{number}" for number in reversed(range(7, count + 1, count // OWNED))]
    return figures | {"first page, ms": 1000 * times[0], "median page, ms": 1000 * statistics.median(times)}


async def add_conversations(store: str, count: int) -> None:
    rows = f"""
        WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {count})
        INSERT INTO {{table}} (agent, name, status, updated_at, belongs_to, title)
        SELECT 'chat', 'c' || n, 'idle', {{time}}, 'owner-' || (n % {count // OWNED}), 'A title' FROM numbers
    """
    if store.startswith("sqlite"):
        with closing(sqlite3.connect(store.removeprefix("sqlite:///"))) as database, database:
            database.execute(rows.format(table="conversations", time="n"))
        return
    import asyncpg

    connection = await asyncpg.connect(store)
    await connection.execute(rows.format(table="perdure.conversations", time="to_timestamp(n)"))
    await connection.close()


@tool(idempotent=True)
async def look_up() -> str:
    """Look it up."""
    return "found"


async def untraced(store: str, count: int) -> Figures:
    """Each turn has two model requests and a tool call."""
    agent = Agent("chat", model=ScriptedModel([Call("look_up"), "word " * 100]), tools=[look_up])
    figures: Figures = {}

    async def turn(number: int) -> None:
        chat = runtime.chat(agent, f"c{number % (count // 5)}")
        assert (await chat.result(await chat.send("Hello"))).outcome == "completed"

    async with Runtime(agent, store) as runtime:
        await turn(0)
        with measured(figures, "turns", count):
            await for_each(count, turn)
    return figures


async def traced(store: str, count: int) -> Figures:
    """The same turns under the OpenTelemetry SDK, with its batch processor and an exporter that only counts."""
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

    exported = Counter[str]()

    class Counting(SpanExporter):
        def export(self, spans):
            exported.update(span.name for span in spans)
            return SpanExportResult.SUCCESS

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(Counting()))
    trace.set_tracer_provider(provider)
    figures = await untraced(store, count)
    provider.shutdown()
    assert exported.total() == 4 * (count + 1), exported
    return figures


CASES = {case.__name__: case for case in (children, timers, listing, untraced, traced)}

if __name__ == "__main__":
    case, store, size = sys.argv[1:]
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    collect_seldom()  # as `perdure serve` does
    figures = asyncio.run(CASES[case](store, int(size)))
    print(json.dumps(figures | {"peak MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}))
