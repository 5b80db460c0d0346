"""The end of a run: the faults stop, all that is due happens, and then everything must be in order."""

import re
from collections.abc import Awaitable, Callable
from typing import Any

from perdure.adapters import CallRecord, Chat
from perdure.core import Conversation
from perdure.core import events as e
from perdure.core.state.fold import State
from tests.simulation.connections import Socket, Stream
from tests.simulation.oracles.audit import Audit
from tests.simulation.oracles.calls import inner_name
from tests.simulation.oracles.tape import Violation, shown, shown_by
from tests.simulation.process import Process
from tests.simulation.scenario import AGENT
from tests.simulation.world import World

MAX_STEPS = 20_000
"""Enough for a hook that is down to use up its tries, while a loan is renewed every few minutes."""
WAITS = (0.01, 0.7, 1.1, 5.0, 31.0, 31.0, 130.0, 700.0, 3700.0)
"""How time passes while nothing is due or stored. The first two always do, for the frames that are sent on a timer."""
OFFER_SECONDS = 10.0
"""A turn that no node can read goes from one to another. In a longer leap each would forget how long it has waited."""


def settle(world: World) -> None:
    for process in world.processes:
        if process.frozen:
            world.do(("thaw", process.node))
    for process in world.processes:
        if process.link.cut:
            world.do(("heal", process.node))
    come_to_rest(world)
    check_folds(world)
    for node in range(world.scenario.nodes):
        world.do(("crash", node))
    for conversation in world.audits:
        _check_erasure(world, conversation)
        _check_cold_node(world, conversation)


def come_to_rest(world: World) -> None:
    waited = 0
    amiss = None
    for count in range(MAX_STEPS):
        writes = world.writes
        asking = [name for name, audit in world.audits.items() if audit.calls.questions and world.scenario.attentive]
        steps = world.due()
        if steps:
            step = steps[count % len(steps)]
            world.do((*step, 4) if step[0] == "produce" else step)
        elif waited < 2:
            world.do(("tick", WAITS[waited]))
            waited += 1
        elif asking and waited == 2:
            world.do(("answer", asking[0], count % world.scenario.nodes))
            waited += 1
        elif any(audit.waits_for_a_newer_node for audit in world.audits.values()):
            world.do(("tick", OFFER_SECONDS))
        else:
            try:
                return _check_at_rest(world)
            except Violation as violation:
                amiss = violation
                if waited == len(WAITS):
                    raise
            world.do(("tick", WAITS[waited]))
            waited += 1
        if world.writes > writes:
            waited = 0
    raise amiss or Violation(3, "work goes on for ever after the faults stopped")  # a loan is renewed for ever


def _check_at_rest(world: World) -> None:
    for audit in world.audits.values():
        audit.check_at_rest()
    world.children.check_at_rest(world.logs)
    for process in world.processes:
        _check_process(process)
    for at, link in enumerate(world.users.links):
        if isinstance(link, Socket) and link.is_open:
            link.tab.check_at_rest(f"tab {at}", link.audit)
        elif link and link.is_open and not _waits_for_another_tab(link):
            raise Violation(3, f"the stream of {link.reader.request} was never closed")


def _waits_for_another_tab(stream: Stream) -> bool:
    """The stream of a run whose client calls are on loan stays open, in case that tab goes."""
    audit = stream.audit
    is_its_turn = audit.active is not None and audit.turn_of(stream.reader.request) is audit.turns[audit.active]
    return is_its_turn and audit.paused and audit.calls.waits_for_a_client


def _check_process(process: Process) -> None:
    if process.closing or process.callers:
        raise Violation(3, f"process {process.name} never finished its handover, or never answered {process.callers}")
    if process.gave_up:
        return
    for id, conversation in process.inputs.items():
        if id not in process.audits[conversation].receipts:
            raise Violation(3, f"process {process.name} took the input {id}, which was never answered")
    for conversation, turn, id in process.returned:
        audit = process.audits[conversation]
        if not audit.turns[turn].cleared and not audit.calls.has_true_result(turn, id):
            raise Violation(4, f"the result of {id} of {turn} was lost by a process that lived")


def check_folds(world: World) -> None:
    """A fold of the whole log must equal the state of each node that is level with it, wherever its load began."""
    for process in world.processes:
        for name, core in process.cores.items():
            log = world.log((AGENT, name))
            if not core.committed == core.head == log.head:
                continue
            fresh = Conversation(AGENT, name, core.policy)
            fresh.handle(e.Learned(world.now(), log.whole(log.rows)))
            pairs = zip(_essence(core.state, core.state), _essence(fresh.state, core.state), strict=False)
            differences = [(has, folds) for has, folds in pairs if has != folds]
            if differences:
                raise Violation(0, f"the state of {process.name} and a fresh fold of the log differ: {differences}")


