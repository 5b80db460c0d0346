import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass

import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, ApprovalRequired, CallDeferred, ModelRetry, RunContext, ToolReturn, UsageLimits
from pydantic_ai import messages as m
from pydantic_ai.capabilities import ModelFallback
from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.models import CompletedStreamedResponse
from pydantic_ai.models.function import DeltaThinkingPart, DeltaToolCall, FunctionModel

from perdure import adapters
from perdure.adapters.frameworks.pydantic_ai import pydantic_ai_producer
from perdure.adapters.models import Call, Pause
from tests.adapters.frameworks.scripted import ask, calls_of, on_asyncio, pydantic_ai, pydantic_ai_agent, running


def until_ok(name):
    return lambda seen: [str(seen.results[-1][1])] if seen.results and seen.results[-1][0] == "ok" else [Call(name)]


@on_asyncio
async def test_deps_come_from_the_turn_and_the_system_prompt_is_sent_in_every_turn(tmp_path):
    prompts = []

    async def whoami(ctx: RunContext[str]) -> str:
        return ctx.deps

    def script(seen):
        prompts.append(
            [p.content for message in seen.messages for p in message.parts if p.part_kind == "system-prompt"]
        )
        return until_ok("whoami")(seen)

    agent = pydantic_ai_agent(script, [whoami], system_prompt="Be brief.")
    async with running(pydantic_ai_producer(agent, options=lambda turn: {"deps": turn.caller}), tmp_path) as runtime:
        assert [(await ask(runtime, caller=name)).text for name in ("ada", "bob")] == ["ada", "bob"]
    assert prompts == [["Be brief."]] * 4


@on_asyncio
async def test_model_retry_reaches_the_model_and_the_tool_runs_again(tmp_path):
    faults = [ModelRetry("Try once more.")]

    async def flaky() -> ToolReturn:
        if faults:
            raise faults.pop()
        return ToolReturn("fine", metadata="hunter2")

    async with running(pydantic_ai(until_ok("flaky"), [flaky]), tmp_path) as runtime:
        result = await ask(runtime)
    assert [part.get("errorText") or part["output"] for part in calls_of(result.message)] == ["Try once more.", "fine"]


@on_asyncio
async def test_spent_retries_and_usage_limits_end_the_turn_with_no_further_attempt(tmp_path):
    runs = []

    async def never() -> None:
        runs.append(1)
        raise ModelRetry("No.")

    def options(turn):
        return {"usage_limits": UsageLimits(request_limit=1)} if turn.text == "limited" else {}

    async with running(pydantic_ai(until_ok("never"), [never], options=options), tmp_path) as runtime:
        assert ((await ask(runtime)).error, len(runs)) == ("The agent raised ToolRetriesExceeded.", 2)
        assert ((await ask(runtime, "limited")).error, len(runs)) == ("The agent raised UsageLimitExceeded.", 3)


@on_asyncio
async def test_a_tool_that_asks_for_approval_itself_runs_once_it_is_given_after_a_restart(tmp_path):
    async def pay(ctx: RunContext) -> str:
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        return "paid"

    producer = pydantic_ai(until_ok("pay"), [pay])
    async with running(producer, tmp_path) as runtime:
        assert (await ask(runtime)).outcome == "waiting"
    async with running(producer, tmp_path) as runtime:
        chat = runtime.chat("a", "c")
        result = await chat.result(await chat.approve("call_0"))
    assert (result.text, [part["output"] for part in calls_of(result.message)]) == ("paid", ["paid"])


@on_asyncio
async def test_a_deferred_call_is_answered_by_the_client(tmp_path):
    async def locate() -> str:
        raise CallDeferred

    async with running(pydantic_ai(until_ok("locate"), [locate]), tmp_path) as runtime:
        assert (await ask(runtime)).outcome == "waiting"
        chat = runtime.chat("a", "c")
        assert (await chat.result(await chat.answer("call_0", "Oslo"))).text == "Oslo"


@on_asyncio
async def test_structured_output_is_a_settled_call(tmp_path):
    class City(BaseModel):
        name: str

    agent = pydantic_ai_agent(lambda seen: [Call("final_result", {"name": "Oslo"})], output_type=City)
    async with running(pydantic_ai_producer(agent), tmp_path) as runtime:
        result = await ask(runtime)
    (part,) = calls_of(result.message)
    assert (result.outcome, part["state"], part["input"]) == ("completed", "output-available", {"name": "Oslo"})


