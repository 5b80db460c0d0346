"""What a tab's own copy of the history is known to hold, and so whether it needs the list.

The list is as large as the chat, and it is the only frame that can add a message. But a stock client adds its own
question, and builds a reply from the chunks. So a tab that was up to date when a reply began needs no list at its end,
only the reply as it was stored. And a tab that was up to date when it asked needs no list before the reply.

A list that is on its way when the user sends will take the question out of the tab again, and no client says which
lists it has had. Only a send that follows a reply which the tab got after its last list shows that there was none on
the way. So the first send after any list is answered with one more.

That list can do harm of its own. A `useAgentChat` tab that sends before it has rendered a reply's end, as from
`onFinish`, keeps that reply last until the next one starts. It then puts the list's new question before the old reply.
So a hasty send that is answered with a list gets another after its reply.
"""

from math import inf

from perdure.core.inputs import Submit
from perdure.core.state.turn import Turn

RENDER_LAG = 5.0
"""A send that arrives so soon after a run's end is hasty. This allows for a slow link and a busy page."""


class Copy:
    def __init__(self, *, is_kept_by_client: bool, limit: int | None) -> None:
        self.is_kept_by_client = is_kept_by_client
        """False for a client that we do not know, which is sent the list at every change."""
        self.limit = limit
        """If set, it holds only so many of the last messages."""
        self.is_stale = True
        """Whether it lacks something that only a list can tell it."""
        self.to_correct: Turn | None = None
        """The turn whose reply it is owed as a message."""
        self._followed: Turn | None = None
        self._asked: str | None = None
        self._asked_in_haste: str | None = None
        self._ended_at = -inf

    def note_list(self, *, has_queued: bool) -> None:
        """Queued messages are held apart, and it takes another list to move them into the history."""
        self.is_stale = has_queued
        self.to_correct = None
        self._followed = None
        self._asked = None

    def fall_behind(self) -> None:
        self.is_stale = True

    def widen(self, count: int) -> None:
        """The app has loaded earlier messages, which a list must not take away."""
        if self.limit:
            self.limit = max(self.limit, count)

    def note_end(self, at: float) -> None:
        self._ended_at = at

    def note_send(self, submit: Submit, seq: int, now: float) -> None:
        """Its own send has been taken, in the row `seq`."""
        if submit.message and now < self._ended_at + RENDER_LAG:
            self._asked_in_haste = submit.id
        last = self._followed
        has_had_the_last_list = last is not None and submit.after == last.id
        was_over = last is not None and last.phase == "ended" and last.run.ended_by < seq
        if submit.message and has_had_the_last_list and was_over:
            self._asked = submit.id

    def has_question(self, turn: str) -> bool:
        """Whether it holds all that comes before a turn's reply, with no list."""
        return self._asked == turn and not self.is_stale

    def follow(self, turn: Turn) -> None:
        """It is about to get the turn's reply from its first chunk."""
        may_be_out_of_order = self._asked_in_haste == turn.id and not self.has_question(turn.id)
        if self.is_kept_by_client and not self.is_stale and not may_be_out_of_order:
            self._followed = turn

    def has_reply(self, turn: Turn) -> bool:
        return self._followed is turn

    def owe_reply(self, turn: Turn) -> None:
        self.to_correct = turn

    def note_reply(self) -> None:
        self.to_correct = None
