import asyncio
import json
import operator
from typing import Annotated

import pytest
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, ToolRuntime
from langgraph.types import Command, RetryPolicy, interrupt

from perdure.adapters.frameworks.langgraph import langgraph_producer
from perdure.adapters.models import Call, ModelError, Pause
from tests.adapters.frameworks.scripted import (
    ask,
    calls_of,
    chat_model,
    langgraph,
    langgraph_agent,
    on_asyncio,
    running,
)


class Counted(MessagesState):
    count: Annotated[int, operator.add]


def once(*calls):
    return lambda seen: [json.dumps(seen.results)] if seen.results else calls


def chain(*nodes, **options):
    graph = StateGraph(Counted).add_sequence([(f"node{index}", node) for index, node in enumerate(nodes)])
    return graph.add_edge(START, "node0").compile(**options)


def plan(name):
    return lambda state: {"messages": [AIMessage("", tool_calls=[{"id": "c1", "name": name, "args": {}}])]}


@on_asyncio
async def test_a_checkpointer_keeps_other_state_but_the_stored_history_replaces_its_messages(tmp_path):
    def answer(state):
        return {"messages": [AIMessage(f"{len(state['messages'])} messages, turn {state['count']}")], "count": 1}

    async with running(langgraph_producer(chain(answer, checkpointer=InMemorySaver())), tmp_path) as runtime:
        texts = [(await ask(runtime)).text, (await ask(runtime)).text]
        await runtime.chat("a", "c").delete()
        texts.append((await ask(runtime)).text)
    assert texts == ["1 messages, turn 0", "3 messages, turn 1", "1 messages, turn 0"]


@on_asyncio
async def test_context_config_and_input_reach_a_tool_whose_command_updates_the_state(tmp_path):
    @tool(description="A tool.")
    def bump(runtime: ToolRuntime[dict]) -> Command:
        seen = f"{runtime.context['user']} {runtime.config['configurable']['region']}"
        return Command(update={"count": 5, "messages": [ToolMessage(seen, tool_call_id=runtime.tool_call_id)]})

    def options(turn):
        return {"context": {"user": turn.caller}, "config": {"configurable": {"region": "eu"}}, "input": {"count": 1}}

    graph = chain(plan("bump"), ToolNode([bump]), lambda state: {"messages": [AIMessage(str(state["count"]))]})
    async with running(langgraph_producer(graph, options=options), tmp_path) as runtime:
        result = await ask(runtime, caller="ada")
    assert (result.text, calls_of(result.message)[0]["output"]) == ("6", "ada eu")


@on_asyncio
async def test_an_interrupt_in_a_tool_is_a_client_call_and_its_sibling_is_not_run_again(tmp_path):
    charged = []

    async def charge() -> str:
        await asyncio.sleep(0.05)
        charged.append(1)
        return "charged"

    async def confirm() -> str:
        return interrupt("Which colour?")

    agent = langgraph_agent(once(Call("charge"), Call("confirm")), [charge, confirm])
    calls = [{"id": name, "name": name, "args": {}} for name in ("charge", "confirm")]
    by_hand = chain(
        lambda state: {"messages": [AIMessage("", tool_calls=calls)]},
        ToolNode([tool(description="A tool.")(each) for each in (charge, confirm)]),
        lambda state: {"messages": [AIMessage(json.dumps([["ok", m.content] for m in state["messages"][-2:]]))]},
    )
    for graph in (agent, by_hand):
        charged.clear()
        async with running(langgraph_producer(graph.copy({"checkpointer": InMemorySaver()})), tmp_path) as runtime:
            chat, waiting = runtime.chat("a", "c"), await ask(runtime)
            question = calls_of(waiting.message)[-1]
            assert (question["type"], question["input"]) == ("tool-interrupt", {"value": "Which colour?"})
            result = await chat.result(await chat.answer(question["toolCallId"], "blue"))
        assert (json.loads(result.text), charged) == ([["ok", "charged"], ["ok", "blue"]], [1])


