"""What must be recalled from before the checkpoint, for each thing that the core is asked to do.

Each function gives the next `Recall`, or None once the state has enough. Ask again after each `Recalled`. A state that
was loaded from the start of its log never needs one.

Common things are read by range: a page, the branch, whether an id is known. Rare things, such as the ledger of an old
turn, read all of the past, and then nothing more is ever needed.
"""

from collections.abc import Callable
from typing import TypeAlias

from perdure.core import inputs as i
from perdure.core.events import StreamOpened
from perdure.core.log import Recall, Span
from perdure.core.state import marks
from perdure.core.state.fold import State
from perdure.core.state.pages import Page

Need: TypeAlias = Callable[[State], Recall | None]


def everything(state: State) -> Recall | None:
    return Recall(state.base, None) if state.base else None


def branch(state: State) -> Recall | None:
    return _messages(state, 0, None)


def page(state: State, wanted: Page) -> Recall | None:
    if not state.base:
        return None
    if wanted.before is not None and state.transcript.number(wanted.before) is None:
        lookup = _look_up(state, [marks.by_id(wanted.before)])
        if lookup:
            return lookup
    return _messages(state, *wanted.bounds(state))


def turn(state: State, id: str) -> Recall | None:
    return None if id in state.turns else everything(state)


def debts(state: State) -> Recall | None:
    """The turns that something is owed for."""
    has_all = all(debt.account or debt.turn in state.turns for debt in state.debts.open.values())
    return None if has_all else everything(state)


def run(state: State, request: str | None) -> Recall | None:
    """The run with this id, if there is one. With None, that of the newest turn."""
    if request is None:
        return None if state.turns else everything(state)
    return _if_known(state, _unknown_request(state, request))


def stream(state: State, opened: StreamOpened) -> Recall | None:
    recall = run(state, opened.request) if opened.request else None
    if recall is None and state.codec.has_snapshots:
        return branch(state)
    return recall


def input(state: State, input: i.Input | i.Unreadable) -> Recall | None:
    """For the owner to act on an input."""
    if not state.base or input.id in state.receipts:
        return None
    match input:
        case i.Submit():
            return _submit(state, input)
        case i.Respond(request=str(request)):
            return run(state, request)
        case i.SetMessages() | i.Import():
            return branch(state)
        case i.Clear():
            return debts(state)
        case i.LateResult():
            return turn(state, input.key.turn)
    return None


def _submit(state: State, submit: i.Submit) -> Recall | None:
    """Most sends are new, which one lookup shows. One that names something old needs the turn behind it."""
    names = _unknown_request(state, submit.request)
    message_id = submit.message["id"] if submit.message else None
    for id in (message_id, submit.regenerate_after):
        if id is not None and id not in state.asked_by and id not in state.turns:
            names.append(marks.by_id(id))
    return _if_known(state, names)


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
    absent = state.transcript.absent(start, stop)
    return Recall(state.base, marks.spans_of(absent)) if absent else None