@on_asyncio
async def test_signed_thinking_goes_back_to_the_model_with_its_call(tmp_path):
    async def stream(messages, _):
        if len(messages) == 1:
            yield {0: DeltaThinkingPart(content="Hm")}
            yield {0: DeltaThinkingPart(content="m.", signature="signed")}
            yield {1: DeltaToolCall("pay", "{}", tool_call_id="c1")}
        else:
            yield f"{messages[1].parts[0].content} {messages[1].parts[0].signature}"

    agent = Agent(FunctionModel(stream_function=stream))
    agent.tool_plain(name="pay", requires_approval=True)(lambda: None)
    async with running(pydantic_ai_producer(agent), tmp_path) as runtime:
        await ask(runtime)
        chat = runtime.chat("a", "c")
        assert (await chat.result(await chat.approve("c1"))).text == "Hmm. signed"


@pytest.mark.parametrize("visibility", ["private", "redacted"])
@on_asyncio
async def test_a_tool_that_clients_must_not_see_is_refused(visibility, tmp_path):
    agent = pydantic_ai_agent(until_ok("secret"))
    agent.tool_plain(name="secret", ui_visibility=visibility)(lambda: "hunter2")
    async with running(pydantic_ai_producer(agent), tmp_path) as runtime:
        result = await ask(runtime)
    assert "ui_visibility" in result.error
    assert (result.message, result.calls) == (None, [])


@on_asyncio
async def test_the_agents_own_fallback_does_not_follow_half_an_answer(tmp_path):
    faults = [ModelAPIError("first", "gone")]
    spare = pydantic_ai_agent(lambda seen: ["The whole answer."]).model
    agent = pydantic_ai_agent(
        lambda seen: ["Half an ", Pause(0.05), faults.pop()] if faults else ["The whole answer."],
        capabilities=[ModelFallback(spare)],
    )
    async with running(pydantic_ai_producer(agent), tmp_path) as runtime:
        assert (await ask(runtime)).text == "The whole answer."


@on_asyncio
async def test_an_imported_system_message_follows_the_agents_own_prompt(tmp_path):
    def script(seen):
        return [p.content for message in seen.messages for p in message.parts if p.part_kind == "system-prompt"]

    agent = pydantic_ai_agent(script, system_prompt="Rules. ")
    async with running(pydantic_ai_producer(agent), tmp_path) as runtime:
        summary = {"role": "system", "parts": [{"type": "text", "text": "Summary."}]}
        await runtime.chat("a", "c").import_messages([summary])
        assert (await ask(runtime)).text == "Rules. Summary."


@pytest.mark.parametrize("cut", [False, True])
@on_asyncio
async def test_an_output_function_is_in_the_ledger_and_a_restart_does_not_run_it_again(cut, tmp_path):
    refunds, begun = [], asyncio.Event()

    async def refund(cents: int) -> str:
        refunds.append(cents)
        begun.set()
        await asyncio.sleep(3600 if cut and len(refunds) == 1 else 0)
        return "refunded"

    agent = pydantic_ai_agent(lambda seen: [Call("final_result", {"cents": 5})], output_type=refund)
    producer = pydantic_ai_producer(agent)
    async with adapters.Runtime(
        adapters.Agent("a", producer=producer), f"sqlite:///{tmp_path}/chat.db", grace=0.2
    ) as runtime:
        await runtime.chat("a", "c").send("hi")
        await begun.wait()
    async with running(producer, tmp_path) as runtime:
        result = await runtime.chat("a", "c").result()
    assert refunds == [5]
    assert (result.outcome, result.calls[0].state) == (("failed", "unknown") if cut else ("completed", "ok"))


@dataclass(kw_only=True)
class Weather(m.CustomEvent, name="weather"):
    degrees: int


@dataclass(kw_only=True)
class Audit(m.CustomEvent, name="audit", ui=False):
    secret: str


@on_asyncio
async def test_citations_files_and_custom_events_are_passed_on(tmp_path):
    cited = m.TextPart("See.", citations=[m.Citation([m.WebCitationSource("https://a.example/", title="T")])])
    responses = [[m.ToolCallPart("look")], [cited, m.FilePart(m.BinaryContent(b"hello", media_type="image/png"))]]

    class Whole(FunctionModel):
        @asynccontextmanager
        async def request_stream(self, messages, settings, parameters, context=None):
            yield CompletedStreamedResponse(
                m.ModelResponse(responses.pop(0)), model_request_parameters=parameters, replay_events=True
            )

    async def look(ctx: RunContext) -> None:
        await ctx.emit(Weather(degrees=3))
        await ctx.emit(Audit(secret="hunter2"))

    async with running(pydantic_ai_producer(Agent(Whole(print), tools=[look])), tmp_path) as runtime:
        parts = (await ask(runtime)).message["parts"]
    assert {part["type"]: part.get("url") or part.get("data") for part in parts if part["type"] != "step-start"} == {
        "tool-look": None,
        "data-weather": {"degrees": 3},
        "text": None,
        "source-url": "https://a.example/",
        "file": "data:image/png;base64,aGVsbG8=",
    }