@on_asyncio
async def test_a_node_asks_twice_with_no_checkpointer_and_a_restart_between(tmp_path):
    def producer():
        return langgraph_producer(chain(lambda state: {"messages": [AIMessage(interrupt("1?") + interrupt("2?"))]}))

    async with running(producer(), tmp_path) as runtime:
        result = await ask(runtime)
    for question, answer in (("1?", "a"), ("2?", "b")):
        call = calls_of(result.message)[-1]
        assert call["input"] == {"value": question}
        async with running(producer(), tmp_path) as runtime:
            chat = runtime.chat("a", "c")
            result = await chat.result(await chat.answer(call["toolCallId"], answer))
    assert (result.outcome, result.text) == ("completed", "ab")


@pytest.mark.parametrize("same_graph", [True, False])
@on_asyncio
async def test_an_approval_outlives_the_apps_checkpointer_but_not_the_node_that_asked(same_graph, tmp_path):
    paid = []

    def pay() -> None:
        paid.append(1)

    async with running(langgraph(once(Call("pay")), [pay], gated=["pay"]), tmp_path) as runtime:
        await ask(runtime)
    async with running(langgraph(once(Call("pay")), [pay], gated=["pay"] * same_graph), tmp_path) as runtime:
        chat = runtime.chat("a", "c")
        result = await chat.result(await chat.approve("call_0"))
    assert (result.outcome, paid) == ("completed", [1] * same_graph)
    assert ("checkpoint was lost" in result.text) != same_graph


@on_asyncio
async def test_a_subgraphs_tools_are_in_the_ledger_and_a_tools_own_agent_is_not_shown(tmp_path):
    async def inner() -> str:
        return "deep"

    async def outer() -> str:
        state = await helper.ainvoke({"messages": [("user", "go")]})
        return state["messages"][-2].content

    helper = langgraph_agent(once("Not for the user.", Call("inner")), [inner])
    graph = chain(langgraph_agent(once(Call("outer")), [outer]))
    async with running(langgraph_producer(graph), tmp_path) as runtime:
        result = await ask(runtime)
    assert (result.text, [call.name for call in result.calls]) == ('[["ok", "deep"]]', ["outer"])
    assert len(calls_of(result.message)) == 1


@pytest.mark.parametrize("idempotent", [[], ["charge"]])
@on_asyncio
async def test_a_tool_that_a_node_calls_by_hand_runs_only_if_it_is_idempotent(idempotent, tmp_path):
    charged = []
    charge = tool("charge", description="A tool.")(lambda: charged.append(1))
    graph = chain(plan("charge"), lambda state: {"messages": [charge.invoke(state["messages"][-1].tool_calls[0])]})
    async with running(langgraph_producer(graph, idempotent=idempotent), tmp_path) as runtime:
        result = await ask(runtime)
    assert (len(charged), "outside a ToolNode" in (result.error or "")) == (len(idempotent), not idempotent)


@on_asyncio
async def test_handled_tool_errors_keep_the_exceptions_text_from_clients(tmp_path):
    @tool(description="A tool.")
    def broken() -> None:
        raise KeyError("hunter2")

    graph = chain(plan("broken"), ToolNode([broken], handle_tool_errors=True))
    async with running(langgraph_producer(graph), tmp_path) as runtime:
        assert calls_of((await ask(runtime)).message)[0]["errorText"] == "The tool failed."


@on_asyncio
async def test_models_in_parallel_nodes_do_not_mix_their_words(tmp_path):
    graph = StateGraph(MessagesState)
    for word in "ab":
        model = chat_model(lambda seen, word=word: [f"{word} ", Pause(0.01)] * 3)
        graph.add_node(word, (lambda state: state["messages"]) | model | (lambda said: {"messages": [said]}))
        graph.add_edge(START, word)
    async with running(langgraph_producer(graph.compile()), tmp_path) as runtime:
        assert (await ask(runtime)).text in ("a a a b b b ", "b b b a a a ")


