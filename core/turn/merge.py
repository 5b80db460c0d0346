"""Whether a continuation joins the text that survived, or would splice two answers.

A seam holds output back only while it could still be an echo or a fresh start, so a good join shows at once.
"""

import re
from collections.abc import Iterator
from typing import Literal, TypeAlias

from attrs import frozen

from perdure.core.prompt import CUT_TAGS

ANCHOR_CHARS = 24
OPENING_BYTES = 16
"""Text that repeats this much of the prefix's start has opened the answer afresh. A Chinese character counts three."""
ECHO_CHARS = 16
"""A shorter repeat of the prefix's end could as well be the text going on."""
WINDOW_CHARS = 64
"""How far into a new sentence a fresh opening is looked for, behind words such as "Sure! Here it is again"."""
PROSE_WORDS = 7
"""A line of this many words, begun like a sentence, is not expected to end without a stop."""
GREETING_WORDS = 3
"""A longer line than "Dear Ms Lovelace," is not expected to end in a comma."""
AMBIGUOUS_CHARS = 4
"""A prefix this short cannot be told from its own continuation."""

_ASIDES = (*CUT_TAGS, "I apologi", "I'm sorry", "Sorry,", "Sorry for", "Apologies", "My apologies")
_AFTER_A_QUOTE = ("is where I", "is where it", "was where I", "was where it")
_COURTESIES = ("Sure!", "Sure,", "Certainly!", "Certainly,", "Of course!", "当然！")
_QUOTES = "\"'”’`"
_NUMBERING = re.compile(r"\.[\s\d.]*")
_LEADS_ON = ",:(，：、（"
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


def _begins(text: str, signs: tuple[str, ...], ended: bool) -> Misfit | Undecided | None:
    if text.startswith(signs):
        return Misfit()
    return Undecided() if not ended and any(sign.startswith(text) for sign in signs) else None


def _opening(text: str, size: int) -> str:
    return text[:size].encode()[:size].decode(errors="ignore")


class Seam:
    """Judges one continuation. `trimmed` says that its writer was not shown the prefix's trailing whitespace."""

    def __init__(self, strategy: Literal["prefill", "anchor"], prefix: str, *, trimmed: bool = True) -> None:
        self._body = prefix.strip()
        self._gap = prefix[len(prefix.rstrip()) :]
        self._trimmed = trimmed
        self.anchor = anchor_of(prefix) if strategy == "anchor" else ""
        self._held = self._tail = ""

    def feed(self, text: str) -> Verdict:
        self._held += text
        return self._judge(ended=False)

    def end(self) -> Joined | Misfit:
        """No more text is coming."""
        verdict = self._judge(ended=True)
        return Misfit() if isinstance(verdict, Undecided) else verdict

    def strays(self, text: str) -> bool:
        """Whether text that follows a join writes the note's tags, and so is about the cut and not the answer."""
        seen, self._tail = self._tail + text, (self._tail + text)[-len(CUT_TAGS[1]) :]
        return bool(self.anchor) and any(tag in seen and tag not in self._body for tag in CUT_TAGS)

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
            # A model that only parrots the anchor of an unfinished line has not finished it.
            unfinished = (last.isalnum() or last in _LEADS_ON) and "\n" not in self._gap + rest
            return Misfit() if self.anchor and unfinished else Joined(self._past_gap(rest))
        signs = [self._breaks_in(rest, ended), self._comments(rest, ended), self._fresh_start(words, ended)]
        return Misfit() if Misfit() in signs else Undecided() if any(signs) else Joined(self._past_gap(rest))

    def _breaks_in(self, rest: str, ended: bool) -> Misfit | Undecided | None:
        """Whether a new sentence begins where the prefix leaves no room for one."""
        body, gap, words, last = self._body, self._gap, rest.lstrip(), self._body[-1]
        if not words[0].isupper():
            return None
        if rest[0] == "\n" and (last.isalnum() or last == ",") and (gap == " " or self._in_a_paragraph()):
            return Misfit()  # the text was leading to another word
        if words != rest or (not self._trimmed if gap else self.anchor):
            return None
        if last.islower() or last in ",.!?:;" or (body.endswith("**") and body.count("**") % 2 == 0):
            return Misfit()
        if not last.isalnum():
            return None
        # After a capital or a digit, more capitals are the same word going on.
        return Misfit() if words[1:2].islower() else Undecided() if len(words) == 1 and not ended else None

    def _in_a_paragraph(self) -> bool:
        """Whether the prefix stops in running prose. Headings, list items and code end their lines with no stop."""
        line = self._body.rpartition("\n")[2]
        least = GREETING_WORDS + 1 if line.endswith(",") else PROSE_WORDS
        prose = line[0].isupper() and len(line.split()) >= least and self._body.count("```") % 2 == 0
        return prose and not self._gap and not line.split()[0].isupper()

    def _comments(self, rest: str, ended: bool) -> Misfit | Undecided | None:
        """Whether the model talks about the cut, greets the question or says the anchor twice, or may yet."""
        words = rest.lstrip()
        if not self.anchor:
            return _begins(words, _ASIDES + _COURTESIES, ended)
        if rest[0] in _QUOTES:
            return _begins(rest[1:].lstrip(), _AFTER_A_QUOTE, ended)
        if words.rstrip() == "." and self._body[-1].isalnum():  # a model that gives up closes its quotation so
            return Misfit() if ended else Undecided()
        if stop := _NUMBERING.match(rest):
            again = (self.anchor,) if len(self.anchor) >= ECHO_CHARS else ()
            return _begins(rest[stop.end() :], _ASIDES + again, ended)
        return _begins(words, _ASIDES, ended)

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
