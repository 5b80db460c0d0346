"""Hypothesis drives the world, and shrinks a failure to a few steps. `PERDURE_EXAMPLES=1000` makes it a long run.

The oracles check guarantees 1, 2 and 5 at every write and frame. Each example ends with the faults stopped, where 3
and the rest of 2 are checked.
"""

import os
import sys

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from perdure.core.policy import Policy
from tests.simulation.scenario import TOOLS, Scenario
from tests.simulation.users import ASKS, CALLS
from tests.simulation.verdict import settle
from tests.simulation.world import World

picks = st.integers(0, 59)
policies = st.builds(
    Policy,
    codec=st.sampled_from(["ai-sdk", "ag-ui", "pi"]),
    source=st.sampled_from(["model", "producer"]),
    continuation=st.sampled_from(["prefill", "restart"]),
    overlap=st.sampled_from(["queue", "latest", "drop"]),
    persist=st.booleans(),
    delivers_turn_ends=st.booleans(),
    checkpoint_turns=st.sampled_from([1, 32]),
)
scripts = st.lists(st.lists(st.sampled_from(TOOLS), min_size=1, max_size=2).map(tuple), max_size=2).map(tuple)


class OneNode(RuleBasedStateMachine):
    """Connects, acks, commits, stops and crashes."""

    nodes = 1
    world: World | None = None

    @initialize(policy=policies, script=scripts)
    def first_message(self, policy, script):
        scenario = Scenario(policy, script, nodes=self.nodes, shared=self.nodes > 1, slow_calls=("write", "post"))
        self.world = World(scenario).__enter__()
        for step in ("connect", 0, 0), ("ask", 0, "send"), ("write", 0), ("hear", 0):
            self.world.do(step)

    def _one_of(self, steps, pick, *names):
        steps = [step for step in steps if not names or step[0] in names]
        if steps:
            self.world.do(steps[pick % len(steps)])

    @rule(picks=st.lists(picks, min_size=1, max_size=8))
    def go_on(self, picks):
        for pick in picks:
            self._one_of(self.world.due() or [("tick", 0.3)], pick)

    @rule(pick=picks)
    def produce(self, pick):
        self._one_of(self.world.due(), pick, "produce", "work")

    @rule(pick=picks)
    def commit(self, pick):
        self._one_of(self.world.due(), pick, "write", "hear")

    @rule(pick=picks)
    def connect_probe_or_leave(self, pick):
        self._one_of(self.world.users.moves(pick), pick)

    @precondition(lambda self: any(step[0] == "ack" for step in self.world.due()))
    @rule(pick=picks)
    def ack(self, pick):
        self._one_of(self.world.due(), pick, "ack")

    @precondition(lambda self: self.world.users.tabs())
    @rule(pick=picks, what=st.sampled_from(["send", "stop"]))
    def send_or_stop(self, pick, what):
        self._one_of([("ask", at, what, pick) for at in self.world.users.tabs()], pick)

    @rule(pick=picks)
    def crash_or_shut_down(self, pick):
        self._one_of(self.world.faults(), pick, "crash", "drain")

    def teardown(self):
        if self.world is None:
            return
        try:
            if not sys.exception():
                settle(self.world)
        finally:
            self.world.close()


class TwoNodes(OneNode):
    """The same, with every fault and every kind of input."""

    nodes = 2

    @rule(pick=picks)
    def fault(self, pick):
        self._one_of(self.world.faults(), pick)

    @precondition(lambda self: self.world.users.tabs())
    @rule(pick=picks, what=st.sampled_from(ASKS))
    def ask(self, pick, what):
        self._one_of([("ask", at, what, pick) for at in self.world.users.tabs()], pick)

    @rule(pick=picks, what=st.sampled_from(CALLS))
    def call(self, pick, what):
        self._one_of([("call", "c0", node, what, pick) for node in self.world.users.serving()], pick)

    @precondition(lambda self: self.world.audits["c0"].calls.questions)
    @rule(pick=picks)
    def answer(self, pick):
        self._one_of([("answer", "c0", node, pick) for node in self.world.users.serving()], pick)


TestOneNode, TestTwoNodes = OneNode.TestCase, TwoNodes.TestCase
TestOneNode.settings = TestTwoNodes.settings = settings(
    max_examples=int(os.environ.get("PERDURE_EXAMPLES", 40)),
    stateful_step_count=40,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
