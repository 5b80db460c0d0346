"""A producer that runs a LangGraph graph whose state has `messages`.

A turn's first attempt begins at `START`, with the history as input. Later ones go on from the turn's last checkpoint.

| File | Job |
|---|---|
| `run.py` | Drives one attempt. Start here. |
| `history.py`, `messages.py` | What the graph is given, and LangChain's form of a message |
| `responses.py`, `callbacks.py` | What the graph says and asks of its models, as the reply |
| `tools.py`, `interrupts.py` | Its calls, through the ledger, and its questions to a person |
| `saver.py`, `packing.py`, `progress.py` | The turn's checkpoints: where they are kept, in what form, and when |
| `speech.py` | What finished nodes have said, in case a recovery withdraws it |
| `threads.py` | Erases a conversation from the app's own checkpointer |
"""

from collections.abc import Collection, Mapping
from typing import Any

from langgraph.pregel import Pregel

from perdure.adapters.frameworks.langgraph.run import Graph, GraphRun, checkpointer_of
from perdure.adapters.frameworks.langgraph.saver import allow_subgraphs_without_checkpoints
from perdure.adapters.frameworks.langgraph.threads import Threads
from perdure.adapters.frameworks.langgraph.tools import hook
from perdure.adapters.frameworks.producer import ErasingProducer
from perdure.adapters.frameworks.recorder import Recorder
from perdure.adapters.frameworks.tool_calls import Terms
from perdure.adapters.hooks import Hook, Turn
from perdure.adapters.tools import DEFAULT_TIMEOUT


def langgraph_producer(
    graph: Graph,
    *,
    idempotent: Collection[str] = (),
    options: Hook[Turn, Mapping[str, Any]] | None = None,
    tool_timeout: float | None = DEFAULT_TIMEOUT,
) -> ErasingProducer:
    """Every tool goes through the ledger. `options(turn)` may give `config`, `context`, and further state as `input`.

    The graph's `ToolNode`s are hooked in place. Outside a turn they behave as before.
    """
    if not isinstance(graph, Pregel):
        raise TypeError(f"langgraph_producer takes a compiled graph, not {graph!r}. Call .compile() on a StateGraph.")
    if "messages" not in graph.channels:
        raise ValueError("The graph's state has no `messages`, which is where the history goes.")
    terms = Terms.checked(idempotent, tool_timeout)
    hook(graph)
    allow_subgraphs_without_checkpoints()

    threads = Threads()

    async def run(recorder: Recorder, given: dict[str, Any]) -> None:
        async with threads.running(f"{recorder.turn.agent}/{recorder.turn.conversation}"):
            await GraphRun(recorder, graph).stream(given)

    async def erase(agent: str, conversation: str) -> None:
        app = checkpointer_of(graph)
        if app:
            await threads.erase(app, f"{agent}/{conversation}")

    return ErasingProducer(run, terms, options, erase=erase)
