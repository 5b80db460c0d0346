"""What must be recalled from before the checkpoint, for each thing that the core is asked to do.

Each function gives the next `Recall`, or None once the state has enough. Ask again after each `Recalled`. A state that
was loaded from the start of its log never needs one.

Common things are read by range: a page, what a model is shown, whether an id is known. Rare things, such as the ledger
of an old turn, read all of the past, and then nothing more is ever needed.
"""

from collections.abc import Callable
from typing import TypeAlias

from perdure.core import inputs as i
from perdure.core.events import SocketOpened, StreamOpened
from perdure.core.log import Recall, Span
from perdure.core.policy import Policy
from perdure.core.state import marks
from perdure.core.state.debts import TURN_END
from perdure.core.state.fold import State
from perdure.core.state.pages import Page
from perdure.core.state.records import Owed

Need: TypeAlias = Callable[[State], Recall | None]


def everything(state: State) -> Recall | None:
    return Recall(state.base, None) if state.base else None


def branch(state: State) -> Recall | None:
    return _messages(state, 0, None)


def turn_history(state: State, policy: Policy) -> Recall | None:
    """For the active turn to go on. Unless its agent reads the history, that is only what a model is shown.

    A producer is also told which message the branch begins with.
    """
    transcript = state.transcript
    if not (transcript.held_from and state.streaming):
        return None
    summary = state.summary
    if policy.reads_history or summary is None:
        return branch(state)
    first = transcript.absent(0, 1) if policy.source == "producer" else []
    instructions = [number for number in summary.instructions if number not in transcript.in_memory]
    shown = transcript.absent(transcript.position_after(summary.through))
    return _numbered(state, sorted({*first, *instructions, *shown}))


def page(state: State, wanted: Page) -> Recall | None:
    if not state.base:
        return None
    return message(state, wanted.before) or _messages(state, *wanted.bounds(state))


def message(state: State, id: str | None) -> Recall | None:
    """The message that an id means. The index has only its last edit, and an earlier one may be on the branch."""
    if state.transcript.off_branch(id):
        return branch(state)
    return _look_up(state, _unknown_message(state, id))


def relatives(state: State, id: str | None, pick: Callable[[State], list[int]]) -> Recall | None:
    """A message, and then the messages whose numbers `pick` finds from it."""
    if not state.base:
        return None
    return message(state, id) or _numbered(state, [n for n in pick(state) if n not in state.transcript.in_memory])


def turn(state: State, id: str) -> Recall | None:
    return None if id in state.turns else everything(state)


def debt(state: State, owed: Owed) -> Recall | None:
    return turn(state, owed.turn) if owed.kind == TURN_END and not owed.account else None


def clearing(state: State) -> Recall | None:
    """The turns that something is owed for, and every child."""
    if state.has_children:
        return everything(state)
    return next(filter(None, (debt(state, owed) for owed in state.debts.open.values())), None)


def run(state: State, request: str | None) -> Recall | None:
    """The run with this id, if there is one. With None, that of the newest turn."""
    if request is None:
        return None if state.turns else everything(state)
    return _if_known(state, _unknown_request(state, request))


def list_limit(state: State, opened: SocketOpened) -> int | None:
    """How many messages a socket's lists have at most. A snapshot is always of the whole history."""
    return None if state.codec.has_snapshots else opened.limit


def socket(state: State, opened: SocketOpened) -> Recall | None:
    limit = list_limit(state, opened)
    return _messages(state, max(0, len(state.transcript) - limit) if limit else 0, None)


def stream(state: State, opened: StreamOpened) -> Recall | None:
    """A client that has just sent its message is sent only the reply. If it needs a snapshot after all, it waits."""
    recall = run(state, opened.request) if opened.request else None
    follows_its_send = opened.holds == "request" and opened.request in state.runs
    return recall if recall or follows_its_send else snapshot(state)


def snapshot(state: State) -> Recall | None:
    return branch(state) if state.codec.has_snapshots else None


def input(state: State, input: i.Input | i.Unreadable) -> Recall | None:
    """For the owner to act on an input."""
    if not state.base or input.id in state.receipts:
        return None
    if isinstance(input, i.Unreadable) or not state.admits(input.user):
        return None
    match input:
        case i.Switch():
            return everything(state)
        case i.Submit():
            return _submit(state, input)
        case i.Respond(request=str(request)):
            return run(state, request)
        case i.SetMessages() | i.Import():
            return branch(state)
        case i.Clear():
            return clearing(state)
        case i.Dismiss():
            return everything(state)
        case i.LateResult() | i.ChildNews():
            return turn(state, input.key.turn)
    return None


def _submit(state: State, submit: i.Submit) -> Recall | None:
    """Most sends are new, which one lookup shows. One that names something old needs the turn behind it."""
    names = _unknown_request(state, submit.request)
    message_id = submit.message["id"] if submit.message else None
    names_an_old_message = _is_old(state, message_id) or _is_old(state, submit.regenerate_after)
    if names_an_old_message or state.transcript.off_branch(submit.after):
        return everything(state)
    for id in (message_id, submit.regenerate_after):
        if id is not None and id not in state.asked_by and id not in state.turns:
            names.append(marks.by_id(id))
    return _look_up(state, names + _unknown_message(state, submit.after)) or _if_known(state, names)


def _is_old(state: State, id: str | None) -> bool:
    """Whether an id means a message of the past, or of a branch that may lead there."""
    transcript = state.transcript
    number = transcript.number(id)
    return number is not None and (transcript.in_memory[number].seq < state.base or not transcript.is_on_branch(number))


def _unknown_message(state: State, id: str | None) -> list[str]:
    is_known = state.transcript.number(id) is not None or id in state.turns or id in state.asked_by
    return [] if id is None or is_known else [marks.by_id(id)]


def _unknown_request(state: State, request: str) -> list[str]:
    return [] if request in state.runs else [marks.by_request(request)]


def _if_known(state: State, names: list[str]) -> Recall | None:
    """All of the past, if it has any of these marks."""
    if any(state.looked_up.get(name) for name in names):
        return everything(state)
    return _look_up(state, names)


def _look_up(state: State, names: list[str]) -> Recall | None:
    spans = tuple(Span(name, name) for name in names if name not in state.looked_up)
    return Recall(state.base, spans) if spans and state.base else None


def _messages(state: State, start: int, stop: int | None) -> Recall | None:
    return _numbered(state, state.transcript.absent(start, stop))


def _numbered(state: State, absent: list[int]) -> Recall | None:
    return Recall(state.base, marks.spans_of(absent)) if absent else None
