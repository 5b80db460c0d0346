"""A sub-agent that runs one errand and reports. Its errand counts as the effect of the call that started it."""

from collections.abc import AsyncGenerator, Mapping
from math import inf
from typing import NamedTuple

from msgspec.json import decode

from perdure.adapters import Agent, ToolContext, tool
from perdure.adapters.models.model import ModelError, ModelRequest
from perdure.core.log import Append
from perdure.core.model import Finish, ModelEvent, ToolCall
from perdure.core.prompt import text_of
from perdure.storage import Key
from tests.simulation.loop import machine
from tests.simulation.oracles.audit import Audit
from tests.simulation.oracles.calls import Effect
from tests.simulation.oracles.tape import Violation
from tests.simulation.store import Log


class Task(NamedTuple):
    conversation: str
    call: tuple[str, int, int]
    job: str


class Children:
    def __init__(self, audits: Mapping[str, Audit]) -> None:
        self._audits = audits
        self._tasks: dict[str, Task] = {}
        """By the child's name."""

    def stored(self, name: str, append: Append) -> None:
        for row in (decode(row.body) for row in append.rows if row.kept):
            if row["is"] != "submitted":
                continue
            if name in self._tasks:
                raise Violation(4, f"the child {name} was given its task twice")
            (_, conversation), call, _ = row["parent"]
            self._tasks[name] = Task(conversation, tuple(call), text_of(row["message"]))

    def took_effect(self, name: str, idempotency_key: str) -> None:
        task = self._tasks[name]
        calls = self._audits[task.conversation].calls
        calls.took_effect(*calls.named(task.call), task.job, Effect(idempotency_key, idempotent=False))

    def check_at_rest(self, logs: Mapping[Key, Log]) -> None:
        for (_, name), log in logs.items():
            if name not in self._tasks:
                continue
            task = self._tasks[name]
            if log.status in ("running", "waiting") or log.inbox or log.due < inf:
                raise Violation(3, f"the child of {task.call} is {log.status}, or still has mail or debts")
            if self._audits[task.conversation].turns[task.call[0]].cleared and log.status != "empty":
                raise Violation(7, f"the child of {task.call} outlived the clearing of its parent")


class _Model:
    continuation = "restart"

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        order = await machine.get().pauses.wait("think", [("fail", "transient"), ("fail", "permanent")])
        if order != ("think",):
            raise ModelError("the provider failed.", transient=order[1] == "transient")
        has_called = any("toolCallId" in part for message in request.reply for part in message["parts"])
        yield "Done." if has_called else ToolCall(0, "call", "errand", "{}")
        yield Finish()


@tool
async def errand(context: ToolContext) -> str:
    process = machine.get()
    await process.pauses.wait("work")
    with process.watched():
        process.counts["child: errand run"] += 1
        process.children.took_effect(context.conversation, context.idempotency_key)
    await process.pauses.wait("work")
    return "done"


CHILD = Agent("child", model=_Model(), tools=[errand]).as_tool("Runs an errand.")
