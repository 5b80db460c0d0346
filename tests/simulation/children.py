"""Three sub-agents. An errand counts as the effect of the top conversation's call that led to it.

child     runs one errand and reports
asker     the same, but its errand needs a person's approval
manager   hands its task to one of those two
"""

from collections.abc import AsyncGenerator, Callable, Mapping
from math import inf
from typing import NamedTuple

from msgspec.json import decode

from perdure.adapters import Agent, Tool, ToolContext, tool
from perdure.adapters.models.model import ModelError, ModelRequest
from perdure.core.log import Append
from perdure.core.model import Finish, ModelEvent, ToolCall
from perdure.core.prompt import text_of
from perdure.core.text import dumps
from perdure.storage import Key
from tests.simulation.loop import machine
from tests.simulation.oracles.audit import Audit
from tests.simulation.oracles.calls import Effect
from tests.simulation.oracles.tape import Violation
from tests.simulation.store import Log


class Task(NamedTuple):
    conversation: str
    call: tuple[str, int, int]
    """Both are those at the top, however deep the child is."""
    job: str
    depth: int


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
            (_, parent), call, _ = row["parent"]
            above = self._tasks.get(parent) or Task(parent, tuple(call), text_of(row["message"]), depth=0)
            self._tasks[name] = above._replace(depth=above.depth + 1)

    def took_effect(self, name: str, idempotency_key: str, *, needs_approval: bool) -> Task:
        task = self._tasks[name]
        calls = self._audits[task.conversation].calls
        if needs_approval and not calls.approved_through(task.call):
            raise Violation(4, f"the errand under {task.call} ran with no approval in the top conversation")
        calls.took_effect(*calls.named(task.call), task.job, Effect(idempotency_key, idempotent=False))
        return task

    def check_at_rest(self, logs: Mapping[Key, Log]) -> None:
        for (_, name), log in logs.items():
            if name not in self._tasks:
                continue
            task = self._tasks[name]
            audit = self._audits[task.conversation]
            child = f"the child at depth {task.depth} under {task.call}"
            if log.status == "running" or log.inbox or log.due < inf:
                raise Violation(3, f"{child} is {log.status}, or still has mail or debts")
            if log.status == "waiting" and not audit.calls.asks_through(task.call):
                raise Violation(3, f"{child} waits for an answer that nobody is asked for")
            if audit.turns[task.call[0]].cleared and log.status != "empty":
                raise Violation(7, f"{child} outlived the clearing of its parent")


class _Model:
    """Makes one call, with the tool that `choose` gives for its task, and then reports."""

    continuation = "restart"

    def __init__(self, choose: Callable[[str], str]) -> None:
        self._choose = choose

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        order = await machine.get().pauses.wait("think", [("fail", "transient"), ("fail", "permanent")])
        if order != ("think",):
            raise ModelError("the provider failed.", transient=order[1] == "transient")
        task = request.user_text
        has_called = any("toolCallId" in part for message in request.reply for part in message["parts"])
        yield "Done." if has_called else ToolCall(0, "call", self._choose(task), dumps({"task": task}).decode())
        yield Finish()


def _runner(name: str, *, needs_approval: bool) -> Tool:
    @tool(needs_approval=needs_approval)
    async def errand(task: str, context: ToolContext) -> str:
        process = machine.get()
        children = process.children
        await process.pauses.wait("work")
        with process.watched():
            run = children.took_effect(context.conversation, context.idempotency_key, needs_approval=needs_approval)
            process.counts[f"child: {'approved ' * needs_approval}errand run at depth {run.depth}"] += 1
        await process.pauses.wait("work")
        return "done"

    return Agent(name, model=_Model(lambda task: "errand"), tools=[errand]).as_tool("Runs an errand.")


_RUNNERS = [_runner("child", needs_approval=False), _runner("asker", needs_approval=True)]
_MANAGER = Agent("manager", model=_Model(lambda task: "child" if task.endswith("1") else "asker"), tools=_RUNNERS)
SUB_AGENTS = [*_RUNNERS, _MANAGER.as_tool("Has an errand run.")]
