"""Turns what a framework does in one attempt into chunks of the agent's vocabulary.

The framework runs in a task of its own and calls in from there, in order: a model's events, the end of its response,
then that response's tools.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Container, Coroutine, Mapping, Sequence
from typing import Any

import anyio
from attrs import Factory, define

from perdure.adapters.frameworks.tool_calls import CALLS_BEFORE_WAIT, WAITING, Terms, ToolCalls, running_tool
from perdure.adapters.hooks import Turn
from perdure.adapters.models.failures import from_status
from perdure.adapters.models.findings import web_link
from perdure.adapters.models.model import ModelError
from perdure.adapters.models.stream import Sink, Stream
from perdure.adapters.runtime.invocation import as_json
from perdure.adapters.tools import ToolError
from perdure.core.codecs.draft import tool_name
from perdure.core.model import Finish, ModelEvent, Source, ToolCall
from perdure.core.state.records import Call
from perdure.core.text import Json, dumps, mend
from perdure.core.turn.from_model import FromModel

BACKLOG = 256
"""The framework is held up once this many events or chunks wait to be taken."""

NOT_RUN = "The agent did not run this call."


@define(eq=False)
class OpenCall:
    """A call that clients have been shown, and that has no result yet."""

    id: str
    framework_id: str
    """Differs from `id` if the provider's was empty or had been used before."""
    name: str
    arguments: str
    claimed: bool = False


@define(eq=False)
class _Save:
    state: Json
    ends_step: bool
    done: asyncio.Event = Factory(asyncio.Event)


@define
class _TakenIds:
    earlier: Container[str]
    in_reply: set[str]

    def __contains__(self, id: object) -> bool:
        return id in self.in_reply or id in self.earlier


