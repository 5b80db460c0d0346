"""Every order of completion, failure, stop and crash, on the scheduler alone and on the conversation that uses it."""

import math
from itertools import product

import pytest

from perdure.core import commands as c
from perdure.core import inputs as i
from perdure.core.scheduler import Scheduler, after_interruption
from perdure.core.state.records import Call
from tests.core.rig import Rig

MAX_CRASHES = 2


class Alone:
    """Drives the scheduler, and keeps what would survive a crash. Each move returns the calls that start."""

    def __init__(self, idempotent, limit, on_error):
        self._idempotent, self._terms = idempotent, (limit, on_error)
        self._started, self.results = set(), {}

    def begin(self):
        self._scheduler = Scheduler(*self._terms)
        unsettled = [call for call in range(len(self._idempotent)) if call not in self.results]
        cut = [call for call in unsettled if call in self._started]
        for call in unsettled:
            (self._scheduler.restore if call in cut else self._scheduler.add)(call)
        again = [k for k in cut if after_interruption(idempotent=self._idempotent[k], reconcilable=False) == "rerun"]
        for call in cut:
            if call not in again:
                self._finish(call, "unknown")
        return again + self._start()

    crash = begin

    def end(self, call, result):
        self._finish(call, result)
        return self._start()

    def stop(self):
        cancelled, skipped = self._scheduler.stop()
        self.results |= {call: "error" if self._idempotent[call] else "unknown" for call in cancelled}
        self.results |= dict.fromkeys(skipped, "not-run")
        for call in cancelled:
            self._scheduler.free(call)
        return self._start()

    def _finish(self, call, result):
        skipped = self._scheduler.finish(call, failed=result != "ok")
        self.results |= {call: result} | dict.fromkeys(skipped, "not-run")

    def _start(self):
        self._started.update(started := self._scheduler.start())
        return started


class InConversation:
    def __init__(self, idempotent, limit, on_error):
        self._rig, self._seen = Rig(on_tool_error=on_error), 0
        self._rig.send()
        self._rig.plan(
            *(Call(f"c{k}", f"t{k}", "{}", idempotent=safe) for k, safe in enumerate(idempotent)), limit=limit
        )

    @property
    def results(self):
        return {key.position: entry.result.kind for key, entry in self._rig.turn.ledger.entries.items() if entry.result}

    def begin(self):
        runs = self._rig.all(c.RunTool)[self._seen :]
        self._seen += len(runs)
        assert len(self._rig.all(c.StartAttempt)) == 1 or not self._rig.turn.ledger.open, "the model was asked early"
        return [run.key.position for run in runs]

    def crash(self):
        self._rig.crash()
        return self.begin()

    def end(self, call, result):
        self._rig.report(f"t{call}", result)
        return self.begin()

    def stop(self):
        self._rig.ask(i.Stop)
        return self.begin()


def promised(states, move, idempotent, limit, on_error):
    """The documented rules: each call's state after a move, and the calls that the move starts."""
    states, started = list(states), []
    running = [call for call, state in enumerate(states) if state == "running"]
    if move[0] == "end":
        states[move[1]] = move[2]
    elif move[0] == "stop":
        for call in running:
            states[call] = "error" if idempotent[call] else "unknown"
    elif move[0] == "crash":
        started = [call for call in running if idempotent[call]]
        for call in set(running) - set(started):
            states[call] = "unknown"
    halted = move[0] == "stop" or (on_error == "stop" and {"error", "unknown"} & set(states))
    for call, state in enumerate(states):
        if state == "queued" and halted:
            states[call] = "not-run"
        elif state == "queued" and states.count("running") < (limit or math.inf):
            states[call] = "running"
            started.append(call)
    return tuple(states), started


def orders(machine, idempotent, limit, on_error):
    """Check each move from each state that can be reached, and count the orders of moves that they make up."""
    counted = {}

    def explore(path, before):
        subject = machine(idempotent, limit, on_error)
        for name, *args in path:
            started = getattr(subject, name)(*args)
        states, expected = promised(before, path[-1], idempotent, limit, on_error)
        assert started == expected, path
        assert subject.results == {k: s for k, s in enumerate(states) if s not in ("queued", "running")}, path
        crashes = path.count(("crash",))
        if (states, crashes) not in counted:
            moves = [("end", k, how) for k, state in enumerate(states) if state == "running" for how in ("ok", "error")]
            moves += [("stop",), ("crash",)][: 1 + (crashes < MAX_CRASHES)] if moves else []
            counted[states, crashes] = sum(explore([*path, move], states) for move in moves) or 1
        return counted[states, crashes]

    return explore([("begin",)], ("queued",) * len(idempotent))


@pytest.mark.parametrize("on_error", ["stop", "continue"])
@pytest.mark.parametrize("limit", [None, 1, 2, 3, 4])
def test_every_order_of_up_to_four_calls(limit, on_error):
    for count in range(1, 5):
        for idempotent in product([False, True], repeat=count):
            total = orders(Alone, idempotent, limit, on_error)
            assert total >= (math.factorial(count) * 2**count if limit is None else count)


@pytest.mark.parametrize("on_error", ["stop", "continue"])
@pytest.mark.parametrize("limit", [None, 1, 2])
def test_a_conversation_and_its_log_keep_the_same_rules(limit, on_error):
    for idempotent in [(True, False, True), (False, True, False)]:
        assert orders(InConversation, idempotent, limit, on_error) == orders(Alone, idempotent, limit, on_error)


@pytest.mark.parametrize("limit", [0, -1, 1.5, 2.0, math.nan, math.inf, True, False, "2"])
def test_a_limit_that_is_not_a_count_is_refused(limit):
    with pytest.raises(ValueError, match="tool_call_concurrency must be a whole number"):
        Scheduler(limit)


def test_an_unknown_error_policy_is_refused():
    with pytest.raises(ValueError, match="on_tool_error"):
        Scheduler(1, "Stop")


@pytest.mark.parametrize(("limit", "at_once"), [(1, []), (2, ["free"]), (None, ["free"])])
def test_a_call_awaiting_approval_blocks_later_ones_only_at_a_limit_of_one(limit, at_once):
    scheduler = Scheduler(limit)
    scheduler.add("gated", gated=True)
    scheduler.add("free")
    assert scheduler.start() == at_once
    scheduler.approve("gated")
    assert scheduler.start() == ["gated"]


def test_a_denial_is_not_a_failure():
    scheduler = Scheduler(1)
    scheduler.add("gated", gated=True)
    scheduler.add("free")
    scheduler.discard("gated")
    assert scheduler.start() == ["free"]


def test_lingering_work_keeps_its_slot():
    scheduler = Scheduler(1, "continue")
    scheduler.add("thread")
    scheduler.add("next")
    scheduler.start()
    scheduler.finish("thread", failed=True, lingers=True)
    assert (scheduler.start(), scheduler.has_work_to_start) == ([], True)
    scheduler.free("thread")
    assert scheduler.start() == ["next"]
