"""Where a cut text's sentences begin, and so what a model is asked to repeat.

A line counts as a sentence, which covers lists and verse. Code and tables are repeated from their top: a model that
starts a message with a line from the middle loses the indentation, forgets the closing fence, or writes a new header.
"""

import re
from collections.abc import Callable

ANCHOR_CHARS = 12
"""A model that begins with fewer of the right characters may have done so by chance."""
LINE_CHARS = 5
"""Fewer will do if they are all of a list item or of a line of code."""
SENTENCE_CHARS = 400
"""A sentence is looked for this far back. Repeating more than that would be slow, and seldom exact."""
BLOCK_CHARS = 2000
"""The top of a code block or a table is looked for this far back."""
WORD_CHARS = 24
"""A longer run with no space is a link, or a script that has no spaces."""
PROSE_WORDS = 7
"""A line of this many words, begun like a sentence, is not expected to end without a stop."""
GREETING_WORDS = 3
"""A longer line than "Dear Ms Lovelace," is not expected to end in a comma."""

_FENCE = "```"
_STOP = r"""(?<!\d)[.!?]["'”’)*]* +(?=[^\sa-z])"""  # neither "1. Boil" nor "e.g. eggs"
_LIST_ITEM = re.compile(r"(\d+\.|[-*]) \S")
_CELL_WALL = re.compile(r"(?<!\\)\|")
_PARAGRAPH = re.compile(r"\n\n(?=\S)")
_BREAK = re.compile(rf"\n\s*|{_STOP}|[。！？]\s*")


def sentence_start(text: str, place: int) -> int:
    """Where the sentence that has the character at `place` begins. In an endless one, where its word does."""
    earliest = max(0, place - SENTENCE_CHARS)
    starts = [found.end() for found in _BREAK.finditer(text, earliest, place + 1) if found.end() <= place]
    if starts:
        return starts[-1]
    if earliest == 0:
        return 0
    return text.rfind(" ", earliest, place) + 1 or place


def _block_start(text: str, place: int) -> int:
    """The top of the code block, table or indented passage that `place` is in. Otherwise, `place` itself."""
    fence = text.rfind(_FENCE, max(0, place - BLOCK_CHARS), place)
    if fence >= 0 and text.count(_FENCE, 0, place) % 2 == 1:
        return fence
    return _passage_start(text, place)


def _passage_start(text: str, place: int) -> int:
    """The top of the table or indented passage that `place` is in. Otherwise, `place` itself."""
    earliest = max(0, place - BLOCK_CHARS)
    line = text.rfind("\n", 0, place) + 1
    while line >= earliest:
        above = text.rfind("\n", 0, max(0, line - 1)) + 1
        is_a_later_row = line > 0 and text[line] == "|" and text[above] == "|"
        if not (is_a_later_row or text[line].isspace()):
            is_in_prose = "\n" not in text[line:place] and text[line] != "|"
            return place if is_in_prose else line
        line = above
    return place


def anchor_of(prefix: str) -> str:
    """The prefix's last sentence, with as many before it as it takes to be long enough and to occur only once."""
    return _distinct_sentences(prefix.strip(), ANCHOR_CHARS, _block_start)


def least_echo_of(prefix: str) -> str:
    """How little of an anchor a model may repeat, and still show that it is at the cut with the layout in mind.

    In prose that is all of it, since a comment on the note may well begin with a few of the same words.
    """
    text = prefix.strip()
    is_a_line = stops_in_code(text) or _LIST_ITEM.match(text, sentence_start(text, len(text) - 1))
    return _distinct_sentences(text, LINE_CHARS, _passage_start) if is_a_line else anchor_of(text)


def _distinct_sentences(text: str, length: int, top_of: Callable[[str, int], int]) -> str:
    while length < len(text):
        start = top_of(text, sentence_start(text, len(text) - length))
        if text.find(text[start:]) == start:
            return text[start:]
        length = 2 * (len(text) - start)
    return text


def wide_anchor_of(prefix: str) -> str:
    """All of a short prefix. Of a long one, what follows its earliest paragraph break that is within reach."""
    text = prefix.strip()
    if len(text) <= BLOCK_CHARS:
        return text
    narrow = anchor_of(text)
    for found in _PARAGRAPH.finditer(text, len(text) - BLOCK_CHARS, len(text) - len(narrow)):
        if text.count(_FENCE, 0, found.end()) % 2 == 0:
            return text[found.end() :]
    return narrow


def without_last_word(prefix: str) -> str:
    """What stands if the last word is replaced, with no trailing whitespace. Of an overlong one, a character goes."""
    text = prefix.rstrip()
    word = text.rsplit(maxsplit=1)[-1] if text else ""
    return (text.removesuffix(word) if len(word) <= WORD_CHARS and word.isascii() else text[:-1]).rstrip()


def without_last_sentence(prefix: str) -> str:
    """What stands if the last sentence is replaced, with no trailing whitespace."""
    text = prefix.rstrip()
    return text[: sentence_start(text, len(text) - 1)].rstrip()


def split_after_sentence(text: str, place: int) -> tuple[str, str]:
    """The sentence that has the character at `place`, and what follows it."""
    end = _BREAK.search(text, place)
    stop = end.end() if end else len(text)
    return text[sentence_start(text, place) : stop].rstrip(), text[stop:]


def stops_in_a_short_row(text: str) -> bool:
    """Whether the last line is a table's row with fewer cells than the one above."""
    earlier, _, row = text.rpartition("\n")
    above = earlier.rpartition("\n")[2]
    is_in_a_table = row.startswith("|") and above.startswith("|")
    return is_in_a_table and len(_CELL_WALL.findall(row)) < len(_CELL_WALL.findall(above))


def stops_in_code(text: str) -> bool:
    return text.count(_FENCE) % 2 == 1


def stops_in_prose(text: str) -> bool:
    """Whether the last line is running prose. Headings, greetings, list items and code end their lines with no stop."""
    line = text.rpartition("\n")[2]
    words = line.split()
    is_long = len(words) >= (GREETING_WORDS + 1 if line.endswith(",") else PROSE_WORDS)
    return is_long and line[0].isupper() and not words[0].isupper() and not stops_in_code(text)