class Recorder:
    def __init__(self, turn: Turn, terms: Terms) -> None:
        self.turn = turn
        self._codec = turn.codec
        self.terms = terms
        self.tools = ToolCalls(turn, terms)
        calls = [part for part in turn.reply["parts"] if "toolCallId" in part]
        self._ids = _TakenIds(turn.taken_call_ids, {part["toolCallId"] for part in calls})
        self._count = len(calls)
        self.open = [
            _reopened(part)
            for part in calls
            if part["state"] == "approval-responded" and part["approval"].get("approved")
        ]
        """At first, the calls that a person has just approved."""
        self.shown: list[OpenCall] = []
        """Every call of this attempt."""
        self.before_result: Callable[[], None] = lambda: None
        """No recovery withdraws a result, or what was written before it."""
        self._response: FromModel | None = None
        self._steps = 0
        self._events: list[ModelEvent] = []
        self._chunks: list[Json | _Save] = []
        self._saves: list[_Save] = []
        self._loop = asyncio.get_running_loop()
        self._ready: asyncio.Future[None] = self._loop.create_future()
        self._takers: list[asyncio.Future[None]] = []
        self._running: set[asyncio.Event] = set()
        self._is_over = False
        self._sink: Sink[Json] | None = None
        self._is_yielding = False

    def chunks(self, work: Callable[[], Coroutine[Any, Any, None]]) -> Stream[Json]:
        """Run the framework, and yield what it writes."""
        return Stream(self._yield_chunks(work), self._divert)

    def _divert(self, sink: Sink[Json]) -> None:
        self._sink = sink

    async def _yield_chunks(self, work: Callable[[], Coroutine[Any, Any, None]]) -> AsyncGenerator[Json, None]:
        task = self._loop.create_task(self._finish(work))
        task.add_done_callback(lambda _: self._wake())
        takers: list[asyncio.Future[None]] = []
        try:
            while True:
                self._is_yielding = False
                await self._ready
                self._is_yielding = True
                self._ready = self._loop.create_future()
                done = task.done()
                self._write_events()
                chunks = self._chunks
                takers = self._takers
                self._chunks = []
                self._takers = []
                for chunk in chunks:
                    if isinstance(chunk, _Save):
                        await self.turn.save(chunk.state, ends_step=chunk.ends_step)
                        self._saves.remove(chunk)
                        chunk.done.set()
                    else:
                        yield chunk
                for taker in takers:
                    if not taker.done():
                        taker.set_result(None)
                if done:
                    task.result()
                    return
        finally:
            self._is_over = True
            self._sink = None
            task.cancel()
            for taker in (*takers, *self._takers):
                taker.cancel()
            for save in self._saves:
                save.done.set()
            with anyio.CancelScope(shield=True):
                await asyncio.gather(task, return_exceptions=True)

    # A model's response

    def add(self, event: ModelEvent) -> bool:
        """Returns whether the caller must await `taken` before it adds more."""
        response = self._response or self._begin_response()
        has_yielded_all = not (self._is_yielding or self._ready.done())
        if self._sink and has_yielded_all and type(event) is str:
            chunks = response.take((event,))
            if not self._sink(chunks):
                self._write(chunks)
            return False
        self._events.append(event)
        self._wake()
        return len(self._events) >= BACKLOG

    async def taken(self) -> None:
        """Wait until all that was written has been yielded. The wait is cancelled if the attempt is over."""
        taker = self._loop.create_future()
        self._takers.append(taker)
        if self._is_over:
            taker.cancel()
        self._wake()
        await taker

    async def begin_request(self, model: str) -> Callable[[Finish], None]:
        """As `Turn.begin_request`. A tool that outlives the attempt may still make its requests."""
        if running_tool.get():
            return await self.turn.begin_request(model)
        await self.taken()
        finished = await self.turn.begin_request(model)
        await self.taken()  # the turn may have been ended instead
        return finished

    async def save(self, state: Json, *, ends_step: bool) -> None:
        """As `Turn.save`, right after what has been written so far, whatever is written in the meantime."""
        await self.begin_save(state, ends_step=ends_step).wait()

    def begin_save(self, state: Json, *, ends_step: bool) -> asyncio.Event:
        save = _Save(state, ends_step)
        if self._is_over:
            save.done.set()
        else:
            self._saves.append(save)
            self._write([save])
        return save.done

    def add_data(self, name: str, value: Any, id: object = None, *, transient: bool = False) -> None:
        part_id = None if id is None else mend(str(id))
        self._write(self._codec.data(mend(name), as_json(value), part_id, transient=transient))

    def end_response(self, calls: Sequence[ToolCall] = ()) -> list[OpenCall]:
        if self._response is None and not calls:
            return []
        response = self._response or self._begin_response()
        self._write_events()
        chunks, shown = response.finish([(call, Call(call.id, call.name, call.arguments)) for call in calls])
        self._response = None
        self._write(chunks)
        opened = [OpenCall(s.id, call.id, s.name, s.arguments) for call, s in zip(calls, shown, strict=True)]
        self._ids.in_reply.update(call.id for call in opened)
        self._count += len(opened)
        self.open += opened
        self.shown += opened
        return opened

    # Its calls

    def adopt(self, framework_ids: Mapping[str, str]) -> None:
        """Take up the calls that a saved step left open. `framework_ids` has the framework's id for each."""
        for part in self.turn.reply["parts"]:
            if part.get("state") == "input-available" and not part.get("providerExecuted"):
                self.open.append(_reopened(part))
        for call in self.open:
            call.framework_id = framework_ids.get(call.id, call.id)

    def claim(self, framework_id: str, name: str | None = None) -> OpenCall | None:
        """The open call that the framework means by this id, unless it is being dealt with."""
        for call in self.open:
            if call.framework_id == framework_id and name in (None, call.name) and not call.claimed:
                call.claimed = True
                return call
        return None

    def show(self, framework_id: str, name: str, arguments: str) -> OpenCall:
        """Show and claim a call that no streamed response held."""
        self.end_response()
        (call,) = self.end_response([ToolCall(0, framework_id, name, arguments)])
        call.claimed = True
        return call

    async def run_tool(self, call: OpenCall, execute: Callable[[], Awaitable[Any]]) -> Any:
        """As `ToolCalls.run`, and the result is shown."""
        ended = asyncio.Event()
        self._running.add(ended)
        try:
            await self.taken()  # the call is stored before its start is
            output = await self.tools.run(call.id, call.name, call.arguments, execute)
        except ToolError as error:
            self.fail(call, str(error))
            raise
        else:
            self.succeed(call, output)
            return output
        finally:
            call.claimed = False
            self._running.remove(ended)
            ended.set()

    def succeed(self, call: OpenCall, output: Any) -> None:
        self._settle(call, self._codec.output(call.id, call.name, output))

    def fail(self, call: OpenCall, error: str) -> None:
        self._settle(call, self._codec.output_error(call.id, call.name, error))

    def deny(self, call: OpenCall) -> None:
        self._settle(call, self._codec.output_denied(call.id, call.name))

    async def tools_ended(self) -> None:
        while self._running:
            await next(iter(self._running)).wait()

    def wait_for_person(self, approvals: Mapping[OpenCall, str], client_calls: Sequence[OpenCall]) -> None:
        """End on these questions, which pauses the turn. `approvals` gives each approval its id."""
        for call in self.open.copy():
            if call in approvals:
                self._write(self._codec.approval_request(call.id, approvals[call]))
            elif call not in client_calls:
                self.fail(call, WAITING)
        self.open.clear()
        self._write(self._codec.metadata({CALLS_BEFORE_WAIT: self._count}))

    async def _finish(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        running_tool.set(None)  # a tool may have started this turn
        try:
            await work()
        except Exception as error:
            failure = _provider_failure(error)
            if failure:
                raise failure from None
            raise
        self.end_response()
        await self.tools_ended()
        for call in self.open.copy():  # or a client would be asked to run it
            self.fail(call, NOT_RUN)
        if self._steps:
            self._write(self._codec.step_end())

    def _begin_response(self) -> FromModel:
        if self._steps:
            self._write(self._codec.step_end())
        self._steps += 1
        self._response = FromModel(
            self._codec, f"{self.turn.id}-{self.turn.attempt}-{self._steps}", self._ids, resumes=False
        )
        return self._response

    def _settle(self, call: OpenCall, chunks: list[Json]) -> None:
        if call in self.open:
            self.open.remove(call)
            self.before_result()
            self._write(chunks)

    def _write(self, chunks: Sequence[Json | _Save]) -> None:
        self._write_events()
        self._chunks += chunks
        self._wake()

    def _wake(self) -> None:
        if not self._ready.done():
            self._ready.set_result(None)

    def _write_events(self) -> None:
        if self._events and self._response:
            self._chunks += self._response.take(self._events)
            self._events = []


def _reopened(part: Json) -> OpenCall:
    return OpenCall(part["toolCallId"], part["toolCallId"], tool_name(part), dumps(part.get("input")).decode())


def source(url: object, title: object, filename: object = None) -> Source:
    return Source(web_link(url), mend(str(title)) if title else None, mend(str(filename)) if filename else None)


def too_long(error: Exception) -> ModelError:
    """For an error that the framework has recognised as an overflow of the context."""
    failure = _provider_failure(error) or ModelError("the request did not fit the model's context.")
    return ModelError(failure.cause, refusal="too-long", window=failure.window, detail=failure.detail)


def usage_of(**counts: int | None) -> dict[str, int]:
    """The frameworks give zero for what a provider did not report."""
    return {name: count for name, count in counts.items() if count}


def _provider_failure(error: Exception) -> ModelError | None:
    """Pydantic AI and the providers' SDKs all name an HTTP error's status alike. It tells whether to try again."""
    status = getattr(error, "status_code", None)
    if not isinstance(status, int) or status < 400:
        return None
    headers = getattr(error, "headers", None) or getattr(getattr(error, "response", None), "headers", None) or {}
    return from_status(status, headers, getattr(error, "body", None))
