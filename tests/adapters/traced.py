"""The cases of `test_tracing.py`. Each prints what it found, as JSON."""

import asyncio
import json
import logging
import math
import sys
import warnings
from pathlib import Path

import httpx2

from perdure.adapters import Agent, App, tool
from perdure.adapters.models import Call, Finish, ModelError, Pause, ScriptedModel
from tests.adapters.scenes import chatting, doomed, scripted, shown, store_in
from tests.support.tab import user


def recording():
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    exporter = InMemorySpanExporter()
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    return exporter, trace.get_tracer("app")


def taken(exporter):
    spans = exporter.get_finished_spans()
    exporter.clear()
    return [
        {
            "name": span.name,
            "trace": f"{span.context.trace_id:032x}",
            "id": span.context.span_id,
            "parent": span.parent and span.parent.span_id,
            "attributes": dict(span.attributes),
            "events": [dict(event.attributes) for event in span.events],
        }
        for span in spans
    ]


async def turns(folder):
    exporter, tracer = recording()
    found = {}

    @tool
    def look() -> str:
        with tracer.start_as_current_span("the app's own"):
            return "secret result"

    helper = Agent("helper", model=ScriptedModel("Helped."))
    steps = [[Call("look"), Call("helper", {"task": "help"})], ["secret answer", Finish(usage={"output_tokens": 3})]]
    tools = [look, helper.as_tool("Help.")]

    app = App(scripted(*steps, tools=tools), "sqlite://", authorize=lambda access: True)
    async with app.runtime, httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://test") as http:
        headers = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
        await http.post("/api/test/chat", json={"id": "c", "messages": [user("secret question")]}, headers=headers)
    found["over http"] = taken(exporter)

    await scripted(*steps, tools=tools, trace_content=True).generate("secret question")
    found["with content"] = taken(exporter)

    cut = scripted(["Half ", Pause(math.inf), "and half."])
    async with doomed(cut, store_in(Path(folder))) as chat:
        await chat.send("Hi")
        await shown(chat, "Half")
    async with chatting(cut, store_in(Path(folder))) as chat:
        await chat.result()
    found["crashed"] = taken(exporter)

    async with chatting(scripted(ModelError("A secret."))) as chat:
        await chat.result(await chat.send("Hi"))
    found["failing"] = taken(exporter)

    await _with_a_child_and_a_wait()
    found["waited"] = taken(exporter)
    return found


async def _with_a_child_and_a_wait():
    @tool(needs_approval=True)
    def pay() -> str:
        return "paid"

    def costing(tokens):
        return Finish(usage={"output_tokens": tokens})

    helper = Agent("helper", model=ScriptedModel([["Helped.", costing(10)]]))
    steps = [[Call("helper", {"task": "help"}), costing(1)], [Call("pay"), costing(100)], ["Paid.", costing(1000)]]
    async with chatting(scripted(*steps, tools=[pay, helper.as_tool("Help.")])) as chat:
        waiting = await chat.result(await chat.send("Hi"))
        await chat.result(await chat.approve(waiting.calls[-1].id))


async def untraced():
    await scripted("Hello.").generate("Hi")
    return [name for name in sys.modules if name.startswith("opentelemetry")]


async def instrumented(library):
    from tests.support.providers import FakeAnthropic, FakeChat, FakeResponses

    if library == "logfire":
        import logfire

        logfire.configure(send_to_logfire=False, console=False, inspect_arguments=False)
        logfire.instrument_openai()
        logfire.instrument_anthropic()
    else:
        from openinference.instrumentation.anthropic import AnthropicInstrumentor
        from openinference.instrumentation.openai import OpenAIInstrumentor

        recording()
        OpenAIInstrumentor().instrument()
        AnthropicInstrumentor().instrument()
    logged = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: logged.append(handler.format(record)[-600:])
    for name in (None, "logfire"):
        logging.getLogger(name).addHandler(handler)
    texts = []
    with warnings.catch_warnings(record=True) as warned:
        for kind in (FakeChat, FakeResponses, FakeAnthropic):
            with kind("Hello.") as fake:
                texts.append((await Agent("test", model=fake.model()).generate("Hi")).text)
    return {"texts": texts, "logged": logged + [str(warning.message) for warning in warned]}


if __name__ == "__main__":
    print(json.dumps(asyncio.run(globals()[sys.argv[1]](*sys.argv[2:]))))
