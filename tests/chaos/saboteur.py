"""Strikes the nodes and their Postgres with a seeded series of faults."""

import asyncio
import itertools
import signal
import time

from tests.chaos.audit import Fault

MIX = ("SIGKILL", "SIGSTOP", "SIGTERM", "Postgres restart", "SIGKILL", "SIGTERM", "SIGKILL", "SIGSTOP")
MIX += ("SIGKILL", "SIGTERM")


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
        random = self._random
        kinds = list(itertools.islice(itertools.cycle(MIX), count))
        random.shuffle(kinds)
        async with asyncio.TaskGroup() as tasks:
            for kind in kinds:
                chance = random.random()
                pause = random.uniform(0.8, 1.6)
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
        node = writing[0] if writing else self._up[int(chance * len(self._up))]
        self._up.remove(node)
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
        deadline = time.monotonic() + 30
        while True:
            try:
                return await asyncio.to_thread(node.start)
            except AssertionError:  # a node refuses to start while Postgres is down
                if time.monotonic() > deadline:
                    raise
