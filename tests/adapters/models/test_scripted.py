import math

import anyio
import pytest
import trio

from perdure.adapters.models import (
    Call,
    Cut,
    Finish,
    ModelError,
    Pause,
    Reasoning,
    ReasoningEnd,
    ScriptedModel,
    ToolCall,
    ToolInput,
)
from tests.adapters.models.talk import STEP, ask, assistant, calls, collect, text, tool, until_failure, user


def going_on(prefix, how="prefill", anchor=""):
    note = [user("Note")] if how == "anchor" else []
    return ask(user("Hi"), assistant(prefix), *note, continuation=how, prefix=prefix, anchor=anchor)


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_text_streams_by_word_and_cjk_by_character(backend):
    events = anyio.run(collect, ScriptedModel(" One two\n\n你好。 ok", rate=1000), backend=backend)
    assert events == [" One ", "two\n\n", "你", "好", "。 ", "ok", Finish("stop")]


async def test_a_step_mixes_reasoning_text_and_calls():
    assert await collect(ScriptedModel([[Reasoning("Hm"), "So", Call("a", {"x": 1}), Call("b", "{", "id")]])) == [
        Reasoning("Hm"),
        ReasoningEnd(),
        "So",
        ToolInput(0, "", "a", '{"x":1}'),
        ToolCall(0, "", "a", '{"x":1}'),
        ToolInput(1, "id", "b", "{"),
        ToolCall(1, "id", "b", "{"),
        Finish("tool-calls"),
    ]


async def test_the_step_follows_from_the_tool_steps_of_this_turn():
    model = ScriptedModel([Call("first"), Call("second"), "All done"])
    earlier = [user("Old"), assistant(tool("old"), "Done"), user("New")]
    assert calls(await collect(model, ask(*earlier))) == [("first", "{}")]
    assert calls(await collect(model, ask(*earlier, assistant(tool("a"), tool("b"))))) == [("second", "{}")]
    reply = assistant(tool("a"), STEP, tool("b"), STEP, "All")
    request = ask(*earlier, reply, user("Note"), continuation="anchor", prefix="All", anchor="ll")
    assert text(await collect(model, request)) == "ll done"


async def test_running_out_of_steps_is_an_error():
    _, error = await until_failure(ScriptedModel([Call("a")]), ask(user("Hi"), assistant(tool("a"))))
    assert "step 2" in error.cause and not error.transient


async def test_a_function_sees_the_users_text_and_not_the_anchor_note():
    async def echo(request):
        return f"You said {request.user_text}"

    assert text(await collect(ScriptedModel(echo), going_on("You", "anchor", "You"))) == "You said Hi"
    assert text(await collect(ScriptedModel(lambda request: request.user_text))) == "Hi"


async def test_prefill_goes_on_from_every_cut():
    reply = "One  two\n你好 three"
    for cut in range(1, len(reply) + 1):
        prefix = reply[:cut].rstrip()
        assert prefix + text(await collect(ScriptedModel([[reply[:6], reply[6:]]]), going_on(prefix))) == reply


async def test_a_step_that_does_not_begin_with_the_prefix_starts_over():
    assert text(await collect(ScriptedModel("Another answer"), going_on("One"))) == "Another answer"


@pytest.mark.parametrize("fault", [Pause(math.inf), Cut(), ModelError("down")])
async def test_a_fault_at_the_cut_is_not_repeated_and_a_later_one_is(fault):
    model = ScriptedModel([[Reasoning("Hm"), "One ", fault, "two", Cut()]])
    assert await collect(model, going_on("One")) == [" ", "two"]


async def test_reattach_goes_on_from_the_cursor():
    model = ScriptedModel([["One two ", ModelError("down"), "three"]], continuation="reattach")
    events, _ = await until_failure(model)
    rest = await collect(model, ask(continuation="reattach", cursor=events[-1].cursor))
    assert (text(events), text(rest)) == ("One two ", "three")


async def test_tokens_keep_an_absolute_schedule_that_a_pause_moves(autojump_clock):
    times = []
    async for _ in ScriptedModel([["a b c d e ", Pause(10), "f g"]], rate=1).stream(ask()):
        times.append(round(trio.current_time(), 1))
        if len(times) == 1:
            await trio.sleep(2.5)
    assert times == [0, 2.5, 2.5, 3, 4, 14, 15, 15]


async def test_an_endless_pause_stalls(autojump_clock):
    with pytest.raises(trio.TooSlowError), trio.fail_after(1e6):
        await collect(ScriptedModel(Pause(math.inf)))


@pytest.mark.parametrize("options", [{"rate": 0}, {"rate": math.nan}, {"continuation": "nudge"}])
def test_bad_settings_fail_in_the_constructor(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ScriptedModel("Hi", **options)
