"""Bugs to plant in the nodes, one for each check, to show that it can fail."""

import itertools

import anyio

from perdure.adapters.runtime.node import Node
from perdure.adapters.runtime.outlet import Outlet
from perdure.core.commands import Send
from perdure.core.journal import Journal
from perdure.core.turn import calls
from perdure.storage.postgres.store import PostgresStore


def send_before_commit():
    flush, commit = Journal.flush, PostgresStore.commit

    async def slow_commit(store, writes):
        await anyio.sleep(0.1)
        return await commit(store, writes)

    Journal.flush = lambda journal: journal.revoke(lambda command: isinstance(command, Send)) + flush(journal)
    PostgresStore.commit = slow_commit


def send_twice():
    send, sends = Outlet.send, itertools.count()

    def stutter(outlet, frames):
        deltas = [frame for frame in frames[-1:] if b"text-delta" in frame]
        send(outlet, [*frames, *deltas] if next(sends) % 100 == 0 else frames)

    Outlet.send = stutter


def send_no_token():
    send = Outlet.send
    Outlet.send = lambda outlet, frames: send(outlet, [frame for frame in frames if b"text-delta" not in frame])


def rerun_cut_tools():
    decide = calls.after_interruption
    calls.after_interruption = lambda **_: decide(idempotent=True, reconcilable=False)


def never_adopt():
    Node._adopt = lambda node, orphans: anyio.sleep(0)


PLANTS = {
    plant.__name__: plant for plant in (send_before_commit, send_twice, send_no_token, rerun_cut_tools, never_adopt)
}
