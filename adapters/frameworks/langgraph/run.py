"""One attempt of a graph: what it is started or resumed with, and what becomes of its stream."""

import asyncio
from collections.abc import Mapping
from contextlib import aclosing
from contextvars import Context
from functools import partial
from typing import Any

from langchain_core.exceptions import ContextOverflowError
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.errors import GraphRecursionError
from langgraph.pregel import Pregel
from langgraph.types import Command, Interrupt, Overwrite

from perdure.adapters.frameworks.history import has_files
from perdure.adapters.frameworks.langgraph.callbacks import Callbacks
from perdure.adapters.frameworks.langgraph.history import GraphHistory
from perdure.adapters.frameworks.langgraph.interrupts import answers_to, ask
from perdure.adapters.frameworks.langgraph.messages import CHECKPOINT_LOST
from perdure.adapters.frameworks.langgraph.packing import Packer
from perdure.adapters.frameworks.langgraph.progress import CaughtUp, Progress, saves_to_resume
from perdure.adapters.frameworks.langgraph.responses import Responses
from perdure.adapters.frameworks.langgraph.saver import TURN
from perdure.adapters.frameworks.langgraph.threads import CONVERSATION
from perdure.adapters.frameworks.langgraph.tools import GraphTools, current
from perdure.adapters.frameworks.recorder import Recorder, too_long
from perdure.adapters.models.model import ModelError

Graph = Pregel[Any, Any, Any, Any]


def checkpointer_of(graph: Graph) -> BaseCheckpointSaver[Any] | None:
    """Asked for each time, since an app may set it only once its connections are open."""
    return graph.checkpointer if isinstance(graph.checkpointer, BaseCheckpointSaver) else None


class GraphRun:
    def __init__(self, recorder: Recorder, graph: Graph) -> None:
        self._recorder = recorder
        self._turn = recorder.turn
        self._app = checkpointer_of(graph)
        self._callbacks = Callbacks(recorder)
        self._responses = Responses(recorder, self._callbacks)
        self._progress = Progress(recorder, self._responses, self._app)
        self._graph = graph.copy({"checkpointer": self._progress.saver})
        self._raised: dict[str, Interrupt] = {}

    async def stream(self, options: dict[str, Any]) -> None:
        config = self._config(options.pop("config", None))
        input = await self._input(config, options.pop("input", {}))
        modes: Any = ["messages", "custom", "updates", "tasks"]
        options["durability"] = "sync"  # a node begins only once those before it are committed
        stream: Any = self._graph.astream(input, config, stream_mode=modes, subgraphs=True, **options)
        # A cancelled timer keeps its context until it is due, and ours holds the whole run.
        heartbeat = asyncio.create_task(self._callbacks.keep_alive(), context=Context())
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
            if error is self._callbacks.model_error and has_files(self._turn):  # one that it has no form for
                raise ModelError(f"The model raised {type(error).__name__}.", refusal="content") from None
            raise
        finally:
            heartbeat.cancel()

    def _config(self, given: RunnableConfig | None) -> RunnableConfig:
        turn = self._turn
        conversation = f"{turn.agent}/{turn.conversation}"
        # A deleted conversation begins again with another first message, and so with none of its old state.
        first = turn.first_message_id or turn.id
        ours: RunnableConfig = {
            "configurable": {"thread_id": f"{conversation}/{first}"},
            "metadata": {TURN: turn.id, CONVERSATION: conversation},
            "callbacks": [self._callbacks],
        }
        return merge_configs(ours, given)

    async def _input(self, config: RunnableConfig, state: Mapping[str, Any]) -> Any:
        """What the graph is started or resumed with."""
        turn = self._turn
        recorder = self._recorder
        saver = self._progress.saver
        saves = saves_to_resume(turn.saved, self._graph.nodes)
        framework_ids = {shown: own for save in saves for shown, own in save["calls"].items()}
        history = GraphHistory(turn, await self._graph.aget_state(config) if self._app else None)
        packer = Packer(saver.serde, history.before_reply(), partial(history.leaner, framework_ids))
        self._responses.known_ids = packer.message_ids
        saver.restore(packer, saves, history.cut_text())
        answers = await self._answers(config, framework_ids, has_saves=bool(saves))
        resumes = bool(saves or answers)
        current.set(GraphTools(recorder, self._progress, framework_ids if resumes else None))
        recorder.adopt(framework_ids)
        if saves:
            self._progress.say_again(saves[-1], packer)
        else:
            self._progress.begin_afresh(self._graph.nodes)
        if resumes:
            return Command(resume=answers) if answers else None
        messages = history.with_reply([call.id for call in recorder.open])
        for call in recorder.open.copy():
            recorder.fail(call, CHECKPOINT_LOST)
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
        answers = answers_to(self._turn.reply, snapshot.interrupts, framework_ids)
        saver.trusts_app &= bool(answers)
        return answers

    async def _take(self, mode: str, data: Any) -> None:
        if mode == "messages":
            if self._responses.take(*data):
                await self._recorder.taken()
        elif mode == "tasks":
            if "result" in data:
                await self._progress.task_ended(data["id"])
        elif mode == "updates":
            self._raised |= {interrupt.id: interrupt for interrupt in data.get("__interrupt__", ())}
        elif isinstance(data, CaughtUp):
            data.set()
        else:
            self._responses.take_custom(data)
            await self._recorder.taken()

    async def _end(self) -> None:
        self._responses.end()
        if not self._raised:
            return
        if self._progress.saver.fault and not self._app:
            raise ModelError("The graph was interrupted, and cannot go on, since its state cannot be serialised.")
        await self._recorder.tools_ended()
        await self._progress.save(ends_step=True)
        ask(self._recorder, list(self._raised.values()))
        # An interrupt is saved with its question, or an older answer could be taken for its own.
        self._progress.saver.release_all()
        await self._progress.save(ends_step=False)
