"""A producer that runs a LangGraph graph whose state has `messages`.

A turn's first attempt begins at `START`, with the history as input. Later ones go on from the turn's last checkpoint:
`langgraph_saver.py` keeps those, and `langgraph_progress.py` says when.
"""

import asyncio
from collections.abc import Collection, Mapping
from contextlib import aclosing
from functools import partial
from typing import Any

from langchain_core.exceptions import ContextOverflowError
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.errors import GraphRecursionError
from langgraph.pregel import Pregel
from langgraph.types import Command, Interrupt, Overwrite

from perdure.adapters.frameworks import langgraph_interrupts as interrupts
from perdure.adapters.frameworks import langgraph_tools
from perdure.adapters.frameworks.history import has_files
from perdure.adapters.frameworks.langchain_messages import CHECKPOINT_LOST
from perdure.adapters.frameworks.langgraph_history import GraphHistory
from perdure.adapters.frameworks.langgraph_packing import Packer
from perdure.adapters.frameworks.langgraph_progress import CaughtUp, Progress, saves_to_resume
from perdure.adapters.frameworks.langgraph_responses import Responses
from perdure.adapters.frameworks.langgraph_saver import TURN, allow_subgraphs_without_checkpoints
from perdure.adapters.frameworks.langgraph_threads import CONVERSATION, Threads
from perdure.adapters.frameworks.langgraph_watch import Watch
from perdure.adapters.frameworks.producer import ErasingProducer
from perdure.adapters.frameworks.relay import Relay, too_long
from perdure.adapters.frameworks.tool_calls import Terms
from perdure.adapters.hooks import Hook, Turn
from perdure.adapters.models.model import ModelError
from perdure.adapters.tools import DEFAULT_TIMEOUT

_Graph = Pregel[Any, Any, Any, Any]


def langgraph_producer(
    graph: _Graph,
    *,
    idempotent: Collection[str] = (),
    options: Hook[Turn, Mapping[str, Any]] | None = None,
    tool_timeout: float | None = DEFAULT_TIMEOUT,
) -> ErasingProducer:
    """Every tool goes through the ledger. `options(turn)` may give `config`, `context`, and further state as `input`.

    The graph's `ToolNode`s are hooked in place. Outside a turn they behave as before.
    """
    if not isinstance(graph, Pregel):
        raise TypeError(f"langgraph_producer takes a compiled graph, not {graph!r}. Call .compile() on a StateGraph.")
    if "messages" not in graph.channels:
        raise ValueError("The graph's state has no `messages`, which is where the history goes.")
    terms = Terms.checked(idempotent, tool_timeout)
    langgraph_tools.hook(graph)
    allow_subgraphs_without_checkpoints()

    threads = Threads()

    async def run(relay: Relay, given: dict[str, Any]) -> None:
        async with threads.running(f"{relay.turn.agent}/{relay.turn.conversation}"):
            await _Run(relay, graph).stream(given)

    async def erase(agent: str, conversation: str) -> None:
        app = _checkpointer_of(graph)
        if app:
            await threads.erase(app, f"{agent}/{conversation}")

    return ErasingProducer(run, terms, options, erase=erase)


def _checkpointer_of(graph: _Graph) -> BaseCheckpointSaver[Any] | None:
    """Asked for each time, since an app may set it only once its connections are open."""
    return graph.checkpointer if isinstance(graph.checkpointer, BaseCheckpointSaver) else None


