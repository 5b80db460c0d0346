"""A graph whose last node hangs the first time, for a server that is restarted."""

import os
from pathlib import Path

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

from perdure.adapters import Agent
from perdure.adapters.frameworks.langgraph import langgraph_producer
from perdure.adapters.models import Pause
from tests.adapters.frameworks.scripted import chat_model

RUNS = Path(os.environ["TEST_FOLDER"]) / "runs"


class State(MessagesState):
    customer: str


def note(name):
    with RUNS.open("a") as runs:
        print(name, file=runs)
    return RUNS.read_text().count(name)


def plan(state):
    note("plan")
    return {"messages": [("ai", "A plan.")]}


def crm(state):
    answer = interrupt("Go on?")
    note("crm")
    return {"customer": f"Ada: {answer}"}


async def write(state):
    answer = ["Half ", Pause(600)] if note("write") == 1 else [f"Dear {state['customer']}"]
    return {"messages": [await chat_model(lambda seen: answer).ainvoke(state["messages"])]}


graph = StateGraph(State).add_sequence([plan, crm, write]).add_edge(START, "plan")
checkpointer = InMemorySaver() if os.environ["TEST_CHECKPOINTER"] else None
agent = Agent("desk", producer=langgraph_producer(graph.compile(checkpointer)))
