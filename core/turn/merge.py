"""Whether a continuation joins the text that survived, or would splice two answers.

A seam reads a continuation in two parts:

1. The **echo** repeats the end of the prefix, and is swallowed. Under `anchor` it must take in the anchor, or
   the last line of a list or of code. Under `prefill` there need be none.
2. The **rest** is appended, unless it breaks into a sentence, begins another answer, or gives up.

A later try is asked to go on from before the cut, and the text between is *in doubt*. If the rest begins with that
text, the join is judged at the cut after all. If not, the rest replaces it.

Output is held back only while one of these is still open, so a good join shows at once.
"""

import re
from typing import TypeAlias

from msgspec import Struct

from perdure.core.request import NOTE
from perdure.core.turn.sentences import (
    least_echo_of,
    split_after_sentence,
    stops_in_a_short_row,
    stops_in_code,
    stops_in_prose,
)

ECHO_CHARS = 16
"""A shorter repeat of the prefix could as well be the text going on."""
AMBIGUOUS_CHARS = 4
"""A prefill this short cannot be told from its own continuation."""
OPENING_BYTES = 16
"""Text that repeats this much of the prefix's start has opened the answer afresh. A Chinese character counts three."""
SENTENCE_OPENING_CHARS = 32
"""Text that repeats this much of the cut sentence's start has begun it afresh."""
REPEAT_CHARS = 40
"""A new sentence that begins with this much of an earlier one is going round again."""
STRETCH_CHARS = 56
"""So is any text that repeats this much. The items of a list and the lines of a program often share less."""
WINDOW_CHARS = 80
"""How far into a new sentence a fresh opening is looked for, behind words such as "Here it is again"."""
WATCHED_CHARS = 200
"""A model may finish the cut sentence and then start over. Further on than this, a repeat is taken to be meant."""

_ASIDES = ("I apologi", "I'm sorry", "Sorry,", "Sorry for", "Apologies", "My apologies", NOTE)
_GREETINGS = ("Sure!", "Sure,", "Certainly!", "Certainly,", "Of course!", "当然！")
_LEADING_STOP = re.compile(r"^\.[\s\d.]*")
_FULL_STOP = re.compile(r"\.\s|。")
_LEADS_ON = ",:(，：、（"


class Undecided(Struct, frozen=True):
    pass


class Joined(Struct, frozen=True):
    text: str
    """What to append."""
    replaces: bool = False
    """Whether the text in doubt must be withdrawn first."""


class Misfit(Struct, frozen=True):
    lacks_echo: bool = False
    """Whether the model began somewhere else, and so never came to the cut."""


Verdict: TypeAlias = Undecided | Joined | Misfit


