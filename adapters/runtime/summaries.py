"""Has a summary written: by the agent's `summariser`, or else by the turn's own model."""

from contextlib import aclosing

import anyio

from perdure.adapters.hooks import SummaryRequest, call_hook
from perdure.adapters.models.fallback import Announce, announced_stream
from perdure.adapters.models.model import Model, ModelError, is_model, name_of, no_finish_reason, provider_of
from perdure.adapters.runtime.host import Host, named
from perdure.adapters.runtime.settings import TurnSettings
from perdure.core import commands as c
from perdure.core import events as e
from perdure.core.context.squeeze import SummaryTask
from perdure.core.model import Checkpoint, Finish
from perdure.core.request import ModelRequest
from perdure.core.text import mend
from perdure.core.wire.checks import text_message

SUMMARY_TIMEOUT = 300.0
OVERRUN = 2
"""A model that writes this many times what it was asked for is not read to its end."""


async def summarise(host: Host, settings: TurnSettings, command: c.Summarise) -> e.Summarised:
    summariser = host.agent.summariser or (await settings.of(command.turn)).model
    task = command.task

    async def announce(name: str) -> None:
        await put_on_record(host, e.Prepared(host.process.now(), command.attempt, "restart", None, name))

    with anyio.move_on_after(SUMMARY_TIMEOUT):
        if is_model(summariser):
            with host.spans.request(command.turn.turn, name_of(summariser), provider_of(summariser)).current() as work:
                text, finish = await _ask_model(summariser, task, announce)
                work.finished(finish)
            return e.Summarised(host.process.now(), command.attempt, mend(text), finish)
        assert callable(summariser)
        request = SummaryRequest(
            **named(host, command.turn.turn),
            caller=command.turn.caller,
            summary=task.without_text.text,
            text=task.text,
            max_chars=task.max_chars,
        )
        answer = await call_hook(summariser, request)
        if not isinstance(answer, str):
            raise ModelError(f"The summariser must return text, not {type(answer).__name__}.")
        return e.Summarised(host.process.now(), command.attempt, mend(answer))
    raise ModelError(f"The summary took more than {SUMMARY_TIMEOUT:g} seconds.")


async def put_on_record(host: Host, prepared: e.Prepared) -> None:
    """Returns once the request may be sent."""
    host.handle(prepared)
    await host.settled()
    await anyio.lowlevel.checkpoint_if_cancelled()  # the core may have given up the attempt instead


async def _ask_model(model: Model, task: SummaryTask, announce: Announce) -> tuple[str, Finish]:
    request = ModelRequest([text_message("summarise", task.prompt)], task.instructions)
    text = ""
    finish: Finish | None = None
    async with aclosing(await announced_stream(model, request, announce)) as events:
        async for event in events:
            for inner in event.events if isinstance(event, Checkpoint) else (event,):
                if isinstance(inner, Finish):
                    finish = inner
                elif isinstance(inner, str):
                    text += inner
            if len(text) > OVERRUN * task.max_chars:
                return text, Finish("length")
    if finish is None:
        raise no_finish_reason()
    return text, finish
