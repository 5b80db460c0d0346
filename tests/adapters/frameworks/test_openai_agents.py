import asyncio
import json

import agents
import pytest
from agents.testing import ModelStep, ScriptedModel, assistant_message
from openai.types.responses import Response, ResponseCompletedEvent, ResponseOutputItemDoneEvent
from openai.types.responses.response_output_item import ImageGenerationCall
from openai.types.responses.response_output_text import AnnotationURLCitation

from perdure.adapters.frameworks.openai_agents import openai_agents_producer
from perdure.adapters.models import Call
from tests.adapters.frameworks.scripted import ask, calls_of, on_asyncio, openai_agents_agent, running

agents.set_tracing_disabled(True)


def once(*calls):
    return lambda seen: [json.dumps(seen.results)] if seen.results else calls


@on_asyncio
async def test_after_a_handoff_and_a_restart_an_approval_runs_the_second_agents_tool(tmp_path):
    paid = []

    def pay(context: agents.RunContextWrapper) -> str:
        paid.append(context.context)
        return "paid"

    def producer():
        def pays(seen):
            return ["Paid."] if ("ok", "paid") in seen.results else [Call("pay")]

        billing = openai_agents_agent(pays, [pay], gated=["pay"], name="billing")
        triage = openai_agents_agent(lambda seen: [Call("transfer_to_billing")], handoffs=[agents.handoff(billing)])
        return openai_agents_producer(triage, options=lambda turn: {"context": turn.caller})

    async with running(producer(), tmp_path) as runtime:
        handoff, gated = calls_of((await ask(runtime, caller="ada")).message)
    assert (handoff["output"], gated["state"], paid) == ({"assistant": "billing"}, "approval-requested", [])
    async with running(producer(), tmp_path) as runtime:
        chat = runtime.chat("a", "c")
        result = await chat.result(await chat.approve(gated["toolCallId"]))
    assert (result.text, paid, len(calls_of(result.message))) == ("Paid.", ["ada"], 2)


@pytest.mark.parametrize("trips", [False, True])
@on_asyncio
async def test_an_output_that_a_guardrail_rejects_is_never_stored(trips, tmp_path):
    verdicts = agents.ToolGuardrailFunctionOutput
    verdict = verdicts.raise_exception() if trips else verdicts.reject_content("Withheld.")

    @agents.function_tool(tool_output_guardrails=[agents.ToolOutputGuardrail(lambda data: verdict)])
    def look() -> str:
        return "hunter2"

    async with running(openai_agents_producer(openai_agents_agent(once(Call("look")), [look])), tmp_path) as runtime:
        result = await ask(runtime)
    assert "hunter2" not in repr(result)
    assert (result.outcome, result.text) == (("failed", "") if trips else ("completed", '[["ok", "Withheld."]]'))


@on_asyncio
async def test_an_input_guardrail_still_judges_an_approved_call(tmp_path):
    paid = []
    guardrail = agents.ToolInputGuardrail(lambda data: agents.ToolGuardrailFunctionOutput.reject_content("No."))

    @agents.function_tool(needs_approval=True, tool_input_guardrails=[guardrail])
    def pay() -> None:
        paid.append(1)

    async with running(openai_agents_producer(openai_agents_agent(once(Call("pay")), [pay])), tmp_path) as runtime:
        chat = runtime.chat("a", "c")
        await ask(runtime)
        result = await chat.result(await chat.approve("call_0"))
    assert (result.outcome, calls_of(result.message)[0]["errorText"], paid) == ("completed", "No.", [])


@on_asyncio
async def test_the_apps_error_text_is_for_a_failure_and_a_timeout_is_an_unknown_outcome(tmp_path):
    @agents.function_tool(timeout=0.5, failure_error_function=lambda context, error: "Try again.")
    async def charge(hangs: bool) -> None:
        await asyncio.sleep(60 * hangs)
        raise KeyError

    def script(seen):
        return [json.dumps(seen.results)] if seen.results[1:] else [Call("charge", {"hangs": bool(seen.results)})]

    async with running(openai_agents_producer(openai_agents_agent(script, [charge])), tmp_path) as runtime:
        result = await ask(runtime)
    (_, first), (_, second) = json.loads(result.text)
    assert ([call.state for call in result.calls], first) == (["error", "unknown"], "Try again.")
    assert "outcome of this call is unknown" in second


@on_asyncio
async def test_an_agent_that_runs_as_a_tool_is_one_call(tmp_path):
    helper = agents.Agent("helper", model=ScriptedModel([[assistant_message("Deep.")]])).as_tool("dig", "Dig.")
    agent = openai_agents_agent(once(Call("dig", {"input": "go"})), [helper])
    async with running(openai_agents_producer(agent), tmp_path) as runtime:
        result = await ask(runtime)
    assert (result.text, [call.name for call in result.calls]) == ('[["ok", "Deep."]]', ["dig"])
    assert agent.tools == [helper]


@on_asyncio
async def test_citations_and_generated_images_are_passed_on(tmp_path):
    message = assistant_message("See.")
    cited = AnnotationURLCitation(type="url_citation", url="https://a.example/", title="T", start_index=0, end_index=3)
    message.content[0].annotations.append(cited)
    image = ImageGenerationCall(type="image_generation_call", id="i", status="completed", result="aGVsbG8=")
    events = [
        ResponseOutputItemDoneEvent(type="response.output_item.done", item=item, output_index=at, sequence_number=at)
        for at, item in enumerate([image, message])
    ]
    response = Response.model_construct(id="r", model="m", output=[image, message], usage=None)
    events.append(ResponseCompletedEvent(type="response.completed", response=response, sequence_number=2))
    drawing = agents.ImageGenerationTool({"type": "image_generation"})
    agent = agents.Agent("a", model=ScriptedModel([ModelStep.stream(events)]), tools=[drawing])
    async with running(openai_agents_producer(agent), tmp_path) as runtime:
        parts = (await ask(runtime)).message["parts"]
    assert [part["url"] for part in parts if "url" in part] == ["data:image/png;base64,aGVsbG8=", "https://a.example/"]


@pytest.mark.parametrize(
    ("tools", "options", "cause"),
    [([agents.LocalShellTool(print)], {}, "LocalShellTool"), ([], {"conversation_id": "c"}, "conversation_id")],
)
@on_asyncio
async def test_what_would_pass_by_the_log_fails_before_the_model_is_asked(tools, options, cause, tmp_path):
    agent = agents.Agent("a", model=ScriptedModel([]), tools=tools)
    async with running(openai_agents_producer(agent, options=lambda turn: options), tmp_path) as runtime:
        result = await ask(runtime)
    assert (cause in result.error, result.requests) == (True, [])