class Seam:
    """Judges one continuation of `prefix`. With no `anchor`, that is a prefill's.

    `in_doubt` was shown after the prefix, and its writer does not know it. A writer that `is_model`, and not a
    producer, was not shown the prefix's trailing whitespace either.
    """

    def __init__(self, prefix: str, anchor: str = "", in_doubt: str = "", *, is_model: bool = True) -> None:
        self.anchor = anchor
        self._in_doubt = in_doubt
        self._body = prefix.strip()
        self._gap = prefix[len(prefix.rstrip()) :]
        self._trimmed = is_model
        self._shortest_echo = anchor or _distinct_end(self._body)
        if anchor and is_model:  # only a model says that it has finished, and so can be held to closing its code block
            self._shortest_echo = min(anchor, least_echo_of(prefix), key=len)
        # A model that has repeated the anchor knows where it is, so it gets more benefit of the doubt.
        self._opening = _distinct_opening(self._body, 2 * OPENING_BYTES if self.anchor else OPENING_BYTES)
        self._has_an_opening = bool(self._opening) and len(self._body.encode()) >= OPENING_BYTES
        self._held = ""
        self._earliest = ""
        self._latest = ""

    def feed(self, text: str) -> Verdict:
        self._held += text
        return self._judge(ended=False)

    def end(self) -> Verdict:
        """No more text is coming, so this is never `Undecided`."""
        return self._judge(ended=True)

    def strays(self, text: str) -> bool:
        """Whether the text that follows an anchor's join quotes the note, or soon says again what was shown."""
        checked = len(self._earliest)
        self._earliest += text[: WATCHED_CHARS - checked]
        self._latest = self._latest[-len(NOTE) :] + text
        return self._has_strayed(self._earliest, self._latest, checked)

    def _has_strayed(self, earliest: str, latest: str, checked: int = 0) -> bool:
        if not self.anchor:
            return False
        quotes_the_note = NOTE in latest and NOTE not in self._body
        return quotes_the_note or (checked < len(earliest) and self._repeats(earliest, checked))

    def _repeats(self, text: str, checked: int) -> bool:
        """Whether the text has the prefix's opening, a passage or the cut sentence. What it has twice is a pattern."""
        opening_is_whole = len(self._body.encode()) >= 2 * OPENING_BYTES
        starts_over = opening_is_whole and self._has_an_opening and self._opening in text
        repeats_a_passage = any(self._body.count(passage) == 1 for passage in _passages(text, checked))
        return starts_over or repeats_a_passage or self._begins_the_cut_sentence_again(text)

    def _begins_the_cut_sentence_again(self, text: str) -> bool:
        """A model may finish the sentence, and then obey the note a second time."""
        joined = self.anchor + self._gap + text.removeprefix(self._gap)
        sentence, after = split_after_sentence(joined, len(self.anchor) - 1)
        opening = sentence[:SENTENCE_OPENING_CHARS]
        is_prose = opening[:1].isupper() and len(opening) >= ECHO_CHARS
        return is_prose and opening in after and self._body.count(opening) <= 1 and not stops_in_code(self._body)

    def _judge(self, *, ended: bool) -> Verdict:
        said = self._held.lstrip()
        before, found, rest = said.partition(self._shortest_echo)
        if not (found and self._body.endswith(before + found)):
            may_become_an_echo = not ended and said in self._body
            if may_become_an_echo:
                return Undecided()
            if self.anchor:
                return Misfit(lacks_echo=True)
            rest = self._held
        elif not self.anchor and len(self._body) < AMBIGUOUS_CHARS:
            return Misfit()
        if not self._in_doubt:
            return self._judge_rest(rest, ended=ended, was_dictated=bool(self.anchor))
        return self._judge_against_doubt(rest, ended=ended)

    def _judge_against_doubt(self, rest: str, *, ended: bool) -> Verdict:
        """A rest that begins with the text in doubt joins all that was shown. Any other replaces that text."""
        shown = self._in_doubt.rstrip()
        if rest.startswith(shown):
            whole = Seam(self._body + self._in_doubt, self.anchor + shown)
            return whole._judge_rest(rest.removeprefix(shown), ended=ended, was_dictated=False)
        if shown.startswith(rest) or not rest.strip():
            # What the user read stays until there is something in its place.
            return Misfit() if ended else Undecided()
        verdict = self._judge_rest(rest, ended=ended, was_dictated=True)
        return Joined(verdict.text, replaces=True) if isinstance(verdict, Joined) else verdict

    def _judge_rest(self, rest: str, *, ended: bool, was_dictated: bool) -> Verdict:
        """`was_dictated` says that the model was told to write the words just before the rest."""
        ends_though_more_was_coming = ended and bool(self._gap) and not rest.strip()
        if was_dictated and (ends_though_more_was_coming or self._closes_the_sentence(rest, ended=ended)):
            return Misfit()
        if self._breaks_in(rest) or self._begins_another_answer(rest) or (ended and self._gives_up(rest)):
            return Misfit()
        if not ended and self._is_too_early(rest):
            return Undecided()
        return Joined(self._past_gap(rest))

    def _closes_the_sentence(self, rest: str, *, ended: bool) -> bool:
        """A model tends to put a full stop on what it was told to repeat, whether or not the sentence is whole."""
        is_a_list_number = self._body.rpartition("\n")[2].strip().isdigit()
        is_a_stop = bool(_FULL_STOP.match(rest)) or (ended and rest == ".")
        return is_a_stop and self._body[-1].isalnum() and not is_a_list_number

    def _breaks_in(self, rest: str) -> bool:
        """Whether the rest begins in a way that the prefix's last characters leave no room for."""
        last = self._body[-1]
        ends_the_line = rest.lstrip(" ").startswith("\n") and "\n" not in self._gap
        if ends_the_line and stops_in_a_short_row(self._body):
            return True
        if rest.startswith("\n"):
            leads_to_a_word = self._gap == " " or (not self._gap and stops_in_prose(self._body))
            return rest.lstrip()[:1].isupper() and (last.isalnum() or last == ",") and leads_to_a_word
        if not rest or rest[0].isspace() or (self._gap and not self._trimmed):
            return False
        if self.anchor:
            closes_a_quotation = last.isalnum() and rest.startswith('" ') and self._body.count('"') % 2 == 0
            return closes_a_quotation or bool(self._gap)  # the word before a gap was whole, and cannot grow
        ends_bold = self._body.endswith("**") and self._body.count("**") % 2 == 0
        if last.islower() or last in ",.!?:;" or ends_bold:
            return rest[0].isupper()
        return last.isalnum() and rest[0].isupper() and rest[1:2].islower()  # but "SEL" may go on with "ECT"

    def _begins_another_answer(self, rest: str) -> bool:
        words = _words_of(rest)
        if words.startswith(self._signs_of_another_answer(rest)) or self._has_strayed(rest[:WATCHED_CHARS], rest):
            return True
        says_it_again = len(words) >= REPEAT_CHARS and words[:REPEAT_CHARS] in self._body
        return self._needs_reading(words) and (says_it_again or self._opening in words[:WINDOW_CHARS])

    def _signs_of_another_answer(self, rest: str) -> tuple[str, ...]:
        signs = [*_ASIDES, self._opening]
        if not self.anchor:
            signs += _GREETINGS
        elif rest.startswith(".") and len(self.anchor) >= ECHO_CHARS:
            signs.append(self.anchor)
        return tuple(filter(None, signs))

    def _needs_reading(self, words: str) -> bool:
        """Whether these begin a new sentence, and the prefix is distinct enough for a repeat of it to be seen there."""
        is_a_new_sentence = words[:1].isalpha() and not words[0].islower()
        return is_a_new_sentence and self._has_an_opening

    def _gives_up(self, rest: str) -> bool:
        """Whether a model did no more than repeat the anchor of an unfinished line."""
        last = self._body[-1]
        if not self.anchor:
            return False
        return not rest.strip() and "\n" not in self._gap + rest and (last.isalnum() or last in _LEADS_ON)

    def _is_too_early(self, rest: str) -> bool:
        """Whether more text could still make a misfit of this."""
        words = _words_of(rest)
        if rest == '"' or (len(rest) == 1 and rest.isupper()):
            return True
        if any(sign.startswith(words) for sign in self._signs_of_another_answer(rest)):
            return True
        return self._needs_reading(words) and len(words) < WINDOW_CHARS

    def _past_gap(self, rest: str) -> str:
        """`rest` without the whitespace that the prefix already ends in."""
        if not self._trimmed:
            return rest.removeprefix(self._gap)
        same = 0
        while same < min(len(rest), len(self._gap)) and rest[same] == self._gap[same]:
            same += 1
        return rest[same:]


def _words_of(rest: str) -> str:
    """What follows any full stop, list number and whitespace."""
    return _LEADING_STOP.sub("", rest).lstrip()


def _passages(text: str, checked: int) -> list[str]:
    """Each long stretch that ends past the first `checked` characters, and each whole paragraph of prose."""
    ends = range(max(checked + 1, STRETCH_CHARS), len(text) + 1)
    stretches = [text[end - STRETCH_CHARS : end] for end in ends]
    paragraphs = [f"\n\n{part}\n\n" for part in text.split("\n\n")[1:-1] if part[:1].isalpha()]
    return stretches + [paragraph for paragraph in paragraphs if len(paragraph) >= ECHO_CHARS]


def _distinct_end(body: str) -> str:
    """The body's last characters, enough of them to occur in it only once."""
    length = ECHO_CHARS
    while body.find(body[-length:]) < len(body) - length:
        length *= 2
    return body[-length:]


def _distinct_opening(body: str, size: int) -> str:
    """The body's first bytes. Nothing if they are mere markup, or if it repeats them and so may do that again."""
    opening = body[:size].encode()[:size].decode(errors="ignore")
    return opening if body.count(opening) == 1 and any(map(str.isalnum, opening)) else ""
