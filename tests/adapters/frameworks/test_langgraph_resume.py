"""A graph goes on from its turn's last checkpoint, and the reply agrees with it."""

import asyncio
import signal
import sqlite3
import threading

import pytest
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph

from perdure.adapters.frameworks.langgraph import langgraph_producer
from perdure.adapters.models import Call, Pause
from tests.adapters.frameworks.scripted import ask, calls_of, chat_model, langgraph_agent, on_asyncio, running
from tests.adapters.frameworks.test_langgraph import Counted, chain
from tests.support.server import Server, until
from tests.support.tab import Tab


@pytest.fixture
def runs():
    return []


@pytest.fixture
def node(runs):
    def node(name, *answers):
        """Streams each answer in turn, and the last from then on. With none it is silent."""
        model = chat_model(lambda seen: answers[min(runs.count(name), len(answers)) - 1])

        async def run(state):
            runs.append(name)
            return {"count": 1, "messages": [await model.ainvoke(state["messages"])] if answers else []}

        return run

    return node


def breaks(text):
    return [text, Pause(0.2), OSError()]


def counts(state):
    return {"messages": [AIMessage(f"{state['count']} {len(state['messages'])}")]}


@pytest.mark.parametrize("vocabulary", ["ai-sdk", "ag-ui", "pi"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("checkpointer", [None, InMemorySaver])
@on_asyncio
async def test_only_the_cut_node_runs_again(checkpointer, nested, vocabulary, node, runs, tmp_path):
    nodes = [node("plan", ["Plan. "]), node("crm"), node("write", breaks("Half"), ["Whole. "])]
    graph = chain(*([chain(*nodes)] if nested else nodes), counts, checkpointer=checkpointer and checkpointer())
    async with running(langgraph_producer(graph), tmp_path, vocabulary=vocabulary) as runtime:
        assert (await ask(runtime)).text == "Plan. Whole. 3 3"
    assert runs == ["plan", "crm", "write", "write"]


@on_asyncio
async def test_a_finished_subgraph_is_neither_run_nor_shown_again_when_the_node_around_it_is(node, runs, tmp_path):
    inner = chain(node("inner", ["Inner. "]))
    faults = [OSError()]

    async def outer(state):
        result = await inner.ainvoke(state)
        if faults:
            raise faults.pop()
        return result

    async with running(langgraph_producer(chain(outer, counts)), tmp_path) as runtime:
        assert ((await ask(runtime)).text, runs) == ("Inner. 1 2", ["inner"])


@on_asyncio
async def test_a_subgraph_that_wants_no_checkpoints_runs(node, tmp_path):
    graph = chain(chain(node("inner", ["Inner. "]), checkpointer=False), counts)
    async with running(langgraph_producer(graph), tmp_path) as runtime:
        assert (await ask(runtime)).text == "Inner. 1 2"


def side_by_side(**nodes):
    graph = StateGraph(Counted)
    for name, node in nodes.items():
        graph.add_node(name, node).add_edge(START, name)
    return graph.compile()


def hangs_until(finished, runs, times=1):
    """A node that is cut in mid-text once the others have finished."""

    async def write(state):
        runs.append("write")
        is_cut = runs.count("write") <= times
        answer = [Pause(0.01), "Half ", Pause(600)] if is_cut else ["Whole. "]
        response = asyncio.create_task(chat_model(lambda seen: answer).ainvoke(state["messages"]))
        try:
            if is_cut:
                await asyncio.sleep(0.1)
                await finished.wait()
                await asyncio.sleep(0.3)
                raise OSError
            return {"messages": [await response]}
        finally:
            response.cancel()

    return write


def then_sets(node, finished):
    async def run(state):
        result = await node(state)
        finished.set()
        return result

    return run


@pytest.mark.parametrize(
    ("answers", "settings", "cuts"),
    [
        ((), {}, 1),
        (([Pause(0.05), "Sibling. "],), {}, 1),  # it waits behind the cut text, and was never shown
        ((["Sibling. ", Pause(0.05)],), {}, 1),
        ((["Sibling. ", Pause(0.05)],), {}, 2),
        ((["Sibling. ", Pause(0.05)],), {"vocabulary": "ag-ui"}, 1),
        ((["Sibling. ", Pause(0.05)],), {"vocabulary": "pi"}, 1),
        ((["Sibling. ", Pause(0.05)],), {"continuation": "anchor"}, 1),
    ],
)
@on_asyncio
async def test_a_finished_sibling_of_the_cut_node_runs_once_and_is_in_the_reply_once(
    answers, settings, cuts, node, runs, tmp_path
):
    finished = asyncio.Event()
    sibling = then_sets(node("sibling", *answers), finished)
    graph = side_by_side(sibling=sibling, write=hangs_until(finished, runs, cuts))
    async with running(langgraph_producer(graph), tmp_path, **settings) as runtime:
        assert (await ask(runtime)).text.split() == ["Sibling."] * len(answers) + ["Whole."]
    assert (runs.count("sibling"), runs.count("write")) == (1, cuts + 1)


@on_asyncio
async def test_a_finished_siblings_data_part_is_shown_again(runs, tmp_path):
    finished = asyncio.Event()

    async def sibling(state):
        runs.append("sibling")
        await asyncio.sleep(0.05)
        for done in range(3):
            get_stream_writer()({"type": "data-progress", "id": "p", "data": done})
        return {"count": 1}

    graph = side_by_side(sibling=then_sets(sibling, finished), write=hangs_until(finished, runs))
    async with running(langgraph_producer(graph), tmp_path) as runtime:
        result = await ask(runtime)
    assert [part["data"] for part in result.message["parts"] if "data" in part] == [2]
    assert (result.text, runs.count("sibling")) == ("Whole. ", 1)


@on_asyncio
async def test_a_siblings_text_that_a_result_made_stand_is_not_said_again(node, runs, tmp_path):
    started = asyncio.Event()
    spoke = asyncio.Event()
    returned = asyncio.Event()

    async def slow():
        started.set()
        await spoke.wait()
        await asyncio.sleep(0.2)
        returned.set()
        return "done"

    async def sibling(state):
        await started.wait()
        return await node("sibling", ["Sibling. ", Pause(0.1)])(state)

    async def write(state):
        await started.wait()
        await asyncio.sleep(0.03)
        return await cut(state)

    cut = hangs_until(returned, runs)
    worker = langgraph_agent(lambda seen: ["Worked. "] if seen.results else [Call("slow")], [slow])
    graph = side_by_side(worker=worker, sibling=then_sets(sibling, spoke), write=write)
    async with running(langgraph_producer(graph), tmp_path) as runtime:
        text = (await ask(runtime)).text
    assert [text.count(word) for word in ("Sibling.", "Worked.", "Whole.")] == [1, 1, 1]
    assert runs.count("sibling") == 1


@on_asyncio
async def test_the_cut_node_goes_on_mid_sentence_under_anchor(node, runs, tmp_path):
    graph = chain(node("plan", ["Plan. "]), node("write", breaks("One two "), ["One two three four."]))
    async with running(langgraph_producer(graph), tmp_path, continuation="anchor") as runtime:
        assert ((await ask(runtime)).text, runs) == ("Plan. One two three four.", ["plan", "write", "write"])


@on_asyncio
async def test_a_state_that_cannot_be_serialised_begins_again(node, runs, tmp_path):
    class Locked(MessagesState):
        lock: object

    graph = StateGraph(Locked).add_node("lock", lambda state: {"lock": threading.Lock()}).add_edge(START, "lock")
    graph.add_node("write", node("write", breaks("Half"), ["Whole."])).add_edge("lock", "write")
    async with running(langgraph_producer(graph.compile()), tmp_path) as runtime:
        assert (await ask(runtime)).text == "Whole."


@on_asyncio
async def test_a_stop_ends_a_subgraph_that_is_making_checkpoints(tmp_path):
    looped = asyncio.Event()

    async def loop(state):
        looped.set()
        return {"count": 1}

    endless = StateGraph(Counted).add_node(loop).add_edge(START, "loop").add_edge("loop", "loop").compile()
    async with running(langgraph_producer(chain(endless)), tmp_path) as runtime:
        chat = runtime.chat("a", "c")
        turn = await chat.send("go")
        await looped.wait()
        await chat.stop()
        assert (await chat.result(turn)).outcome == "stopped"


@pytest.mark.parametrize("checkpointer", [None, InMemorySaver])
@on_asyncio
async def test_checkpoints_do_not_store_the_history_again(checkpointer, node, tmp_path):
    graph = chain(node("plan", ["Plan. "]), node("crm"), checkpointer=checkpointer and checkpointer())
    async with running(langgraph_producer(graph), tmp_path) as runtime:
        await ask(runtime, " ".join(map(str, range(100_000))))
        for _ in range(5):
            await ask(runtime)
    with sqlite3.connect(tmp_path / "chat.db") as database:
        assert len(database.serialize()) < 1_100_000  # the message is 590 kB


@pytest.mark.parametrize(("how", "checkpointer"), [(signal.SIGTERM, "memory"), (signal.SIGKILL, "")])
def test_a_restart_repeats_no_finished_node_and_no_answered_question(how, checkpointer, tmp_path):
    env = {"TEST_FOLDER": str(tmp_path), "TEST_CHECKPOINTER": checkpointer, "PERDURE_GRACE": "0.2"}
    log = tmp_path / "runs"
    with Server("tests.adapters.frameworks.pipeline:agent", f"sqlite:///{tmp_path}/db", env=env) as server:
        with Tab(server, "desk", "c") as tab:
            tab.ask("Write to Ada")
            while not any(chunk["type"] == "finish" for chunk in tab.chunks):
                tab.receive()
            (question,) = [chunk for chunk in tab.chunks if chunk["type"] == "tool-input-available"]
            answer = {"toolCallId": question["toolCallId"], "toolName": "interrupt", "output": "yes"}
            tab.send("tool_result", autoContinue=True, **answer)
            until(lambda: "write" in log.read_text(), "the last node")
            server.process.send_signal(how)
            server.process.wait(60)
        server.start()
        until(lambda: "Dear" in str(server.messages("desk", "c")), "the reply")
        reply = server.messages("desk", "c")[1]
    assert [part["text"] for part in reply["parts"] if part["type"] == "text"] == ["A plan.", "Dear Ada: yes"]
    assert len(calls_of(reply)) == 1
    assert log.read_text().split() == ["plan", "crm", "write", "write"]
