"""Carries what one conversation has for another: the inputs that its outbox owes, and a child's progress."""

import logging

import anyio

from perdure.adapters.runtime.host import Host
from perdure.adapters.runtime.process import ShuttingDown
from perdure.adapters.telemetry import log, log_exception
from perdure.core import Conversation
from perdure.core import commands as c
from perdure.core import events as e
from perdure.core.text import Json
from perdure.core.turn.children import progress
from perdure.core.turn.outbox import is_delivered
from perdure.storage import StoreUnavailable

FORWARD_TIMEOUT = 60.0
PROGRESS_SECONDS = 0.2


async def forward(host: Host, command: c.Forward) -> None:
    """If the input cannot be stored, the core tries again later."""
    key = command.to or host.key
    ok = False
    try:
        with anyio.move_on_after(FORWARD_TIMEOUT):
            async with host.visit(key) as other:
                receipt = await other.ask(command.input)
            ok = is_delivered(receipt)
            if receipt.refusal:
                log(logging.WARNING, "input refused", agent=key[0], conversation=key[1], reason=receipt.reason)
    except (ShuttingDown, StoreUnavailable):
        pass
    except Exception as error:
        log_exception("forwarding an input failed", error, agent=key[0], conversation=key[1])
    host.handle(e.Delivered(host.process.now(), command.debt, ok))


async def watch(host: Host, command: c.Watch) -> None:
    """Nothing rests on this. If it is lost, the next owner begins it again."""
    shown: Json | None = None
    while host.core.watches(command.key):
        try:
            async with host.visit(command.child) as child:
                while host.core.watches(command.key):
                    seen = await child.read(_progress)
                    if seen and seen != shown and host.core.watches(command.key):
                        shown = seen
                        host.handle(e.ToolYielded(host.process.now(), command.key, seen))
                    await anyio.sleep(PROGRESS_SECONDS)
        except StoreUnavailable:
            await anyio.sleep(PROGRESS_SECONDS)


def _progress(core: Conversation) -> Json | None:
    run = core.state.streaming
    return progress(run.turn) if run else None
