"""A model that says what it is told to, for testing agents."""

import inspect
import math
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import anyio
from attrs import Factory, frozen

from perdure.adapters.models.model import ModelError, checked_strategy
from perdure.adapters.models.pacing import Pacer
from perdure.core.model import Checkpoint, Finish, ModelEvent, Reasoning, ReasoningEnd, Strategy, ToolCall, ToolInput
from perdure.core.prompt import is_our_call, steps
from perdure.core.request import ModelRequest
from perdure.core.text import dumps


@frozen
class Call:
    """A tool call. Arguments given as a string are sent as they are, valid or not."""

    name: str
    arguments: Mapping[str, Any] | str = Factory(dict)
    id: str = ""


@frozen
class Pause:
    """Silence. `math.inf` is a stall."""

    seconds: float


@frozen
class Cut:
    """The stream ends here with no finish reason."""


Item: TypeAlias = ModelEvent | Call | Pause | Cut | BaseException
Step: TypeAlias = Item | Sequence[Item]
Script: TypeAlias = Item | Sequence[Step] | Callable[[ModelRequest], Step | Awaitable[Step]]

_CJK = "\u3000-\u30ff\u3400-\u9fff\uac00-\ud7af\uff00-\uffef"
_TOKEN = rf"\s*(?:[^\s{_CJK}]+|\S)\s*|\s+"
"""It is slow to compile, so that waits until a script runs."""


class ScriptedModel:
    """Streams `script`: one reply, a list with a step for each model call of a turn, or a function of the request.

    It keeps no state, so it behaves the same after a restart. Asked to continue, it goes on from the cut and skips
    the pauses and faults up to there, so `["one ", Pause(inf), "two"]` stalls once. A step whose text does not begin
    with the prefix is streamed whole, as by a model that starts over.

    `rate` is in tokens a second. A token is a word with its trailing whitespace, or one CJK character.
    """

    name = "scripted"

    def __init__(self, script: Script, *, rate: float | None = None, continuation: Strategy = "prefill") -> None:
        if rate is not None and not rate > 0:
            raise ValueError(f"rate must be above 0 tokens a second, or None for no limit, not {rate!r}")
        self.continuation = checked_strategy(continuation, "prefill", "anchor", "reattach", "restart")
        self._script = script
        self._interval = 1 / rate if rate else 0.0

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        items = _as_items(await self._step(request))
        said = _already_said(items, request)
        if said and request.continuation == "anchor":
            yield request.anchor
        interval = self._interval
        reach = Pacer.current().reach
        checkpoints = self.continuation == "reattach"
        now = due = anyio.current_time()
        for item in _remaining(items, said):
            if isinstance(item, str | Reasoning):
                text = item if isinstance(item, str) else item.text
                plain = isinstance(item, str) and not checkpoints
                for match in re.finditer(_TOKEN, text):
                    if due > now:
                        now = await reach(due)
                    due += interval
                    if plain:
                        yield match[0]
                    elif isinstance(item, Reasoning):
                        yield Reasoning(match[0])
                    else:
                        said += len(match[0])
                        yield Checkpoint({"said": said}, [match[0]])
            elif isinstance(item, Pause):
                await (anyio.sleep_forever() if math.isinf(item.seconds) else anyio.sleep(item.seconds))
                now = due = anyio.current_time()
            elif isinstance(item, BaseException):
                raise item
            elif isinstance(item, Cut):
                return
            else:
                yield item

    async def _step(self, request: ModelRequest) -> Step:
        script = self._script
        if callable(script):
            step = script(request)
            return await step if inspect.isawaitable(step) else step
        if isinstance(script, str) or not isinstance(script, Sequence):
            return script
        done = _steps_done(request)
        if done >= len(script):
            raise ModelError(f"the script has {len(script)} steps, and the turn asked for step {done + 1}")
        return script[done]


_Plain: TypeAlias = ModelEvent | Pause | Cut | BaseException


def _steps_done(request: ModelRequest) -> int:
    """How many of the reply's steps made a call. Any other step was cut, and is asked for again."""
    reply_steps = [step for message in request.reply for step in steps(message)]
    return sum(any(map(is_our_call, step)) for step in reply_steps)


def _as_items(step: Step) -> list[_Plain]:
    """A step with its calls spelled out, its reasoning ended and a `Finish`."""
    given = [step] if isinstance(step, str) or not isinstance(step, Sequence) else list(step)
    items: list[_Plain] = []
    calls = 0
    for item, following in zip(given, [*given[1:], None], strict=False):
        if isinstance(item, Call):
            arguments = item.arguments if isinstance(item.arguments, str) else dumps(dict(item.arguments)).decode()
            items += [ToolInput(calls, item.id, item.name, arguments), ToolCall(calls, item.id, item.name, arguments)]
            calls += 1
            continue
        if not isinstance(item, _Plain):
            raise TypeError(f"a scripted step holds text, Call, Pause, Cut, model events or exceptions, not {item!r}")
        items.append(item)
        if isinstance(item, ToolCall):
            calls += 1
        if isinstance(item, Reasoning) and (following is None or isinstance(following, str | Call | Finish)):
            items.append(ReasoningEnd())
    if not any(isinstance(item, Finish) for item in items):
        items.append(Finish("tool-calls" if calls else "stop"))
    return items


def _already_said(items: list[_Plain], request: ModelRequest) -> int:
    """How many characters of the step's text the request holds."""
    if request.continuation == "reattach" and request.cursor:
        return int(request.cursor.get("said", 0))
    if request.continuation not in ("prefill", "anchor"):
        return 0
    text = "".join([item for item in items if isinstance(item, str)])
    return len(request.prefix) if text.startswith(request.prefix) else 0


def _remaining(items: list[_Plain], said: int) -> Iterator[_Plain]:
    """The items without the first `said` characters of text, or the pauses, faults and reasoning up to there."""
    past_the_cut = not said
    for item in items:
        if isinstance(item, str):
            rest = item[said:]
            said = max(0, said - len(item))
            # A prefix has lost its trailing whitespace, so only other text shows that the cut is behind us.
            if rest and not rest.isspace():
                past_the_cut = True
            yield rest
        elif past_the_cut or isinstance(item, ToolInput | ToolCall | Finish):
            yield item