@on_asyncio
async def test_signed_thinking_goes_back_to_the_model_with_its_call(tmp_path):
    thinking = {"type": "thinking", "thinking": "Hmm.", "signature": "signed"}

    def answer(state):
        if len(state["messages"]) > 1:
            return {"messages": [AIMessage(json.dumps(state["messages"][1].content))]}
        calls, metadata = [{"id": "c1", "name": "look", "args": {}}], {"model_provider": "anthropic"}
        return {"messages": [AIMessage([thinking], tool_calls=calls, response_metadata=metadata)]}

    async with running(langgraph_producer(chain(answer)), tmp_path) as runtime:
        first, second = await ask(runtime), await ask(runtime)
    assert [part["text"] for part in first.message["parts"] if part["type"] == "reasoning"] == ["Hmm."]
    assert json.loads(second.text) == [thinking]


@on_asyncio
async def test_outside_a_turn_the_graph_works_as_before():
    graph = chain(plan("look"), ToolNode([tool("look", description="A tool.")(lambda: "seen")]))
    langgraph_producer(graph)
    assert (await graph.ainvoke({"messages": []}))["messages"][-1].content == "seen"


@on_asyncio
async def test_the_graphs_own_retry_replaces_half_an_answer(tmp_path):
    faults = [ConnectionError()]
    model = chat_model(lambda seen: ["Half an ", Pause(0.05), faults.pop()] if faults else ["The whole answer."])
    node = (lambda state: state["messages"]) | model | (lambda said: {"messages": [said]})
    graph = StateGraph(MessagesState).add_node("model", node, retry_policy=RetryPolicy(0.01, jitter=False))
    async with running(langgraph_producer(graph.add_edge(START, "model").compile()), tmp_path) as runtime:
        assert (await ask(runtime)).text == "The whole answer."


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("said", [("ai", "Hi"), {"role": "assistant", "content": "Hi"}])
@on_asyncio
async def test_a_message_in_shorthand_is_shown_once(said, nested, tmp_path):
    graph = chain(lambda state: {"messages": [said]})
    async with running(langgraph_producer(chain(graph) if nested else graph), tmp_path) as runtime:
        assert [(await ask(runtime)).text, (await ask(runtime)).text] == ["Hi", "Hi"]


@on_asyncio
async def test_a_healthy_node_outlasts_the_stall_timeout_and_a_silent_model_does_not(tmp_path):
    runs = []
    pauses = [Pause(60)]
    model = chat_model(lambda seen: [pauses.pop()] if pauses else ["Done."])

    async def slow(state):
        runs.append("slow")
        await asyncio.sleep(2)

    async def write(state):
        runs.append("write")
        return {"messages": [await model.ainvoke(state["messages"])]}

    async with running(langgraph_producer(chain(slow, write)), tmp_path, stall_timeout=1) as runtime:
        assert ((await ask(runtime)).text, runs) == ("Done.", ["slow", "write", "write"])


@on_asyncio
async def test_the_summarisation_middleware_makes_as_many_summaries_as_in_the_graph_alone(tmp_path):
    summaries = []

    def graph():
        summariser = GenericFakeChatModel(messages=iter(lambda: summaries.append(1) or "Earlier.", None))
        middleware = SummarizationMiddleware(summariser, trigger=("messages", 8), keep=("messages", 2))
        return langgraph_agent(lambda seen: ["Fine."], middleware=[middleware], checkpointer=InMemorySaver())

    alone = graph()
    for _ in range(8):
        await alone.ainvoke({"messages": [("user", "hi")]}, {"configurable": {"thread_id": "t"}})
    assert len(summaries) == 2
    async with running(langgraph_producer(graph()), tmp_path) as runtime:
        assert [(await ask(runtime)).text for _ in range(8)] == ["Fine."] * 8
        assert len(await runtime.chat("a", "c").messages()) == 16
    assert len(summaries) == 4


