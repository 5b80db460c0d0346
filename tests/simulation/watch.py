"""Looks on from inside a process: at what its cores are told and answer, and at what its runtime logs."""

import logging
import sys
from collections.abc import Callable
from math import inf

from pytest import MonkeyPatch

from perdure.adapters import ShuttingDown
from perdure.core import Conversation
from perdure.core import commands as c
from perdure.core import events as e
from perdure.core.log import Append, Recall
from perdure.core.state.records import Lent, Receipt, parse_row
from tests.simulation.loop import machine
from tests.simulation.oracles.tape import Violation
from tests.simulation.pauses import Injected

Trace = Callable[[str], None]

_EXPECTED = (Injected, TimeoutError, ShuttingDown)
"""A leap of the clock can time a hook out, or end a shutdown while a producer still waits for a commit."""


def watch_cores(patch: MonkeyPatch, trace: Trace | None) -> None:
    handle = Conversation.handle

    def watched(core: Conversation, event: e.Event) -> list[c.Command]:
        process = machine.get()
        if process is None or process.dead:
            return handle(core, event)
        audit = process.audits.get(core.name)
        if audit:  # a child has none
            process.cores[core.name] = core
        process.counts["node: fenced"] += isinstance(event, e.Fenced)
        if isinstance(event, e.Recalled):
            process.counts[f"recall: {'by marks' if event.recall.spans else 'all of the past'}"] += 1
        if trace:
            trace(f"    {process.name} {core.name} < {_describe_event(event)}")
        with process.watched():
            commands = handle(core, event)
            rows = [row for command in commands if isinstance(command, Append) for row in command.rows]
            writes = any(not isinstance(parse_row(row.body)[0], Lent | Receipt) for row in rows)
            timer_is_due = event.now >= process.alarms.get(core.name, inf)
            if isinstance(event, e.ViewerLeft) and writes and not timer_is_due:
                raise Violation(5, "a disconnect changed the log")
        if isinstance(event, e.Tick):
            process.alarms.pop(core.name, None)
        for command in commands:
            if isinstance(command, c.WakeAt):
                process.alarms[core.name] = command.time
        for id in audit.asked if audit else ():
            if id not in process.inputs and core.awaits(id):
                process.inputs[id] = core.name
        for command in commands if trace else ():
            for line in _describe_command(command):
                trace(f"    {process.name} {core.name} > {line}")
        return commands

    patch.setattr(Conversation, "handle", watched)


def watch_logs(patch: MonkeyPatch, failures: list[BaseException]) -> None:
    """The runtime contains an exception by logging it. One that the world did not cause fails the run."""

    def handle(record: logging.LogRecord) -> None:
        error = sys.exception()
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        process = machine.get()
        logs_an_exception = "traceback" in getattr(record, "fields", ())
        if logs_an_exception and error and not isinstance(error, _EXPECTED) and not process.dead:
            failures.append(error)

    patch.setattr(logging.getLogger("perdure"), "handle", handle)


def _describe_event(event: e.Event) -> str:
    match event:
        case e.Learned() | e.Acquired() | e.Recalled():
            return f"{type(event).__name__} rows {[row.seq for row in event.rows]}"
        case _:
            return str(event)


def _describe_command(command: c.Command) -> list[str]:
    match command:
        case Append():
            return [f"row {seq} {body.decode()}".replace("\n", " ") for seq, _, body in command.rows]
        case c.Send():
            frames = (frame.decode().replace("\\", "").replace("\n", " ") for frame in command.frames)
            return [f"viewers {[*command.viewers]} {frame}" for frame in frames]
        case c.StartAttempt():
            return [f"StartAttempt {command.attempt} {command.action} {command.strategy} {command.prefix!r}"]
        case c.RunTool():
            return [f"RunTool {tuple(command.key)} {command.call.name} reconcile={command.reconcile}"]
        case Recall() | c.Route() | c.Acknowledge() | c.Close() | c.WakeAt() | c.CancelAttempt() | c.CancelTool():
            return [str(command)]
        case _:
            return [type(command).__name__]
