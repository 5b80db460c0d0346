import math

import anyio
import pytest

from perdure.adapters import Agent, CallSettings, TurnFailed, tool
from perdure.adapters.models import Call, Cut, ModelError, Pause, ScriptedModel
from tests.adapters.scenes import on_both_loops, results, scripted

MODEL = ScriptedModel("Hello.")


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"name": "a/b"}, "part of its URL"),
        ({"model": None}, "either model= or producer="),
        ({"producer": print}, "either model= or producer="),
        ({"model": "gpt"}, "takes a model"),
        ({"continuation": "anchor"}, "Set it on the model"),
        ({"model": None, "producer": print, "instructions": "x"}, "are for a model"),
        ({"model": None, "producer": "app:run"}, "producer= takes a function"),
        ({"tools": [print]}, "Decorate it with @tool"),
        ({"tools": [tool(name="x")(lambda: 1), tool(name="x")(lambda: 2)]}, "Two tools"),
        ({"vocabulary": "agui"}, "unknown vocabulary"),
        ({"overlap": "merge"}, "overlap must be one of"),
        ({"max_steps": 0}, "max_steps must be"),
        ({"stall_timeout": math.nan}, "stall_timeout must be"),
        ({"budget": 5}, "budget= takes a Budget"),
        ({"authorize": True}, "authorize= takes a function"),
    ],
)
def test_a_wrong_setting_is_named(settings, error):
    with pytest.raises((TypeError, ValueError), match=error):
        Agent(**{"name": "test", "model": MODEL} | settings)


@on_both_loops
async def test_prepare_call_chooses_the_model_instructions_and_tools_once_for_a_turn():
    seen = []

    def script(request):
        return f"{request.instructions} {[t.name for t in request.tools]}" if request.reply else Call("secret")

    async def prepare(turn):
        seen.append((turn.text, turn.caller))
        return CallSettings(model=ScriptedModel(script), instructions="Be brief.", tools=[tool(name="open")(lambda: 1)])

    agent = Agent("test", model=MODEL, tools=[tool(name="secret")(lambda: 1)], prepare_call=prepare)
    result = await agent.generate("Go", caller="ada")
    assert (result.text, seen) == ("Be brief. ['open']", [("Go", "ada")])
    assert "no tool named 'secret'" in results(result.message)[0]


async def test_a_prepared_model_is_continued_in_its_own_way():
    model = ScriptedModel(
        lambda r: "one two." if r.continuation == "anchor" else ["one ", Cut()], continuation="anchor"
    )
    assert (
        await scripted("unused", prepare_call=lambda _: CallSettings(model=model)).generate("Go")
    ).text == "one two."


@pytest.mark.parametrize("chosen", [{"model": MODEL}, CallSettings(model="gpt"), CallSettings(tools=[print])])
async def test_wrong_settings_from_prepare_call_fail_the_turn_at_once(chosen):
    with pytest.raises(TurnFailed, match=r"^prepare_call"):
        await scripted("unused", prepare_call=lambda _: chosen).generate("Go")


@on_both_loops
async def test_generate_takes_a_history_and_keeps_nothing():
    agent = scripted(lambda request: " ".join(message["role"] for message in request.messages))
    history = [{"role": role, "parts": [{"type": "text", "text": "x"}]} for role in ("user", "assistant", "user")]
    assert (await agent.generate(history)).text == "user assistant user"
    assert (await agent.generate("Again")).text == "user"


@on_both_loops
async def test_a_failed_stream_ends_in_an_error_chunk():
    chunks = [chunk async for chunk in scripted(ModelError("No credit.")).stream("Go")]
    assert {"type": "error", "errorText": "No credit."} in chunks


@on_both_loops
async def test_cancelling_generate_stops_the_turn():
    ended = []

    def script(_):
        scope.cancel()
        return Pause(math.inf)

    with anyio.CancelScope() as scope:
        await scripted(script, on_turn_end=ended.append).generate("Go")
    assert [result.outcome for result in ended] == ["stopped"]
