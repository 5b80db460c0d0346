"""Decides when what a graph has finished is committed, so that its checkpoint and the reply always agree.

A recovery runs the unfinished tasks again and withdraws what they said. The reply can only be cut at one place, so:

- With no unfinished task in the reply, a save ends the step, and the reply so far stands.
- With one, the step goes on. The save then holds what the finished tasks have said in it, as `speech.py` explains.
- A tool's start ends the step even so, since its result would make the reply stand anyway.
"""

import asyncio
from collections.abc import Collection, Sequence
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.config import get_stream_writer

from perdure.adapters.frameworks.langgraph.packing import Packer
from perdure.adapters.frameworks.langgraph.responses import Responses
from perdure.adapters.frameworks.langgraph.saver import Listener, TurnSaver
from perdure.adapters.frameworks.recorder import Recorder
from perdure.adapters.models.model import ContinuationRefused
from perdure.adapters.telemetry import log_exception
from perdure.core.text import Json

_KEY = "langgraph"


class CaughtUp(asyncio.Event):
    """Sent down the graph's own stream, and set once all before it has been given to the recorder."""


def saves_to_resume(saved: Sequence[Any], nodes: Collection[str]) -> list[Json]:
    """Those since the graph last began at `START`. None if its state could not be saved, or it has lost a node."""
    saves: list[Json] = []
    for save in [each[_KEY] for each in saved if isinstance(each, dict) and _KEY in each]:
        saves = [save] if "nodes" in save else [*saves, save]
    if not saves or any("abandoned" in save for save in saves):
        return []
    return saves if set(saves[0].get("nodes", ())) <= set(nodes) else []


class Progress:
    def __init__(self, recorder: Recorder, responses: Responses, app: BaseCheckpointSaver[Any] | None) -> None:
        self._recorder = recorder
        self._responses = responses
        self.saver = TurnSaver(app, recorder.turn.id, Listener(self._task_wrote, self._caught_up, self._checkpointed))
        self._opening: Json = {}
        self._written: set[str] = set()
        self._heard: set[str] = set()
        """A task is finished once the saver has its writes and the stream has told of its end, in either order."""
        self._speech = responses.speech
        self._saved_speech: list[Any] = []
        self._saved_calls = 0
        self._markers: set[CaughtUp] = set()
        self._saving = asyncio.Lock()
        self._is_over = False
        self._abandoned = False
        recorder.before_result = self._before_result

    def begin_afresh(self, nodes: Collection[str]) -> None:
        self._opening = {"nodes": sorted(nodes)}

    def say_again(self, save: Json, packer: Packer) -> None:
        """Go on from the turn's last save."""
        self._saved_speech = save.get("said", [])
        if self._saved_speech and self._recorder.turn.prefix:
            raise ContinuationRefused("the cut text is that of several nodes")
        self._responses.say_again(map(packer.unpack, self._saved_speech))

    async def task_ended(self, task: str) -> None:
        self._responses.refuse_splice()
        self._responses.take_shorthand(task)
        self._heard.add(task)
        await self._finish_task(task)

    async def catch_up(self) -> None:
        """From inside a node: wait until all that the graph has streamed has been given to the recorder."""
        if self._is_over:
            return
        marker = CaughtUp()
        self._markers.add(marker)
        get_stream_writer()(marker)
        await marker.wait()
        self._markers.discard(marker)

    def stop(self) -> None:
        """The recorder is given nothing more, so nothing may wait for that, or be saved."""
        self._is_over = True
        for marker in self._markers:
            marker.set()

    async def save(self, *, ends_step: bool) -> None:
        async with self._saving:
            if self._is_over or self._abandoned:
                return
            if ends_step:
                self._responses.stand()
            self._speech.pack_finished(self.saver.pack)
            save = self._news()
            if save:
                await self._recorder.save({_KEY: save}, ends_step=ends_step and not self._abandoned)

    def _before_result(self) -> None:
        """What is about to stand must not be said again."""
        self._responses.stand()
        still_unshown = self._speech.packed
        said = [each for each in self._saved_speech if each in still_unshown]
        if said != self._saved_speech and not (self._is_over or self._abandoned):
            self._saved_speech = said
            self._recorder.begin_save({_KEY: {"entries": [], "blobs": {}, "calls": {}, "said": said}}, ends_step=True)

    def _news(self) -> Json | None:
        fault = self.saver.fault
        if fault:
            turn = self._recorder.turn
            log_exception("a graph's state cannot be saved", fault, agent=turn.agent, turn=turn.id)
            self._abandoned = True
            return {"abandoned": True}
        calls = self._recorder.shown[self._saved_calls :]
        self._saved_calls += len(calls)
        ready = self.saver.take_ready()
        said = self._speech.packed
        if not (calls or ready["entries"] or ready["blobs"] or said != self._saved_speech):
            return None
        self._saved_speech = said
        save = self._opening | ready | {"calls": {call.id: call.framework_id for call in calls}, "said": said}
        self._opening = {}
        return save

    async def _task_wrote(self, task: str) -> None:
        self._written.add(task)
        await self._finish_task(task)

    async def _finish_task(self, task: str) -> None:
        if self._is_over or task not in self._heard or task not in self._written:
            return
        self._written.remove(task)
        self._speech.speakers -= {place for place in self._speech.speakers if task in place}
        self.saver.release(task)
        await self.save(ends_step=not self._speech.speakers)

    async def _caught_up(self, namespace: str) -> None:
        if namespace:  # the root graph yields all that it has before it makes a checkpoint
            await self.catch_up()

    async def _checkpointed(self, namespace: str) -> None:
        inside = f"{namespace}|" if namespace else ""
        self._speech.speakers -= {place for place in self._speech.speakers if place.startswith(inside)}
        await self.save(ends_step=not self._speech.speakers)
