"""Whose viewers are whose.

A user may watch a name that nobody has used. Someone else can then send first, or the conversation can be given away.
So viewers are checked when they come, and again before they hear of any change.
"""

from msgspec.structs import replace

from perdure.core.events import SocketOpened, StreamOpened
from perdure.core.inputs import Input
from perdure.core.state.fold import State


class Users:
    def __init__(self, state: State) -> None:
        self._state = state
        self._of_viewer: dict[int, str] = {}

    def enter(self, opened: SocketOpened | StreamOpened) -> bool:
        """Returns whether the viewer may stay."""
        if not self._state.admits(opened.user):
            return False
        if opened.user is not None:
            self._of_viewer[opened.viewer] = opened.user
        return True

    def leave(self, viewer: int) -> None:
        self._of_viewer.pop(viewer, None)

    def signed(self, viewer: int, input: Input) -> Input:
        """The input in its sender's name, for the process that admits it to check."""
        return replace(input, user=self._of_viewer.get(viewer))

    def strangers(self) -> list[int]:
        """The viewers that may no longer stay."""
        return [viewer for viewer, user in self._of_viewer.items() if not self._state.admits(user)]
