"""Bugs to plant in the nodes, one for each check, to show that it can fail."""

import itertools
import os

import anyio
from msgspec.structs import replace

from perdure.adapters import TurnResult
from perdure.adapters.exactly_once import _Call
from perdure.adapters.runtime.node import Node
from perdure.adapters.runtime.outlet import Outlet
from perdure.core.codecs import codec_for
from perdure.core.commands import Send
from perdure.core.gate import Gate
from perdure.core.state.records import Done
from perdure.core.turn import calls, checkpoints, recovery, terms
from perdure.core.turn.outbox import Outbox
from perdure.storage.postgres.store import PostgresStore


def send_before_commit():
    end_event = Gate.end_event
    commit = PostgresStore.commit

    async def slow_commit(store, writes):
        await anyio.sleep(0.1)
        return await commit(store, writes)

    Gate.end_event = lambda gate, head: gate.revoke(Send) + end_event(gate, head)
    PostgresStore.commit = slow_commit


def send_twice():
    send = Outlet.send
    sends = itertools.count()

    def stutter(outlet, frames):
        deltas = [frame for frame in frames[-1:] if b"text-delta" in frame]
        send(outlet, [*frames, *deltas] if next(sends) % 100 == 0 else frames)

    Outlet.send = stutter


def send_no_token():
    send = Outlet.send
    Outlet.send = lambda outlet, frames: send(outlet, [frame for frame in frames if b"text-delta" not in frame])


def replace_every_cut_step():
    recovery._continuable_text = lambda turn, firm: ""


def replace_without_a_reset():
    replace_every_cut_step()
    type(codec_for("ai-sdk")).retract = lambda codec, kept, withdrawn, messages: []


def rerun_cut_tools():
    calls.after_interruption = lambda **_: "rerun"
    terms.objection = lambda run, offer: None


def never_adopt():
    Node._adopt = lambda node, orphans: anyio.sleep(0)


def forget_cut_hooks():
    owe_end = Outbox.owe_end

    def settle_at_once(outbox, turn):
        owe_end(outbox, turn)
        for debt in list(outbox._state.debts.open):
            outbox._writer.write(Done(debt, outbox._clock.now))

    Outbox.owe_end = settle_at_once


def key_hooks_by_process():
    TurnResult.idempotency_key = property(lambda result: f"{result.turn}-{os.getpid()}")


def never_checkpoint():
    checkpoints.is_due = lambda state, policy: False


def checkpoint_no_history():
    checkpoint = checkpoints.checkpoint
    checkpoints.checkpoint = lambda state, now: replace(checkpoint(state, now), branch=[])


def never_stop_children():
    calls.Calls._dismiss_child = lambda calls, entry: None


def write_outside_the_transaction():
    async def output(call, function):
        return await function(connection=call._pool)

    _Call.output = output


PLANTS = {
    plant.__name__: plant
    for plant in (
        send_before_commit,
        send_twice,
        send_no_token,
        replace_every_cut_step,
        replace_without_a_reset,
        rerun_cut_tools,
        never_adopt,
        forget_cut_hooks,
        key_hooks_by_process,
        never_checkpoint,
        checkpoint_no_history,
        never_stop_children,
        write_outside_the_transaction,
    )
}
