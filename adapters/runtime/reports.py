"""Tells the app's hooks, the log and the metrics what the core has decided."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias, assert_never

import anyio

from perdure.adapters.hooks import Interruption, Recovery, call_hook, turn_result
from perdure.adapters.runtime.cancellation import cancelled_once
from perdure.adapters.runtime.faults import is_fault
from perdure.adapters.runtime.host import Host, named
from perdure.adapters.telemetry import log, log_exception
from perdure.core import commands as c
from perdure.core import events as e
from perdure.core.state.debts import TURN_END
from perdure.core.text import loads

DELIVERY_TIMEOUT = 600.0

Notice: TypeAlias = c.TurnEnded | c.TurnRecovering | c.OutcomeUnknown | c.DeliveryGivenUp


@contextmanager
def _logging_a_fault(what: str, where: dict[str, str]) -> Iterator[None]:
    """Whatever the app's code raises in the block ends only the block."""
    try:
        yield
    except BaseException as error:
        if not is_fault(error):
            raise
        log_exception(f"{what} failed", error, **where)


async def ask_recovery(host: Host, command: c.AskRecovery) -> None:
    assert host.agent.on_recovery
    turn = command.turn
    interruption = Interruption(
        **named(host, turn.turn),
        cause=command.cause,
        count=command.interruptions,
        partial=command.partial,
        persist=turn.persist,
        caller=turn.caller,
        fields=turn.fields,
    )
    choice = Recovery()
    with _logging_a_fault("on_recovery", named(host, turn.turn)):
        answer = await call_hook(host.agent.on_recovery, interruption)
        if not isinstance(answer, Recovery | None):
            raise TypeError("on_recovery must return a Recovery or None")
        choice = answer or choice
    host.handle(e.RecoveryChosen(host.process.now(), command.question, choice.persist, choice.resume))


async def deliver(host: Host, command: c.Deliver) -> None:
    """An agent with no hook counts as a failed try: during a deploy, the next node may have one."""
    hook = host.agent.on_turn_end
    ok = False
    if hook:
        with _logging_a_fault("on_turn_end", named(host, command.account.turn)), anyio.fail_after(DELIVERY_TIMEOUT):
            message = loads(command.message) if command.message else None
            await cancelled_once(call_hook, hook, turn_result(*host.key, command.account, command.calls, message))
            ok = True
    host.handle(e.Delivered(host.process.now(), command.debt, ok))


async def erase(host: Host, command: c.Erase) -> None:
    agent, conversation = host.key
    ok = False
    with (
        _logging_a_fault("erasing", {"agent": agent, "conversation": conversation}),
        anyio.fail_after(DELIVERY_TIMEOUT),
    ):
        await getattr(host.agent.producer, "erase")(agent, conversation)  # noqa: B009 (a producer's optional attribute)
        ok = True
    host.handle(e.Delivered(host.process.now(), command.debt, ok))


def note_recovery(host: Host, attempt: c.StartAttempt) -> None:
    agent, _ = host.key
    host.process.metrics.recoveries.labels(agent, attempt.strategy or attempt.action).inc()


def note(host: Host, notice: Notice) -> None:
    metrics = host.process.metrics
    agent, conversation = host.key
    match notice:
        case c.TurnEnded(turn):
            ending = turn.run.ending
            assert ending
            metrics.turns.labels(agent, ending.outcome).inc()
            if ending.outcome == "failed":
                log(logging.ERROR, "turn failed", **named(host, turn.id), reason=ending.reason)
            else:
                log(logging.DEBUG, "turn ended", **named(host, turn.id), outcome=ending.outcome)
        case c.TurnRecovering():
            metrics.interruptions.labels(agent, notice.cause).inc()
            log(logging.WARNING, "turn interrupted", **named(host, notice.turn), cause=notice.cause)
        case c.OutcomeUnknown():
            metrics.unknown_outcomes.labels(agent, notice.name).inc()
            log(logging.WARNING, "tool outcome unknown", **named(host, notice.key.turn), tool=notice.name)
        case c.DeliveryGivenUp() if notice.kind != TURN_END:
            log(logging.ERROR, "delivery given up", agent=agent, conversation=conversation, kind=notice.kind)
        case c.DeliveryGivenUp():
            metrics.undelivered.labels(agent).inc()
            log(logging.ERROR, "on_turn_end given up", **named(host, notice.turn), tries=notice.tries)
        case _:
            assert_never(notice)
