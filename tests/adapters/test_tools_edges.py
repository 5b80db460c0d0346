"""Tools that end badly, and functions of unusual shapes."""

import asyncio
import dataclasses
import functools
import threading

import anyio
import pytest

from perdure.adapters import Runtime, tool
from perdure.adapters.models import Call, Finish
from perdure.adapters.models.body import provider_data
from perdure.adapters.runtime import process
from perdure.core.codecs.ai_sdk.codec import AISDKCodec
from perdure.core.codecs.draft import Draft
from tests.adapters.scenes import chatting, eventually, on_both_loops, results, scripted, states
from tests.adapters.test_tools import Address, once


@pytest.mark.parametrize("kind", [asyncio.CancelledError, KeyboardInterrupt, GeneratorExit])
@on_both_loops
async def test_whatever_a_thread_raises_fails_only_its_call(kind):
    @tool
    def fetch():
        raise kind

    assert results((await once(fetch)).message) == [f"The tool failed with {kind.__name__}."]


@on_both_loops
async def test_a_clean_up_that_fails_after_a_timeout_leaves_the_outcome_unknown():
    @tool(timeout=0.05)
    async def charge():
        try:
            await anyio.sleep_forever()
        finally:
            raise ConnectionError

    assert [(call.state, call.late) for call in (await once(charge)).calls] == [("unknown", None)]


@on_both_loops
async def test_an_async_tool_that_cannot_be_cancelled_still_times_out():
    gate = threading.Event()

    @tool(timeout=0.05)
    async def charge():
        return await anyio.to_thread.run_sync(gate.wait, 10)

    async with chatting(scripted(Call("charge"), "Done.", tools=[charge])) as chat:
        result = await chat.result(await chat.send("Go"))
        gate.set()
    assert states(result) == ["unknown"]


@on_both_loops
async def test_a_call_that_waits_for_a_thread_never_starts_after_a_stop(monkeypatch):
    monkeypatch.setattr(process, "TOOL_THREADS", 1)
    gate, ran = threading.Event(), []

    @tool
    def work():
        ran.append(1)
        gate.wait(10)

    agent = scripted(Call("work"), "Done.", tools=[work])
    async with Runtime(agent, "sqlite://") as runtime:
        first, second = runtime.chat(agent, "first"), runtime.chat(agent, "second")
        busy = await first.send("Go")
        await eventually(lambda: ran)
        stopped = await second.send("Go")
        await anyio.sleep(0.2)
        await second.stop()
        await second.result(stopped)
        gate.set()
        await first.result(busy)
        await anyio.sleep(0.1)
    assert ran == [1]


class Detached:
    def __repr__(self):
        raise RuntimeError


@dataclasses.dataclass
class Unset:
    total: int = dataclasses.field(init=False)


OUTPUTS = {
    "a frozenset key": {frozenset("a"): 1},
    "no repr": Detached(),
    "an unset field": Unset(),
    "deep": functools.reduce(lambda inner, _: [inner], range(3000), []),
    "a huge number": 10**5000,
}


@pytest.mark.parametrize("kind", OUTPUTS)
async def test_an_output_with_no_json_form_is_still_a_success(kind):
    assert states(await once(tool(name="charge")(lambda: OUTPUTS[kind]))) == ["ok"]


async def test_a_client_is_not_handed_a_call_whose_arguments_were_rejected():
    @tool(client=True)
    def locate(zoom: int): ...

    agent = scripted(Call("locate", {"zoom": "far"}), "Done.", tools=[locate])
    kinds = [chunk["type"] async for chunk in agent.stream("Go")]
    assert ("tool-input-error" in kinds, "tool-input-available" in kinds) == (True, False)


def test_a_rejected_call_keeps_its_providers_signature():
    codec, draft = AISDKCodec(), Draft()
    rejected = codec.call_rejected("c", "f", {}, "No.", {"gemini": {"signature": "s"}})
    codec.fold(draft, [*codec.call_start("c", "f", "m"), *rejected, *codec.output_error("c", "f", "No.")])
    assert provider_data(draft.call("c"), "gemini") == {"signature": "s"}


@pytest.mark.parametrize(
    "terms",
    [{"idempotent": "false"}, {"client": 1}, {"needs_approval": "no"}, {"client": True, "needs_approval": True}],
)
def test_terms_that_cannot_be_honoured_are_refused(terms):
    with pytest.raises((TypeError, ValueError), match=next(iter(terms))):
        tool(name="charge", **terms)(lambda: None)


async def test_a_lambda_gets_the_context_by_its_name():
    gated = tool(name="charge", needs_approval=lambda context: context.agent != "test")(lambda: "paid")
    assert results((await once(gated)).message) == ["paid"]


def send(to: "Address", key: str = "") -> "Unimported":  # noqa: F821
    return to.city + key


class Sender:
    async def __call__(self, to: "Address"):
        return to.city


@pytest.mark.parametrize("function", [send, functools.partial(send, key=""), Sender()])
async def test_any_callable_can_be_a_tool(function):
    assert results((await once(tool(name="send")(function), {"to": {"city": "Oslo"}})).message) == ["Oslo"]


def test_what_a_partial_binds_is_hidden_from_the_model():
    assert list(tool(name="send")(functools.partial(send, key="secret")).schema.parameters["properties"]) == ["to"]


async def test_the_result_says_why_the_model_ended():
    assert (await scripted(["Cut sho", Finish("length")]).generate("Go")).finish_reason == "length"
