"""Real nodes on a real Postgres, under a seeded series of faults."""

import asyncio
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from random import Random

from attrs import frozen

from tests.chaos import audit
from tests.chaos.errand_audit import SCHEMA, audit_errands
from tests.chaos.errands import Errands
from tests.chaos.saboteur import Saboteur
from tests.chaos.stored import read_stored
from tests.chaos.viewers import Audience
from tests.support.postgres import Postgres
from tests.support.server import Server

CATCH_UP_SECONDS = 10
"""How long watchers, hooks and stopped children have, once the last turn has ended."""
RETENTION = 86_400
"""The audit reads the chunks of every turn, so none may expire."""
ALARMS = ('"level":"error"', "Traceback")
LAST_ROWS = """
SELECT seq, left(encode(body, 'escape'), 200) FROM perdure.log
WHERE conversation = (SELECT id FROM perdure.conversations WHERE name = '{name}') ORDER BY seq DESC LIMIT 25
"""


@frozen
class Report:
    failures: dict[str, int]
    """Each must be 0."""
    counts: dict[str, Counter]
    gaps: dict[str, list[float]]


class Outside:
    """The files in which the agent notes what it did. They outlive every node."""

    def __init__(self, folder):
        self._effects = Path(folder, "effects")
        self._hooks = Path(folder, "hooks")
        jobs = Path(folder, "jobs")
        jobs.touch()
        self._effects.touch()
        self._hooks.touch()
        self.env = {"CHAOS_EFFECTS": str(self._effects), "CHAOS_HOOKS": str(self._hooks), "CHAOS_JOBS": str(jobs)}

    def effects(self):
        return self._effects.read_text().split()

    def hook_runs(self):
        *whole_lines, _ = self._hooks.read_text().split("\n")
        return [audit.HookRun.parse(line) for line in whole_lines]


def run(
    *,
    seed=1,
    nodes=3,
    conversations=50,
    errands=12,
    faults=200,
    lease=2.0,
    checkpoint_turns=3,
    patience=60.0,
    plant=None,
):
    with ExitStack() as stack:
        outside = Outside(stack.enter_context(tempfile.TemporaryDirectory(prefix="perdure-chaos-")))
        postgres = stack.enter_context(Postgres(fsync=True))
        url = postgres.create_database()
        postgres.sql(url, SCHEMA)
        env = outside.env | {
            "CHAOS_DATABASE": url,
            "CHAOS_CHECKPOINT_TURNS": str(checkpoint_turns),
            "CHAOS_PLANT": plant or "",
        }
        server = partial(Server, "tests.chaos.agent:agent", url, args=["tests.chaos.errand_agent:agent"])
        servers = [stack.enter_context(server(env=env, lease=lease, retention=RETENTION)) for _ in range(nodes)]
        audience = Audience(servers, Random(seed))
        saboteur = Saboteur(servers, postgres, audience, Random(seed), lease)
        names = [f"c{number}" for number in range(conversations)]
        read = partial(read_stored, url, servers[0], names, checkpoint_turns)
        senders = Errands(servers, audience, Random(seed))
        clients = {name: partial(audience.talk, name) for name in names}
        clients |= {f"e{number}": partial(senders.run, f"e{number}", number) for number in range(errands)}
        unanswered, stored = asyncio.run(_perform(audience, clients, saboteur, outside, read, names, faults, patience))
        errand_failures, errand_counts = asyncio.run(audit_errands(url, servers[0], senders.expected, CATCH_UP_SECONDS))
        effects = outside.effects()
        hook_runs = outside.hook_runs()
        errors = [error for server in servers for error in _errors_in(server.log)]
        for name in sorted(unanswered | stored.unfinished):
            print(f"Stuck: {name}; its client {'waits' if name in unanswered else 'has left'}")
            print(postgres.sql(url, LAST_ROWS.format(name=name)))
    for line in errors[:5]:
        print(line)
    for account in islice(audit.faulty_viewings(stored, audience.viewings), 10):
        print(account)

    lost, duplicated = audit.count_tokens(stored.replies, stored.withdrawals, audience.viewings)
    failures = {
        "lost tokens": lost,
        "duplicated tokens": duplicated,
        "steps replaced that should have been continued": audit.count_needless(stored.withdrawals),
        "turns missing from the history": len(set(audience.orders) - set(stored.replies)),
        "turns that the history has twice": audit.count_repeats(stored.questions),
        "watchers without the last reply": len(audience.behind(stored.replies)),
        "repeated effects": audit.count_repeats(effects),
        "stuck turns": len(unanswered | stored.unfinished),
        "turns that did not complete exactly once": abs(len(audience.orders) - stored.counts["turns"]["completed"]),
        "turns whose on_turn_end never returned": len(audit.unreported(stored.ended, hook_runs)),
        "on_turn_end keys that changed or were shared": audit.count_wrong_keys(hook_runs),
        "long conversations with no checkpoint": len(stored.lacking_a_checkpoint),
        **errand_failures,
        "errors logged": len(errors),
    }
    totals = {
        "tokens stored": sum(map(len, stored.replies.values())),
        "tokens seen": sum(len(viewing.tokens) for viewing in audience.viewings),
        "steps replaced": sum(map(len, stored.withdrawals.values())),
        "resets seen": sum(len(viewing.before_resets) for viewing in audience.viewings),
        "effects": len(effects),
        "reruns of on_turn_end": audit.count_reruns(hook_runs),
        "conversations that load from a checkpoint": len(stored.checkpointed),
    }
    counts = {"faults": Counter(fault.kind for fault in saboteur.faults), **stored.counts, "totals": Counter(totals)}
    return Report(failures, counts | errand_counts, audit.failover_gaps(audience.viewings, saboteur.faults))


def _errors_in(log):
    """Each with the lines that follow it, where a traceback goes on."""
    lines = log.splitlines()
    return ["\n".join(lines[at : at + 80]) for at, line in enumerate(lines) if any(alarm in line for alarm in ALARMS)]


async def _perform(audience, clients, saboteur, outside, read, names, faults, patience):
    """Returns the conversations whose last reply never ended, and what the store then holds."""
    async with asyncio.TaskGroup() as tasks:
        watchers = [tasks.create_task(audience.watch(name)) for name in names]
        talkers = {tasks.create_task(talk()): name for name, talk in clients.items()}
        await asyncio.sleep(3)
        await saboteur.strike(faults)
        audience.leaving = True
        _, waiting = await asyncio.wait(talkers, timeout=patience)
        stored = await read()

        def has_caught_up():
            return not audience.behind(stored.replies) and not audit.unreported(stored.ended, outside.hook_runs())

        deadline = time.monotonic() + CATCH_UP_SECONDS
        while not has_caught_up() and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        for task in (*watchers, *waiting):
            task.cancel()
    return {talkers[task] for task in waiting}, stored
