"""The checkpointer that a graph runs on during one attempt.

Within a turn the truth is in the turn's own log, where a checkpoint is committed together with the part of the reply
that it accounts for. The app's checkpointer, if there is one, gets every write too, and carries state between turns.
It can be ahead of the log, so what it has of this turn is passed over.

An entry goes through three stages. A task's writes are *held* until the run has passed on what the task said. They are
then *ready*, as a checkpoint is at once. The run takes what is ready when the reply is at a point where it can stand.
"""

import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from attrs import frozen
from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT

from perdure.adapters.frameworks.langgraph.packing import Packer
from perdure.core.text import Json

TURN = "perdure_turn"
"""In the metadata of each checkpoint."""


@frozen
class Listener:
    task_wrote: Callable[[str], Awaitable[None]]
    caught_up: Callable[[str], Awaitable[None]]
    checkpointed: Callable[[str], Awaitable[None]]
    """Before and after a checkpoint is ready. They get its namespace, and the graph's next nodes wait for them."""


class _NoWrite(Future[None]):
    def __await__(self) -> Iterator[None]:
        return iter(())


def allow_subgraphs_without_checkpoints() -> None:
    """Under `durability="sync"`, LangGraph waits for a subgraph's write even if it has `checkpointer=False`.

    It then raises an `AttributeError`. With this default it finds a write that is done, and nothing else changes.
    """
    loop = getattr(sys.modules.get("langgraph.pregel._loop"), "PregelLoop", None)
    if loop and not hasattr(loop, "_put_checkpoint_fut"):
        no_write = _NoWrite()
        no_write.set_result(None)
        loop._put_checkpoint_fut = no_write


class _Log:
    """Apart from the saver, which LangGraph may copy."""

    def __init__(self, packer: Packer) -> None:
        self.packer = packer
        self.checkpoints: dict[str, dict[str, Json]] = {}
        """By namespace, then by id."""
        self.writes: dict[tuple[str, str], list[Json]] = {}
        self.held: dict[str, list[Json]] = {}
        self.ready: list[Json] = []
        self.fault: Exception | None = None
        """Why the state cannot be serialised. The graph then runs on the app's checkpointer alone."""
        self.cut: tuple[str, Sequence[BaseMessage]] = ("", ())
        """A checkpoint's id, and messages that are added to it."""

    def enter(self, entry: Json) -> None:
        if "task" in entry:
            self.writes.setdefault((entry["namespace"], entry["id"]), []).append(entry)
        else:
            self.checkpoints.setdefault(entry["namespace"], {})[entry["id"]] = entry


