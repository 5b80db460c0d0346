"""One seed is one scenario and one schedule."""

from collections import Counter
from collections.abc import Callable
from random import Random

from tests.simulation.scenario import draw
from tests.simulation.world import ASKS, Step, World

_ASK_WEIGHTS = (6, 2, 1, 1, 1, 1, 3, 1)


def simulate(seed: int, trace: Callable[[str], None] | None = None) -> Counter[str]:
    """Run a seed, and count what happened. Raises `Violation`, or whatever the core raised."""
    random = Random(seed)
    world = World(draw(random), trace)
    if trace:
        codec = world.scenario.policy.codec
        trace(str(world.scenario).replace(repr(codec), repr(codec.name)))
    # Each seed has its own mix, so that some are stormy, some crowded, and some starve one kind of step.
    faults, moves, asks = random.choice((0.03, 0.1, 0.2)), random.choice((0.05, 0.15)), random.choice((0.01, 0.04, 0.1))
    slow = random.choice(("", "", "read", "write", "hear", "work", "work", "ack", "mail", "route"))
    world.do(("connect", 0, 0, True))
    world.do(("ask", 0, "send"))
    for _ in range(random.randrange(10, 90)):
        if step := _choose(world, random, faults, moves, asks, slow):
            world.do(step)
            world.counts[f"step: {step[0]}"] += 1
    world.settle()
    return world.counts


def _choose(world: World, random: Random, faults: float, moves: float, asks: float, slow: str) -> Step | None:
    roll, pick = random.random(), random.getrandbits(16)
    if roll < faults:
        return random.choice(world.faults())
    if roll >= faults + moves + asks:
        if world.audit.questions and pick % 7 == 0 and (serving := world.serving()):
            return "answer", random.choice(serving), pick // 7
        steps = world.due()
        if pick % 4 == 0 or not steps:
            steps += world.alarms(within=5.0)
        if steps:
            step = steps[pick // 4 % len(steps)]
            if step[0] == "produce":
                strays = world.nodes[step[1]].attempt.afresh and pick % 3 == 0
                return ("stray", step[1]) if strays else (*step, random.choice((1, 1, 2, 4)))
            return None if step[0] == slow and random.random() < 0.8 else step
    if (
        not faults <= roll < faults + moves
        and (tabs := world.tabs())
        and (roll < faults + moves + asks or pick % 4 == 0)
    ):
        return "ask", random.choice(tabs), random.choices(ASKS, _ASK_WEIGHTS)[0], pick // 4
    return random.choice(world.moves(pick) or [None])
