"""The history as one request shows it.

    instructions   system messages from before the summary
    summary        stands for every message up to some number
    older          the messages from there on, under their trims
    current        the user's last message and any after it, always whole
    reply          what the turn has done so far, under its trims

Making a view is cheap. Messages are parsed only when it is read, or where a trim or a file changes their size.
"""

from collections.abc import Sequence
from functools import cached_property

import msgspec
from attrs import evolve, frozen

from perdure.core.context.trims import RELAY_MARK, size_of, trimmed
from perdure.core.state.context import sifted
from perdure.core.state.fold import State
from perdure.core.state.records import Summary, Trim
from perdure.core.state.transcript import Message
from perdure.core.state.turn import Turn
from perdure.core.text import Json, loads

SUMMARY_HEAD = "[This conversation began earlier. A summary of it so far:]"
LEFT_OUT = "[Earlier messages of this conversation are left out, as they do not fit. Say so if you need them.]"
REFUSED = "[Some messages are left out here, because the provider refused them.]"
_RELAY_KEY = b'"%b":' % RELAY_MARK.encode()


class _Head(msgspec.Struct):
    role: str


_decode_head = msgspec.json.Decoder(_Head).decode


def role_of(message: Message) -> str:
    return _decode_head(message.body).role


@frozen
class View:
    instructions: Sequence[Message]
    summary: Summary | None
    messages: Sequence[Message]
    reply: Json
    reply_number: int
    """The number that the reply will have once it is stored."""
    trims: Sequence[Trim]

    @cached_property
    def older(self) -> Sequence[Message]:
        for position in reversed(range(len(self.messages))):
            if role_of(self.messages[position]) == "user":
                return self.messages[:position]
        return self.messages

    @property
    def current(self) -> Sequence[Message]:
        return self.messages[len(self.older) :]

    def under(self, trims: Sequence[Trim]) -> "View":
        return evolve(self, trims=[*self.trims, *trims])

    # Reading

    def history(self) -> list[Json]:
        """The messages before the reply."""
        if not (self.trims or self.summary):
            stored_form = b"[%b]" % b",".join(message.body for message in self.messages)
            if _RELAY_KEY not in stored_form:
                whole: list[Json] = loads(stored_form)
                return whole
        history = [message for message in map(self.shown, self.instructions) if message]
        if self.summary:
            history += _aside("summary", self._summary_note(self.summary))
        after_a_gap = False
        for stored in self.older:
            message = self.shown(stored)
            if message:
                history.append(message)
            elif not after_a_gap:
                history += _aside(f"gap-{stored.place.number}", REFUSED)
            after_a_gap = message is None
        return history + [loads(message.body) for message in self.current]

    def shown(self, message: Message) -> Json | None:
        return trimmed(loads(message.body), self.trims, message.place.number)

    def shown_reply(self) -> Json:
        return trimmed(self.reply, self.trims, self.reply_number, under_way=True) or self.reply

    @property
    def summary_text(self) -> str:
        summary = self.summary
        if summary is None:
            return ""
        is_refused = any(trim.kind == "no-summary" and trim.last == summary.through for trim in self.trims)
        return "" if is_refused else summary.text

    def _summary_note(self, summary: Summary) -> str:
        lines = [SUMMARY_HEAD, self.summary_text] if self.summary_text else []
        return "\n".join([*lines, LEFT_OUT] if summary.has_gaps or not lines else lines)

    # Sizes, in characters

    def size_of(self, message: Message) -> int:
        number = message.place.number
        stored_size = len(message.body)
        may_be_trimmed = any(trim.first <= number <= trim.last and trim.limit < stored_size for trim in self.trims)
        if not may_be_trimmed and b'"data:' not in message.body:
            return stored_size
        shown = self.shown(message)
        return size_of(shown) if shown else 0

    @cached_property
    def reply_size(self) -> int:
        return size_of(self.shown_reply()["parts"]) if self.reply["parts"] else 0

    @cached_property
    def shrinkable(self) -> int:
        """The size of all that could be made smaller."""
        return len(self.summary_text) + sum(map(self.size_of, self.older)) + self.reply_size

    @property
    def size(self) -> int:
        return self.shrinkable + sum(map(self.size_of, [*self.instructions, *self.current]))


def view_of(state: State, turn: Turn, reply: Json, *, leaner: bool = True) -> View:
    """For a turn that has begun. Without `leaner`, as it was before the ladder of leaner requests."""
    transcript = state.transcript
    trial = turn.trial
    guilty, suspects, _ = sifted(state.context, trial)
    summary = trial.summary or state.summary
    return View(
        instructions=[transcript.in_memory[number] for number in summary.instructions] if summary else [],
        summary=summary,
        messages=transcript.after(summary.through if summary else -1),
        reply=reply,
        reply_number=transcript.count,
        trims=[*state.context.trims, *guilty, *suspects, *trial.shortened, *(trial.leaner if leaner else [])],
    )


def _aside(id: str, text: str) -> list[Json]:
    """A note to the model, as an exchange of its own, so that roles still alternate and no user's words are altered."""
    return [
        {"id": id, "role": "user", "parts": [{"type": "text", "text": text}]},
        {"id": f"{id}-seen", "role": "assistant", "parts": [{"type": "text", "text": "Understood."}]},
    ]
