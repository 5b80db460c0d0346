"""Whether a continuation joins the text that survived, or would splice two answers.

A seam holds output back only while it could still be an echo or a fresh start, so a good join shows at once.
"""

from collections.abc import Iterator
from typing import Literal, TypeAlias

from attrs import frozen

ANCHOR_CHARS = 24
OPENING_BYTES = 16
"""Text that repeats this much of the prefix's start has opened the answer afresh. A Chinese character counts three."""
ECHO_CHARS = 16
"""A shorter repeat of the prefix's end could as well be the text going on."""
WINDOW_CHARS = 64
"""How far into a new sentence a fresh opening is looked for, behind words such as "Sure! Here it is again"."""
AMBIGUOUS_CHARS = 4
"""A prefix this short cannot be told from its own continuation."""

_TAGS = ("<cut>", "</cut>")
_LEADS_ON = ",:;(，：；、（"
_SENTENCE_ENDS = ".!?:。！？："


@frozen
class Undecided:
    pass


@frozen
class Joined:
    text: str
    """What to append to the prefix."""


@frozen
class Misfit:
    pass


Verdict: TypeAlias = Undecided | Joined | Misfit


def anchor_of(prefix: str) -> str:
    """The prefix's last characters, enough of them to occur in it only once."""
    prefix = prefix.strip()
    length = ANCHOR_CHARS
    while length < len(prefix):
        anchor = prefix[-length:]
        # Models repeat whole words more faithfully than halves, so start after a space if one is near.
        if (space := prefix.rfind(" ", max(0, len(prefix) - 2 * length), len(prefix) - length + 1)) >= 0:
            anchor = prefix[space:]
        anchor = anchor.lstrip()
        if prefix.find(anchor) == len(prefix) - len(anchor):
            return anchor
        length *= 2
    return prefix


def anchor_note(anchor: str) -> str:
    """The temporary user message that asks for a continuation. It is never stored or shown."""
    return (
        "Your last message was cut off. Write the rest of it. Begin by repeating, character for character, the text "
        "between the tags below, which is where it stopped, and carry straight on from there. Do not write the tags, "
        f"start over, apologise or comment.\n{anchor.join(_TAGS)}"
    )


def _opening(text: str, size: int) -> str:
    return text[:size].encode()[:size].decode(errors="ignore")


class Seam:
    """Judges one continuation. `trimmed` says that its writer was not shown the prefix's trailing whitespace."""

    def __init__(self, strategy: Literal["prefill", "anchor"], prefix: str, *, trimmed: bool = True) -> None:
        self._body = prefix.strip()
        self._gap = prefix[len(prefix.rstrip()) :]
        self._trimmed = trimmed
        self.anchor = anchor_of(prefix) if strategy == "anchor" else ""
        self._held = ""

    def feed(self, text: str) -> Verdict:
        self._held += text
        return self._judge(ended=False)

    def end(self) -> Joined | Misfit:
        """No more text is coming."""
        verdict = self._judge(ended=True)
        return Misfit() if isinstance(verdict, Undecided) else verdict

    def _judge(self, ended: bool) -> Verdict:
        body, said = self._body, self._held.lstrip()
        if said.startswith(body):
            ambiguous = not self.anchor and len(body) < AMBIGUOUS_CHARS
            return Misfit() if ambiguous else self._go_on(said[len(body) :], ended)
        if self.anchor:
            if said.startswith(self.anchor):
                return self._go_on(said[len(self.anchor) :], ended)
            return Undecided() if body.startswith(said) or self.anchor.startswith(said) else Misfit()
        if said and not ended and body.startswith(said):
            return Undecided()
        for echo in self._possible_echoes(said):
            if said.startswith(echo):
                return self._go_on(said[len(echo) :], ended)
            if echo.startswith(said) and not ended:
                return Undecided()
        return self._go_on(self._held, ended)

    def _possible_echoes(self, said: str) -> Iterator[str]:
        """Ends of the prefix that begin as `said` does, and are so long and distinct that a repeat is an echo."""
        body, start = self._body, said[:ECHO_CHARS]
        for at in range(max(1, len(body) - 4 * WINDOW_CHARS), len(body) - ECHO_CHARS + 1):
            if body.startswith(start, at) and body.find(body[at : at + ECHO_CHARS]) == at:
                yield body[at:]

    def _go_on(self, rest: str, ended: bool) -> Verdict:
        """Judge what follows any echo."""
        words, last = rest.lstrip(), self._body[-1]
        if not words:
            if not ended:
                return Undecided()
            # A model that only parrots the anchor of an unfinished sentence has not finished it.
            return Misfit() if self.anchor and (last.isalnum() or last in _LEADS_ON) else Joined(self._past_gap(rest))
        glued = words == rest and (self._trimmed or not self._gap) and (self._gap or not self.anchor)
        if glued and words[0].isupper() and (last.islower() or last in ",.!?:;"):
            return Misfit()
        return self._only_quotes(rest, ended) or self._fresh_start(words, ended) or Joined(self._past_gap(rest))

    def _only_quotes(self, rest: str, ended: bool) -> Misfit | Undecided | None:
        """Whether the model closed the anchor off as a quotation, with a tag, a full stop or a break, or may yet."""
        if not self.anchor:
            return None
        words, last = rest.lstrip(), self._body[-1]
        broke_off = (last.islower() or last == ",") and not self._gap and rest[0] == "\n" and words[0].isupper()
        if broke_off or words.startswith(_TAGS):
            return Misfit()
        if words.rstrip() == "." or any(tag.startswith(words) for tag in _TAGS):
            return Misfit() if ended else Undecided()
        if rest[0] != ".":
            return None
        tail = self._body[-ECHO_CHARS:]
        if tail in rest[:WINDOW_CHARS] and self._body.count(tail) == 1:  # it goes round again
            return Misfit()
        return None if ended or len(rest) >= WINDOW_CHARS else Undecided()

    def _fresh_start(self, words: str, ended: bool) -> Misfit | Undecided | None:
        """Whether `words` open the answer again, at once or behind a courtesy, or may yet turn out to."""
        body = self._body
        # A model that has repeated the anchor knows where it is, so its new sentences get more benefit of the doubt.
        later = _opening(body, 2 * OPENING_BYTES if self.anchor else OPENING_BYTES)
        at_once = later if body[-1] in _SENTENCE_ENDS or "\n" in self._gap else _opening(body, OPENING_BYTES)
        if body.count(at_once) > 1 or not any(map(str.isalnum, at_once)):
            return None  # text that keeps repeating its opening may do so again, and mere markup says nothing
        new_sentence = words[0].isalpha() and not words[0].islower() and len(body.encode()) >= OPENING_BYTES
        window = WINDOW_CHARS + len(later)
        if words.startswith(at_once) or (new_sentence and later in words[:window]):
            return Misfit()
        undecided = at_once.startswith(words) or (new_sentence and len(words) < window)
        return Undecided() if undecided and not ended else None

    def _past_gap(self, rest: str) -> str:
        """`rest` without the whitespace that the prefix already ends in."""
        if not self._trimmed and not rest.startswith(self._gap):
            return rest
        same = 0
        while same < min(len(rest), len(self._gap)) and rest[same] == self._gap[same]:
            same += 1
        return rest[same:]