@on_asyncio
async def test_after_a_failed_turn_the_stored_history_replaces_the_graphs_own_messages(tmp_path):
    def answer(state):
        if state["messages"][-1].content == "fail":
            raise ModelError("No.")
        return {"messages": [("system", "A note."), ("ai", " ".join(message.type for message in state["messages"]))]}

    async with running(langgraph_producer(chain(answer, checkpointer=InMemorySaver())), tmp_path) as runtime:
        texts = [(await ask(runtime, text)).text for text in ("hi", "hi", "fail", "hi")]
    assert texts == ["human", "human system ai human", "", "human ai human ai human human"]


@on_asyncio
async def test_a_delete_erases_the_conversations_checkpoints_and_no_others(tmp_path):
    saver = InMemorySaver()
    graph = chain(lambda state: {"messages": [("ai", "Noted.")]}, checkpointer=saver)
    async with running(langgraph_producer(graph), tmp_path) as runtime:
        other = runtime.chat("a", "c2")
        await other.result(await other.send("keep this"))
        await ask(runtime, "hunter2")
        assert "hunter2" in repr(saver.blobs)
        await runtime.chat("a", "c").delete()
        assert (await ask(runtime, "afresh")).text == "Noted."
    stored = repr((saver.blobs, saver.writes, saver.storage))
    assert ("hunter2" in stored, "keep this" in stored, "afresh" in stored) == (False, True, True)


@on_asyncio
async def test_citations_files_and_custom_data_are_passed_on(tmp_path):
    citations = [{"type": "citation", "url": url, "title": "T"} for url in ("https://a.example/", "javascript:x")]
    blocks = [
        {"type": "text", "text": "See.", "annotations": citations},
        {"type": "image", "base64": "aGVsbG8=", "mime_type": "image/png"},
    ]

    def answer(state):
        get_stream_writer()({"progress": 1})
        for degrees in (1, 2):
            get_stream_writer()({"type": "data-weather", "id": "w", "data": degrees})
        return {"messages": [AIMessage(blocks)]}

    async with running(langgraph_producer(chain(answer)), tmp_path) as runtime:
        parts = (await ask(runtime)).message["parts"]
    assert [(part["type"], part.get("url") or part.get("data")) for part in parts if part["type"] != "step-start"] == [
        ("data-custom", {"progress": 1}),
        ("data-weather", 2),
        ("text", None),
        ("source-url", "https://a.example/"),
        ("source-document", None),
        ("file", "data:image/png;base64,aGVsbG8="),
    ]


@on_asyncio
async def test_a_model_that_a_node_calls_synchronously_is_on_record(tmp_path):
    usage = {"input_tokens": 3, "output_tokens": 2, "total_tokens": 5}
    model = GenericFakeChatModel(messages=iter(lambda: AIMessage("Hi", usage_metadata=usage), None))
    model.disable_streaming = True

    def in_a_thread(state):
        return {"messages": [model.invoke(state["messages"])]}

    async def on_the_loop(state):
        return in_a_thread(state)

    async with running(langgraph_producer(chain(in_a_thread, on_the_loop)), tmp_path) as runtime:
        result = await ask(runtime)
    assert (result.text, result.usage) == ("HiHi", {"input_tokens": 6, "output_tokens": 4})


def test_a_version_in_which_the_hook_would_not_hold_is_refused(monkeypatch):
    async def runs_its_calls_another_way(self, input, config, runtime):
        return await self._run_call(input)

    graph = chain(plan("look"), ToolNode([]))
    monkeypatch.setattr(ToolNode, "_afunc", runs_its_calls_another_way)
    with pytest.raises(RuntimeError, match="cannot take through the ledger"):
        langgraph_producer(graph)
