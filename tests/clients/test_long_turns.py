"""Steering, a child's progress and a child's approval, in each npm client."""

import pytest

from tests.clients.scripts import once, result, run_script
from tests.support.node import find_node
from tests.support.server import Server

pytestmark = pytest.mark.timeout(400)

ALL = ("useAgentChat", "useChat", "usePerdureChat", "ChatClient", "bridge", "HttpAgent")
SCENARIOS = {
    "steering from the same tab": ("useAgentChat", "usePerdureChat", "bridge"),
    "steering from elsewhere": ALL,
    "a child's progress, and then a kill": ALL,
    "a child's approval": ALL,
    "a child's denial": ALL,
    "a grandchild's approval after a kill and a reload": ALL,
}
CASES = [(client, scenario) for scenario, clients in SCENARIOS.items() for client in clients]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    def run(folder):
        store = f"sqlite:///{folder}/chat.db"
        with Server("tests.clients.long_agents:agents", store, env={"GATES": str(folder)}) as server:
            return run_script("long_turns.mjs", folder, server, gates=str(folder), cases=CASES)

    find_node()
    return once(tmp_path_factory, "long-turns", run)


@pytest.mark.parametrize(("client", "scenario"), CASES)
def test_the_client_shows_it_and_ends_with_the_stored_messages(outcomes, client, scenario):
    result(outcomes[f"{client}: {scenario}"])
