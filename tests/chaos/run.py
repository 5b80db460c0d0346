"""Real nodes on a real Postgres, under a seeded series of faults."""

import asyncio
import itertools
import signal
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from random import Random

from attrs import frozen

from perdure.adapters.inspection import timeline
from perdure.core import Conversation
from perdure.core.events import Learned
from perdure.core.text import loads
from perdure.storage import open_store
from tests.chaos.audit import Fault, count_repeats, count_tokens, failover_gaps, tokens_in
from tests.chaos.viewers import Audience
from tests.support.postgres import Postgres
from tests.support.server import Server

MIX = ("SIGKILL", "SIGSTOP", "SIGTERM", "Postgres restart", "SIGKILL", "SIGTERM", "SIGKILL", "SIGSTOP")
MIX += ("SIGKILL", "SIGTERM")
CATCH_UP_SECONDS = 10
ALARMS = ('"level":"error"', "Traceback")


@frozen
class Report:
    failures: dict[str, int]
    """Each must be 0."""
    counts: dict[str, Counter]
    gaps: dict[str, list[float]]


def run(*, seed=1, nodes=3, conversations=50, faults=200, lease=2.0, patience=60.0, plant=None):
    with ExitStack() as stack:
        effects = Path(stack.enter_context(tempfile.NamedTemporaryFile(prefix="perdure-effects-")).name)
        postgres = stack.enter_context(Postgres(fsync=True))
        url, env = postgres.create_database(), {"CHAOS_EFFECTS": str(effects), "CHAOS_PLANT": plant or ""}
        servers = [
            stack.enter_context(Server("tests.chaos.agent:agent", url, env=env, lease=lease)) for _ in range(nodes)
        ]
        audience = Audience(servers, Random(seed))
        saboteur = Saboteur(servers, postgres, audience, Random(seed), lease)
        names = [f"c{number}" for number in range(conversations)]
        unanswered, replies, unfinished, counts = asyncio.run(
            _perform(audience, saboteur, url, names, faults, patience)
        )
        lost, duplicated = count_tokens(replies, audience.viewings)
        charged = effects.read_text().split()
        errors = [line for server in servers for line in server.log.splitlines() if any(a in line for a in ALARMS)]
    print(*errors[:5], sep="\n", end="\n" * bool(errors))
    failures = {
        "lost tokens": lost,
        "duplicated tokens": duplicated,
        "watchers without the last reply": len(audience.behind(replies)),
        "repeated effects": count_repeats(charged),
        "stuck turns": len(unanswered | unfinished),
        "turns that did not complete exactly once": abs(len(audience.orders) - counts["turns"]["completed"]),
        "errors logged": len(errors),
    }
    totals = Counter(
        {
            "tokens stored": sum(map(len, replies.values())),
            "tokens seen": sum(len(viewing.tokens) for viewing in audience.viewings),
            "effects": len(charged),
        }
    )
    counts = {"faults": Counter(fault.kind for fault in saboteur.faults), **counts, "totals": totals}
    return Report(failures, counts, failover_gaps(audience.viewings, saboteur.faults))


async def _perform(audience, saboteur, url, names, faults, patience):
    """Returns the conversations whose last reply never ended, and what `_read` found."""
    async with asyncio.TaskGroup() as tasks:
        watchers = [tasks.create_task(audience.watch(name)) for name in names]
        talkers = {tasks.create_task(audience.talk(name)): name for name in names}
        await asyncio.sleep(3)
        await saboteur.strike(faults)
        audience.leaving = True
        _, waiting = await asyncio.wait(talkers, timeout=patience)
        replies, unfinished, counts = await _read(url, names)
        deadline = time.monotonic() + CATCH_UP_SECONDS
        while audience.behind(replies) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        for task in (*watchers, *waiting):
            task.cancel()
    return {talkers[task] for task in waiting}, replies, unfinished, counts


async def _read(url, names):
    async with open_store(url, observer=True) as store:
        logs = await store.read({("chaos", name): 0 for name in names})
    replies, unfinished = {}, set()
    counts = {"turns": Counter(), "interruptions": Counter(), "tool results": Counter()}
    for key, rows in logs.items():
        conversation = Conversation(*key)
        conversation.handle(Learned(0, rows))
        if conversation.state.status != "idle":
            unfinished.add(key[1])
        for asked, reply in itertools.pairwise(map(loads, conversation.messages())):
            if reply["role"] == "assistant":
                replies[asked["parts"][0]["text"]] = tokens_in(reply)
        for event in timeline(rows):
            for name, member in (("turns", "outcome"), ("interruptions", "cause"), ("tool results", "result")):
                counts[name].update([event[member]] if member in event else [])
    return replies, unfinished, counts


class Saboteur:
    """Nodes come back while later faults strike, but one is always left up. The seed fixes the order and the pauses."""

    def __init__(self, nodes, postgres, audience, random, lease):
        self.faults = []
        self._up = list(nodes)
        self._postgres = postgres
        self._audience = audience
        self._random = random
        self._lease = lease

    async def strike(self, count):
        random, kinds = self._random, list(itertools.islice(itertools.cycle(MIX), count))
        random.shuffle(kinds)
        async with asyncio.TaskGroup() as tasks:
            for kind in kinds:
                chance, pause = random.random(), random.uniform(0.8, 1.6)
                if kind == "Postgres restart":
                    self.faults.append(Fault(kind, time.monotonic(), None))
                    await asyncio.to_thread(self._postgres.restart, "fast" if chance < 0.5 else "immediate")
                else:
                    node = await self._victim(aim=random.random() < 0.7, chance=chance)
                    self.faults.append(Fault(kind, time.monotonic(), node.process.pid))
                    tasks.create_task(self._hit(node, signal.Signals[kind], chance))
                    pause += self._lease * 0.75 if kind == "SIGSTOP" else 0
                await asyncio.sleep(pause)

    async def _victim(self, *, aim, chance):
        """Mostly a node that is writing, since one that has just come back owns nothing."""
        while len(self._up) < 2:
            await asyncio.sleep(0.02)
        writing = [node for node in self._up if aim and node.process.pid == self._audience.busiest]
        self._up.remove(node := writing[0] if writing else self._up[int(chance * len(self._up))])
        return node

    async def _hit(self, node, number, chance):
        if number == signal.SIGSTOP:
            node.process.send_signal(number)
            await asyncio.sleep(self._lease * (0.5 + 1.25 * chance))  # some wake in time, and most too late
            node.process.send_signal(signal.SIGCONT)
        else:
            status = await asyncio.to_thread(node.kill, number)
            assert status == (0 if number == signal.SIGTERM else -number), node.log[-3000:]
            await self._start(node)
        self._up.append(node)

    async def _start(self, node):
        for last in (False, False, False, False, True):
            try:
                return await asyncio.to_thread(node.start)
            except AssertionError:  # a node refuses to start while Postgres is down
                if last:
                    raise
        return None
