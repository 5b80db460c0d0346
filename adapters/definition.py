"""What an agent is made of: a model with tools, or a producer, and the terms on which its turns run."""

import re
from collections.abc import AsyncIterable, Callable, Sequence
from typing import Any, Literal, TypeAlias

from perdure.adapters.hooks import (
    Access,
    CallSettings,
    Hook,
    Interruption,
    Recovery,
    Step,
    StepSettings,
    SummaryRequest,
    Turn,
    TurnResult,
)
from perdure.adapters.lifespan import Lifespan, check_lifespan
from perdure.adapters.mcp.server import Mcp
from perdure.adapters.models.model import Model, is_model, name_of
from perdure.adapters.tools import Tool, check_function
from perdure.core.codecs import Codec
from perdure.core.model import Strategy
from perdure.core.policy import Budget, OnToolError, Overlap, Policy, check_flag
from perdure.core.scheduler import check_concurrency
from perdure.core.text import Json

Producer: TypeAlias = Callable[[Turn], AsyncIterable[Json | str]]
"""Yields chunks of the agent's vocabulary, or plain text. It is called again after an interruption."""
Vocabulary: TypeAlias = Literal["ai-sdk", "ag-ui", "pi"]

Summariser: TypeAlias = Model | Hook[SummaryRequest, str]

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")


def _chosen_summariser(summariser: Summariser | bool, producer: Producer | None) -> Summariser | None:
    """None if it is the turn's own model, or if there is none. A producer may bring one as its attribute."""
    if isinstance(summariser, bool):
        return getattr(producer, "summariser", None) if summariser else None
    if not (is_model(summariser) or callable(summariser)):
        raise TypeError(f"summariser= takes a model, a function, True or False, not {summariser!r}.")
    return summariser


def check_model(model: object) -> None:
    if model is not None and not is_model(model):
        raise TypeError(f"model= takes a model such as OpenAIChat(name), not {model!r}.")


def servers_among(tools: Sequence[Tool | Mcp]) -> list[Mcp]:
    return [server for server in tools if isinstance(server, Mcp)]


def _may_read_history(producer: Producer | None, prepare_call: object) -> bool:
    """The app's own producer and `prepare_call` may read `turn.messages`, which cannot wait for the store."""
    return prepare_call is not None or (producer is not None and getattr(producer, "reads_history", True))


def by_name(tools: Sequence[Tool | Mcp]) -> dict[str, Tool]:
    """The tools that are known now. A server's are known only once it has listed them."""
    named: dict[str, Tool] = {}
    for tool in tools:
        if isinstance(tool, Mcp):
            continue
        if not isinstance(tool, Tool):
            raise TypeError(f"{tool!r} is not a tool. Decorate it with @tool.")
        if named.setdefault(tool.name, tool) is not tool:
            raise ValueError(f"Two tools are named {tool.name!r}.")
    return named


class Definition:
    """All of an `Agent` that a runtime needs. See `docs/agents.md` for each setting."""

    def __init__(
        self,
        name: str,
        *,
        model: Model | None = None,
        producer: Producer | None = None,
        instructions: str | None = None,
        tools: Sequence[Tool | Mcp] = (),
        vocabulary: Vocabulary | Codec = "ai-sdk",
        continuation: Strategy | None = None,
        tool_call_concurrency: int | None = None,
        on_tool_error: OnToolError = "stop",
        overlap: Overlap = "queue",
        persist: bool = True,
        budget: Budget | None = None,
        stall_timeout: float = 120.0,
        max_steps: int = 20,
        max_queued: int = 16,
        user: Hook[Any, str | None] | None = None,
        wait_timeout: float | None = None,
        trace_content: bool = False,
        max_turn_tokens: int | None = None,
        context_window: int | None = None,
        summariser: Summariser | bool = True,
        lifespan: Lifespan | None = None,
        authorize: Hook[Access, Any] | None = None,
        prepare_call: Hook[Turn, CallSettings | None] | None = None,
        prepare_step: Hook[Step, StepSettings | None] | None = None,
        on_recovery: Hook[Interruption, Recovery | None] | None = None,
        on_turn_end: Hook[TurnResult, object] | None = None,
    ) -> None:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ValueError(f"An agent's name is part of its URL: 1 to 64 letters, digits, - _ or ., not {name!r}.")
        if (model is None) == (producer is None):
            raise ValueError("Give an agent either model= or producer=.")
        check_model(model)
        check_function("producer", producer)
        check_function("user", user)
        check_lifespan(lifespan)
        check_flag("trace_content", trace_content)
        check_function("authorize", authorize)
        check_function("prepare_call", prepare_call)
        check_function("prepare_step", prepare_step)
        check_function("on_recovery", on_recovery)
        check_function("on_turn_end", on_turn_end)
        if not isinstance(budget, Budget | None):
            raise TypeError(f"budget= takes a Budget, not {budget!r}.")
        if model is not None and continuation is not None:
            raise ValueError("continuation= on an agent is for a producer. Set it on the model.")
        if producer is not None and (tools or instructions):
            raise ValueError("tools= and instructions= are for a model. A producer runs a tool with turn.run_tool().")
        if producer is not None and prepare_step is not None:
            raise ValueError("prepare_step= is for a model. A producer builds its own requests.")
        if continuation == "reattach":
            raise ValueError("A producer continues by 'prefill', 'anchor' or 'restart', not 'reattach'.")
        check_concurrency(tool_call_concurrency)
        self.name = name
        self.model = model
        self.producer = producer
        self.instructions = instructions
        self.tools = by_name(tools)
        self.servers = servers_among(tools)
        self.tool_call_concurrency = tool_call_concurrency
        self.user = user
        self.lifespan = lifespan
        self.trace_content = trace_content
        self.authorize = authorize
        self.prepare_call = prepare_call
        self.prepare_step = prepare_step
        self.summariser = _chosen_summariser(summariser, producer)
        self.on_recovery = on_recovery
        self.on_turn_end = on_turn_end
        writes_summaries = self.summariser or model
        self.policy = Policy(
            codec=vocabulary,
            source="producer" if model is None else "model",
            continuation=(continuation or "restart") if model is None else model.continuation,
            overlap=overlap,
            persist=persist,
            asks_on_recovery=on_recovery is not None,
            reports_prepared=True,
            delivers_turn_ends=on_turn_end is not None,
            model=name_of(model) if model else "",
            summarises=self.summariser is not None or (summariser is True and model is not None),
            summary_model=name_of(writes_summaries) if is_model(writes_summaries) else "",
            delivers_erasures=hasattr(producer, "erase"),
            reads_history=_may_read_history(producer, prepare_call),
            wait_timeout=wait_timeout,
            context_window=context_window,
            max_turn_tokens=max_turn_tokens,
            on_tool_error=on_tool_error,
            budget=budget or Budget(),
            stall_timeout=stall_timeout,
            max_steps=max_steps,
            max_queued=max_queued,
        )

    def __repr__(self) -> str:
        return f"<Agent {self.name}>"