class _Run:
    def __init__(self, relay: Relay, graph: _Graph) -> None:
        self._relay = relay
        self._turn = relay.turn
        self._app = _checkpointer_of(graph)
        self._watch = Watch(relay)
        self._responses = Responses(relay, self._watch)
        self._progress = Progress(relay, self._responses, self._app)
        self._graph = graph.copy({"checkpointer": self._progress.saver})
        self._raised: dict[str, Interrupt] = {}

    async def stream(self, options: dict[str, Any]) -> None:
        config = self._config(options.pop("config", None))
        input = await self._input(config, options.pop("input", {}))
        modes: Any = ["messages", "custom", "updates", "tasks"]
        options["durability"] = "sync"  # a node begins only once those before it are committed
        stream: Any = self._graph.astream(input, config, stream_mode=modes, subgraphs=True, **options)
        heartbeat = asyncio.create_task(self._watch.keep_alive())
        try:
            async with aclosing(stream):
                try:
                    async for _, mode, data in stream:
                        await self._take(mode, data)
                    await self._end()
                finally:
                    self._progress.stop()
        except GraphRecursionError:
            raise ModelError("The graph reached its recursion limit.") from None
        except ContextOverflowError as error:
            raise too_long(error) from None
        except (ValueError, NotImplementedError) as error:
            if error is self._watch.model_error and has_files(self._turn):  # one that it has no form for
                raise ModelError(f"The model raised {type(error).__name__}.", refusal="content") from None
            raise
        finally:
            heartbeat.cancel()

    def _config(self, given: RunnableConfig | None) -> RunnableConfig:
        turn = self._turn
        conversation = f"{turn.agent}/{turn.conversation}"
        # A deleted conversation begins again with another first message, and so with none of its old state.
        first = turn.messages[0]["id"] if turn.messages else turn.id
        ours: RunnableConfig = {
            "configurable": {"thread_id": f"{conversation}/{first}"},
            "metadata": {TURN: turn.id, CONVERSATION: conversation},
            "callbacks": [self._watch],
        }
        return merge_configs(ours, given)

    async def _input(self, config: RunnableConfig, state: Mapping[str, Any]) -> Any:
        """What the graph is started or resumed with."""
        turn = self._turn
        relay = self._relay
        saver = self._progress.saver
        saves = saves_to_resume(turn.saved, self._graph.nodes)
        framework_ids = {shown: own for save in saves for shown, own in save["calls"].items()}
        history = GraphHistory(turn, await self._graph.aget_state(config) if self._app else None)
        packer = Packer(saver.serde, history.before_reply(), partial(history.leaner, framework_ids))
        self._responses.known_ids = packer.message_ids
        saver.restore(packer, saves, history.cut_text())
        answers = await self._answers(config, framework_ids, has_saves=bool(saves))
        resumes = bool(saves or answers)
        langgraph_tools.current.set(
            langgraph_tools.GraphTools(relay, self._progress, framework_ids if resumes else None)
        )
        relay.adopt(framework_ids)
        if not saves:
            self._progress.begin_afresh(self._graph.nodes)
        if resumes:
            return Command(resume=answers) if answers else None
        messages = history.with_reply([call.id for call in relay.open])
        for call in relay.open.copy():
            relay.fail(call, CHECKPOINT_LOST)
        return {**state, "messages": Overwrite(messages) if self._app else messages}

    async def _answers(
        self, config: RunnableConfig, framework_ids: Mapping[str, str], *, has_saves: bool
    ) -> dict[str, Any] | None:
        """A person's answers to the interrupts that the graph has stopped at."""
        if self._turn.attempt == 1 or not (has_saves or self._app):
            return None
        saver = self._progress.saver
        saver.trusts_app = not has_saves
        snapshot = await self._graph.aget_state(config)
        answers = interrupts.answers(self._turn.reply, snapshot.interrupts, framework_ids)
        saver.trusts_app &= bool(answers)
        return answers

    async def _take(self, mode: str, data: Any) -> None:
        if mode == "messages":
            if self._responses.take(*data):
                await self._relay.taken()
        elif mode == "tasks":
            if "result" in data:
                await self._progress.task_ended(data["id"])
        elif mode == "updates":
            self._raised |= {interrupt.id: interrupt for interrupt in data.get("__interrupt__", ())}
        elif isinstance(data, CaughtUp):
            data.set()
        else:
            self._show_custom(data)
            await self._relay.taken()

    def _show_custom(self, value: Any) -> None:
        kind = value.get("type") if isinstance(value, dict) else None
        if isinstance(kind, str) and kind.startswith("data-") and "data" in value:
            name = kind.removeprefix("data-")
            self._relay.add_data(name, value["data"], value.get("id"), transient=bool(value.get("transient")))
        else:
            self._relay.add_data("custom", value)
        self._progress.note_speech()

    async def _end(self) -> None:
        self._responses.end()
        if not self._raised:
            return
        if self._progress.saver.fault and not self._app:
            raise ModelError("The graph was interrupted, and cannot go on, since its state cannot be serialised.")
        await self._relay.tools_ended()
        await self._progress.save(ends_step=True)
        interrupts.ask(self._relay, list(self._raised.values()))
        # An interrupt is saved with its question, or an older answer could be taken for its own.
        self._progress.saver.release_all()
        await self._progress.save(ends_step=False)
