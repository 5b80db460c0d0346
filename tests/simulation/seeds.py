"""One seed is one scenario and one schedule."""

from collections import Counter
from random import Random
from typing import NamedTuple

from tests.simulation.scenario import Scenario, draw
from tests.simulation.users import ASKS, CALLS, Step
from tests.simulation.verdict import check_folds, come_to_rest, settle
from tests.simulation.watch import Trace
from tests.simulation.world import World

HURRIED_STEPS = 60
_ASK_WEIGHTS = {"send": 7, "forge": 2, "stop": 3, "resolve": 2}
_STARVED = ("", "", "read", "write", "hear", "work", "work", "ack", "notify", "claim", "deliver")


class Mix(NamedTuple):
    """Each seed has its own, so that some are stormy, some crowded, and some starve one kind of step."""

    faults: float
    moves: float
    asks: float
    starved: str


def scenario_of(seed: int) -> Scenario:
    return draw(Random(seed))


def simulate(seed: int, trace: Trace | None = None) -> Counter[str]:
    """Run a seed, and count what happened. Raises `Violation`, or whatever the runtime raised."""
    random = Random(seed)
    scenario = draw(random)
    mix = Mix(
        faults=random.choice((0.03, 0.1, 0.2)),
        moves=random.choice((0.05, 0.12)),
        asks=random.choice((0.01, 0.04, 0.08)),
        starved=random.choice(_STARVED),
    )
    if trace:
        trace(_describe(scenario))
    with World(scenario, seed, trace) as world:
        _have_earlier_turns(world)
        for at in range(0, len(world.users.seats), scenario.tabs + scenario.readers):
            world.do(("connect", at, 0, True))
            world.do(("ask", at, "send"))
        if scenario.cuts_tools and scenario.script:
            _cut_a_tool(world, random)
        for _ in range(random.randrange(20, 160)):
            step = _choose(world, random, mix)
            if step:
                world.do(step)
                world.counts[f"step: {step[0]}"] += 1
            if random.random() < 0.01:
                check_folds(world)
        settle(world)
        return +world.counts


def _have_earlier_turns(world: World) -> None:
    for what in ("send", "edit", "send", "send", "send")[: world.scenario.earlier_turns]:
        for conversation in world.audits:
            world.do(("call", conversation, 0, what))
        come_to_rest(world)
    if world.scenario.earlier_turns:
        world.do(("crash", 0))  # so that the run begins with a load


def _cut_a_tool(world: World, random: Random) -> None:
    """Hurry into the first calls with no fault, and strike there. Most runs are over before they get so far."""
    for _ in range(HURRIED_STEPS):
        timely = _timely_faults(world) if _at_work(world) and random.random() < _chance_to_cut(world) else []
        world.do(random.choice(timely or world.due() or [("tick", 0.01)]))
        if timely:
            return


def _chance_to_cut(world: World) -> float:
    """A commit is over in two steps, and a tool with inner steps takes ten or more."""
    return 0.5 if _committing(world) else 0.1


def _committing(world: World) -> list[str]:
    return [name for name, audit in world.audits.items() if audit.calls.has_a_commit_under_way]


def _at_work(world: World) -> list[int]:
    """The nodes that are running a tool."""
    return [process.node for process in world.processes if process.tools]


def _choose(world: World, random: Random, mix: Mix) -> Step | None:
    strays = [step for step in world.faults() if step[0] == "stray"] if world.scenario.favoured == "fail" else []
    if strays and random.random() < 1 / 2:
        return random.choice(strays)
    if random.random() < 1 / 8:
        timely = _timely_faults(world)
        if timely:
            return random.choice(timely)
    roll = random.random()
    if roll < mix.faults:
        return random.choice(world.faults())
    if roll < mix.faults + mix.moves:
        return random.choice(world.users.moves(random.getrandbits(16)) or [None])
    if roll < mix.faults + mix.moves + mix.asks:
        return _ask(world, random)
    asking = [name for name, audit in world.audits.items() if audit.calls.questions]
    serving = world.users.serving()
    if asking and serving and random.random() < 0.15:
        return "answer", random.choice(asking), random.choice(serving), random.getrandbits(8)
    steps = world.due()
    if not steps:
        return _ask(world, random) if random.random() < 0.4 else ("tick", random.choice((0.01, 0.3, 1.1)))
    step = random.choice(steps)
    if step[0] == mix.starved and random.random() < 0.8:
        return None
    return (*step, random.choice((1, 1, 2, 4))) if step[0] == "produce" else step


def _timely_faults(world: World) -> list[Step]:
    """The scenario's favourite, and those that matter only at moments too short for blind chance."""
    at_work = _at_work(world) if world.scenario.cuts_tools else []

    def is_timely(step: Step) -> bool:
        cuts_a_tool = step[0] in ("crash", "drain", "lapse") and step[1] in at_work
        return cuts_a_tool or step[0] in (world.scenario.favoured, "stray")

    stops = [("call", name, node, "stop") for name in _committing(world) for node in world.users.serving()]
    return stops or list(filter(is_timely, world.faults()))


def _ask(world: World, random: Random) -> Step | None:
    tabs = world.users.tabs()
    through_a_tab = tabs and random.random() < (0.3 if world.scenario.favoured in CALLS else 0.75)
    kinds = ASKS if through_a_tab else CALLS
    weights = _ASK_WEIGHTS | {world.scenario.favoured: 30}
    [what] = random.choices(kinds, [weights.get(kind, 1) for kind in kinds])
    if through_a_tab:
        return "ask", random.choice(tabs), what, random.getrandbits(8)
    serving = world.users.serving()
    if serving:
        return "call", random.choice([*world.audits]), random.choice(serving), what, random.getrandbits(8)
    return None


def _describe(scenario: Scenario) -> str:
    text = str(scenario)
    for node in range(2):
        codec = scenario.release(node, restarts=0).policy.codec
        text = text.replace(repr(codec), repr(codec.name))
    return text
