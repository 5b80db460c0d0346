import asyncio
import json
import operator
from typing import Annotated

import pytest
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, ToolRuntime
from langgraph.types import Command, RetryPolicy, interrupt

from perdure.adapters.frameworks.langgraph import langgraph_producer
from perdure.adapters.models import Call, Pause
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
async def test_an_interrupt_with_no_checkpointer_says_what_is_missing(tmp_path):
    async with running(langgraph_producer(chain(lambda state: interrupt("?"))), tmp_path) as runtime:
        assert "checkpointer" in (await ask(runtime)).error


@on_asyncio
async def test_an_approval_whose_checkpoint_is_lost_runs_nothing_and_the_model_is_told(tmp_path):
    paid = []

    def pay() -> None:
        paid.append(1)

    async with running(langgraph(once(Call("pay")), [pay], gated=["pay"]), tmp_path) as runtime:
        await ask(runtime)
    async with running(langgraph(once(Call("pay")), [pay], gated=["pay"]), tmp_path) as runtime:
        chat = runtime.chat("a", "c")
        result = await chat.result(await chat.approve("call_0"))
    assert (result.outcome, paid) == ("completed", [])
    assert "checkpoint was lost" in result.text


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
