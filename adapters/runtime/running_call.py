"""What a tool can ask for while it runs: to add a part to the reply, and to run an inner step."""

import threading
from collections import Counter
from collections.abc import Callable, Coroutine, Mapping
from functools import partial
from typing import Any

import anyio
from msgspec.structs import replace

from perdure.adapters.models.model import ModelError
from perdure.adapters.runtime.host import Host
from perdure.adapters.runtime.invocation import as_json
from perdure.adapters.tools import Tool
from perdure.core.events import ToolEmitted
from perdure.core.state.ledger import Signature, signature
from perdure.core.state.records import Call, CallKey
from perdure.core.wire.checks import checked_emitted_part


def effect_call(tool: Tool, arguments: Mapping[str, Any], call_id: str = "") -> Call:
    """The ledger's form of a `run_tool`. Raises `ToolError` if the tool does not take the arguments."""
    if not isinstance(tool, Tool) or tool.needs_approval or tool.client:
        raise ModelError("run_tool takes a @tool that runs on the server and needs no approval.")
    name, canonical = signature(tool.name, as_json(dict(arguments)))
    tool.validate(canonical)
    return Call(
        call_id,
        name,
        canonical,
        idempotent=tool.idempotent,
        reconcilable=tool.reconcile is not None,
        has_effect=tool.has_effect,
    )


class RunningCall:
    """A sync tool calls these from its thread."""

    def __init__(self, host: Host, key: CallKey, inner_step: Callable[[Tool, Call], Coroutine[Any, Any, Any]]) -> None:
        self._handle = host.handle  # this holds the room, since the app may keep a context after the room is dropped
        self._now = host.process.now
        self._key = key
        self._inner_step = inner_step
        self._asked: Counter[Signature] = Counter()
        self._loop_thread = threading.get_ident()

    def emit(self, part: Mapping[str, Any]) -> None:
        checked = checked_emitted_part(as_json(part))

        def report() -> None:
            self._handle(ToolEmitted(self._now(), self._key, checked))

        if threading.get_ident() == self._loop_thread:
            report()
        else:
            anyio.from_thread.run_sync(report)

    def run_tool(self, tool: Tool, arguments: Mapping[str, Any]) -> Any:
        call = effect_call(tool, arguments)
        like = (call.name, call.arguments)
        step = partial(self._inner_step, tool, replace(call, occurrence=self._asked[like]))
        self._asked[like] += 1
        return step() if threading.get_ident() == self._loop_thread else anyio.from_thread.run(step)