class TurnSaver(BaseCheckpointSaver[Any]):
    def __init__(self, app: BaseCheckpointSaver[Any] | None, turn: str, listener: Listener) -> None:
        super().__init__(serde=app.serde if app else None)
        self._app = app
        self._turn = turn
        self._listener = listener
        self._log = _Log(Packer(self.serde, (), lambda message: message))
        self.trusts_app = False
        """Set if the log has no usable account of a turn that had begun."""

    # For the run

    def restore(self, packer: Packer, saves: Iterable[Json], cut: Sequence[BaseMessage]) -> None:
        """`cut` is what a model must see after the last checkpoint's messages, to go on from its cut text."""
        log = self._log
        log.packer = packer
        for save in saves:
            packer.restore(save["blobs"])
            for entry in save["entries"]:
                log.enter(entry)
                if "task" not in entry:
                    log.cut = (entry["id"], cut)

    @property
    def fault(self) -> Exception | None:
        return self._log.fault

    def release(self, task: str) -> None:
        self._log.ready += self._log.held.pop(task, ())

    def release_all(self) -> None:
        for task in list(self._log.held):
            self.release(task)

    def pack(self, value: Any) -> Any:
        """None if it cannot be serialised, which is a fault."""
        with self._packing() as packer:
            return packer.pack(value)
        return None

    def take_ready(self) -> Json:
        entries = self._log.ready
        self._log.ready = []
        return {"entries": entries, "blobs": self._log.packer.take_new_blobs()}

    # For LangGraph. A subgraph that a node invokes synchronously uses the sync methods, and cannot be held up.

    def get_next_version(self, current: Any, channel: None) -> Any:
        if self._app:
            return self._app.get_next_version(current, channel)
        return int(str(current or 0).partition(".")[0]) + 1

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        found = self._find(config)
        if found or self._app is None:
            return found
        found = self._app.get_tuple(config)
        while found and self._is_passed_over(found):
            found = self._app.get_tuple(found.parent_config) if found.parent_config else None
        return found

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        found = self._find(config)
        if found or self._app is None:
            return found
        found = await self._app.aget_tuple(config)
        while found and self._is_passed_over(found):
            found = await self._app.aget_tuple(found.parent_config) if found.parent_config else None
        return found

    async def aget_transcript(self, **arguments: Any) -> Any:
        assert self._app, "a transcript cannot be packed, so only the app's checkpointer has one"
        return await self._app.aget_transcript(**arguments)

    def put(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata, versions: ChannelVersions
    ) -> RunnableConfig:
        if self._app:
            self._app.put(config, checkpoint, metadata, versions)
        self._add_checkpoint(config, checkpoint, metadata)
        return _address(config, checkpoint["id"])

    async def aput(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata, versions: ChannelVersions
    ) -> RunnableConfig:
        if self._app:
            await self._app.aput(config, checkpoint, metadata, versions)
        namespace = _namespace(config)
        await self._listener.caught_up(namespace)
        self._add_checkpoint(config, checkpoint, metadata)
        if metadata.get("source") != "input":  # no node runs before the next one
            await self._listener.checkpointed(namespace)
        return _address(config, checkpoint["id"])

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        self._add_writes(config, writes, task_id)
        if self._app:
            self._app.put_writes(config, writes, task_id, task_path)

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        self._add_writes(config, writes, task_id)
        if not any(channel in (ERROR, INTERRUPT) for channel, _ in writes):
            await self._listener.task_wrote(task_id)
        if self._app:
            await self._app.aput_writes(config, writes, task_id, task_path)

    # The log

    @contextmanager
    def _packing(self) -> Iterator[Packer]:
        try:
            yield self._log.packer
        except (TypeError, ValueError, RecursionError) as error:
            self._log.fault = error

    def _add_checkpoint(self, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata) -> None:
        log = self._log
        namespace = _namespace(config)
        parent = config["configurable"].get("checkpoint_id")
        for entry in log.writes.get((namespace, parent or ""), ()):
            self.release(entry["task"])
        if log.fault:
            return
        values = dict(checkpoint["channel_values"])
        if not namespace and metadata.get("source") == "input":
            values.pop("messages", None)  # the last turn's, which the input replaces
        with self._packing() as packer:
            entry = {
                "namespace": namespace,
                "id": checkpoint["id"],
                "parent": parent,
                "frame": packer.pack([{**checkpoint, "channel_values": {}}, dict(metadata)]),
                "values": packer.pack_each(values),
            }
            log.enter(entry)
            log.ready.append(entry)

    def _add_writes(self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task: str) -> None:
        log = self._log
        if log.fault or any(channel == ERROR for channel, _ in writes):
            return
        with self._packing() as packer:
            entry = {
                "namespace": _namespace(config),
                "id": config["configurable"]["checkpoint_id"],
                "task": task,
                "writes": [[channel, packer.pack(value)] for channel, value in writes],
            }
            log.enter(entry)
            log.held.setdefault(task, []).append(entry)

    def _find(self, config: RunnableConfig) -> CheckpointTuple | None:
        log = self._log
        namespace = _namespace(config)
        entries = log.checkpoints.get(namespace, {})
        entry = entries.get(config["configurable"].get("checkpoint_id") or max(entries, default=""))
        if entry is None or log.fault:
            return None
        checkpoint, metadata = log.packer.unpack(entry["frame"])
        values = log.packer.unpack_each(entry["values"])
        cut_id, cut = log.cut
        if cut_id == entry["id"] and isinstance(values.get("messages"), list):
            values["messages"] += cut
        return CheckpointTuple(
            config=_address(config, entry["id"]),
            checkpoint=checkpoint | {"channel_values": values},
            metadata=metadata,
            parent_config=_address(config, entry["parent"]) if entry["parent"] else None,
            pending_writes=self._pending_writes(namespace, entry["id"]),
        )

    def _pending_writes(self, namespace: str, checkpoint: str) -> list[tuple[str, str, Any]]:
        """A task that is resumed writes again, and its later interrupt or answers replace the earlier."""
        log = self._log
        latest = {}
        for entry in log.writes.get((namespace, checkpoint), ()):
            for position, (channel, value) in enumerate(entry["writes"]):
                latest[entry["task"], WRITES_IDX_MAP.get(channel, position)] = (entry["task"], channel, value)
        return [(task, channel, log.packer.unpack(value)) for task, channel, value in latest.values()]

    def _is_passed_over(self, found: CheckpointTuple) -> bool:
        return found.metadata.get(TURN) == self._turn and not (self.trusts_app or self._log.fault)


def _namespace(config: RunnableConfig) -> str:
    return str(config["configurable"].get("checkpoint_ns", ""))


def _address(config: RunnableConfig, checkpoint: str) -> RunnableConfig:
    thread = config["configurable"]["thread_id"]
    return {"configurable": {"thread_id": thread, "checkpoint_ns": _namespace(config), "checkpoint_id": checkpoint}}
