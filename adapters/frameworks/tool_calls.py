"""Takes the tools that a framework runs through the ledger."""

from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from contextvars import ContextVar
from typing import Any

from attrs import frozen

from perdure.adapters.hooks import Turn
from perdure.adapters.tools import Tool, ToolContext, ToolError, json_object
from perdure.core.codecs.draft import tool_name
from perdure.core.policy import check_seconds
from perdure.core.state.ledger import Signature, signature
from perdure.core.text import Json
from perdure.core.turn.results import INTERRUPTED

WAITING = "This call was put off to wait for a person."
CALLS_BEFORE_WAIT = "callsBeforeWait"
"""In the reply's metadata: how many calls it had when it last waited for a person."""

running_tool: ContextVar[ToolContext | None] = ContextVar("running_tool", default=None)


def tool_context() -> ToolContext:
    """The idempotency key, caller and conversation of the framework's tool that is running."""
    context = running_tool.get()
    if context is None:
        raise RuntimeError("tool_context() works only inside a tool that a framework producer runs.")
    return context


class AskedAPerson(Exception):
    """The tool asked for a person, and will be run again with their answer."""


@frozen
class Terms:
    idempotent: frozenset[str]
    timeout: float | None

    @classmethod
    def checked(cls, idempotent: Collection[str], timeout: float | None) -> "Terms":
        if isinstance(idempotent, str) or not all(isinstance(name, str) for name in idempotent):
            raise TypeError(f"idempotent= takes a list of tool names, not {idempotent!r}.")
        if timeout is not None:
            check_seconds("tool_timeout", timeout)
        return cls(frozenset(idempotent), timeout)


def has_run(part: Json) -> bool:
    return part["state"] in ("output-available", "output-error") and part.get("errorText") not in (INTERRUPTED, WAITING)


class _Bound(Tool):
    """One call of a framework's tool. The framework has its arguments already, and has checked them."""

    def __init__(self, name: str, function: Callable[..., Any], terms: Terms) -> None:
        super().__init__(function, name="bound", idempotent=name in terms.idempotent, timeout=terms.timeout)
        self.name = name

    def validate(self, arguments: str) -> dict[str, Any]:
        return {}


class ToolCalls:
    """One attempt's calls.

    The ledger gives a call that it has seen its recorded result. That is right for a model that asks again after a
    crash. It is wrong for a read of something that has changed since, and for a call that is made anew after a person
    has answered, so those are numbered as repeats.
    """

    def __init__(self, turn: Turn, terms: Terms) -> None:
        self._turn = turn
        self._terms = terms
        self._recalled: Counter[Signature] = Counter()
        before_wait = turn.reply.get("metadata", {}).get(CALLS_BEFORE_WAIT, 0)
        calls = (part for part in turn.reply["parts"] if "toolCallId" in part)
        self._made = Counter(
            signature(tool_name(part), part.get("input"))
            for position, part in enumerate(calls)
            if has_run(part) and (position < before_wait or tool_name(part) in terms.idempotent)
        )

    def recall(self, name: str, arguments: Any) -> None:
        """Count a call that a resumed framework makes again, and that is answered from the reply."""
        key = signature(name, arguments)
        self._recalled[key] += 1
        self._made[key] = max(self._made[key], self._recalled[key])

    async def run(self, id: str, name: str, arguments: str, execute: Callable[[], Awaitable[Any]]) -> Any:
        """The output of `execute`, now or before a crash. Raises `ToolError`, or `AskedAPerson` if `execute` does."""
        given = json_object(arguments)  # a framework may have mended arguments that the provider cut off
        key = signature(name, given)
        if self._made[key]:
            given["_repeat"] = self._made[key]
        self._made[key] += 1
        deferred = False

        async def function(context: ToolContext) -> Any:
            nonlocal deferred
            running_tool.set(context)
            try:
                return await execute()
            except AskedAPerson:
                deferred = True
                raise ToolError(WAITING) from None

        while True:
            try:
                return await self._turn.run_tool(_Bound(name, function, self._terms), given, call_id=id)
            except ToolError as error:
                if deferred:
                    self._made[key] -= 1  # running it after the answer is no repeat
                    raise AskedAPerson from None
                if str(error) != WAITING:  # else it is the record of an earlier wait, and the next one is this call
                    raise
