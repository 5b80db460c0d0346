"""The messages that go with one message: its other versions, and the branch that leads to it."""

from perdure.core.state.fold import State


def versions(id: str, state: State) -> list[int]:
    return state.transcript.tree.versions(_number(id, state))


def up_to(id: str | None, state: State) -> list[int]:
    """With None, the whole transcript."""
    return state.transcript.branch if id is None else state.transcript.tree.path(_number(id, state))


def _number(id: str, state: State) -> int:
    number = state.transcript.number(id)
    if number is None:
        raise LookupError(f"This conversation has no finished message {id!r}.")
    return number