def _essence(state: State, loaded: State) -> list[object]:
    """All the state that a decision can rest on, as far as it is in the memory of `loaded`."""
    transcript = state.transcript
    essence = [state.status, state.barred, state.debts.open, transcript.branch, transcript.count]
    essence += [transcript.in_memory[number] for number in loaded.transcript.in_memory]
    if not loaded.base:
        essence += [transcript.archived, state.call_ids, [*state.runs]]
    for turn in map(state.turns.get, loaded.turns):
        essence += [turn.phase, turn.ledger.entries, turn.attempts, turn.run.ending]
    turn = state.active
    if turn:
        essence += [turn.reply.chunks(), turn.reply.revision, turn.step_offset, turn.cursor, turn.interruption]
        essence += [turn.high_water, turn.resume_wanted, turn.continuation, turn.recovering, [*turn.ledger.open]]
        essence += [turn.spent, turn.foreign, turn.codec]
    return essence


def _check_erasure(world: World, conversation: str) -> None:
    log = world.log((AGENT, conversation))
    stored = b"".join(row.body for row in log.whole(log.rows)).decode()
    for id, turn in world.audits[conversation].turns.items():
        text, _ = shown(turn.tape)
        if turn.cleared and any(wording in stored for wording in re.findall(r"is v\d+a", text)):
            raise Violation(7, f"the store still has the reply of {id}, which was cleared")


def _check_cold_node(world: World, conversation: str) -> None:
    """A process that has only the store must serve what the audit saw go into it."""
    audit = world.audits[conversation]

    async def look(chat: Chat) -> None:
        await _check_pages(chat, audit)
        await _check_history(chat, audit)
        await _check_ledger(chat, audit)

    served(world, conversation, look)


async def _check_pages(chat: Chat, audit: Audit) -> None:
    messages = await chat.messages(limit=2)
    page = messages
    while page and len(messages) <= len(audit.listing()):
        page = await chat.messages(before=page[0]["id"], limit=2)
        messages = page + messages
    if audit.check_listed(messages) != audit.listing():
        raise Violation(7, f"a new node's pages hold {messages}, and the history is {audit.listing()}")


async def _check_history(chat: Chat, audit: Audit) -> None:
    messages = await chat.messages()
    if audit.check_listed(messages) != audit.listing():
        raise Violation(7, f"a new node serves {messages}, and the history is {audit.listing()}")
    archived = [message["id"] for message in await chat.archived()]
    if archived != audit.history.removed:
        raise Violation(7, f"the archive is {archived}, and the removed messages are {audit.history.removed}")


async def _check_ledger(chat: Chat, audit: Audit) -> None:
    for request, (id, _, _) in audit.runs.items():
        turn = audit.turns[id]
        if turn.cleared:
            continue
        result = await chat.result(request)
        if result.outcome != (turn.outcome or "waiting"):
            raise Violation(3, f"a new node says that {request} was {result.outcome}, and it was {turn.outcome}")
        if id in audit.transcript and shown_by(result.message or {"parts": []}) != shown(turn.tape):
            raise Violation(2, f"a new node gives {result.message} as the reply to {request}")
    calls = [(call.turn, _name_of(call), [call.state, call.late]) for call in await chat.calls()]
    settled = [
        (turn, id, [kind for kind in kinds if kind not in (None, "pending", "running")]) for turn, id, kinds in calls
    ]
    if settled != audit.ledger():
        raise Violation(4, f"a new node's ledger is {settled}, and the store took in {audit.ledger()}")


def _name_of(call: CallRecord) -> str:
    return call.id or inner_name(call.arguments["within"], call.arguments["job"])


def served(world: World, conversation: str, look: Callable[[Chat], Awaitable[Any]]) -> Any:
    """What `look` gets from node 0."""
    process = world.processes[0]
    answers = []

    async def ask() -> None:
        answers.append(await look(process.chat(conversation)))

    process.link.slow = ()
    process.serve(ask)
    for _ in range(MAX_STEPS // 50):
        world.do(next(iter(world.due()), ("tick", 0.1)))
        if answers:
            return answers[0]
    raise Violation(3, "a question to a node was never answered")
