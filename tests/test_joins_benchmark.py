"""The judge of `benchmarks/joins.py` flags a planted splice of each kind, and lets their harmless likes pass."""

import pytest

from benchmarks.joins import flaw

STORY = "The keeper climbed the stairs at dusk. He lit the great lamp with a match from his coat. Then he sat by the"
LETTER = "Subject: Thanks\n\nDear Ms Lovelace,\n\nI hope this finds you"
TABLE = "| a | b |\n|---|---|\n| 1 | 2 |\n"


@pytest.mark.parametrize(
    ("kept", "added", "expected", "why"),
    [
        (STORY, " door. I apologise for the cut.", " window.", "it talks about the cut"),
        (STORY, f" door. {STORY}", " window.", "it starts over"),
        (LETTER, " well.\n\nDear Ms Lovelace,", " well. I write", "it repeats a paragraph"),
        (STORY, " door. He lit the great lamp with a match from his coat.", " window.", "it repeats a passage"),
        ("```sh\nls", "\n```sh\nls", " -l\n```", "it opens a code block inside one"),
        (TABLE, TABLE, "| 3 | 4 |", "it gives the table a second header"),
        (STORY, "", " window.", "it stops at the cut"),
        (STORY, " the window.", " window.", "it repeats the words before the cut"),
        (STORY + " ", "the window.", "window.", "it repeats the words before the cut"),
        ("It is late. He sat.", "\nHe sat. He slept.", " He slept.", "it repeats the words before the cut"),
        (STORY, " and so he sat by the door.", " window.", "it goes round again"),
        (STORY + " win", " and slept.", "dow.", "a word is left broken"),
        (STORY, "door.", " window.", "two words run together"),
        (STORY, ". Night fell.", " window.", "a new sentence begins inside the cut one"),
        (STORY, " door, and slept.", " window.", None),
        ("1. 4 bananas\n2.", " 2 cups of flour", " 1 egg", None),
        ("```sh\n# Define the folder", "\nfolder=/srv", " path\npath=/srv", None),
        ("Here is how.\n\n1. You apply for a loan.", " When you apply for a loan, they check.", "\n2. Wait.", None),
    ],
)
def test_the_judge_names_the_flaw(kept, added, expected, why):
    assert flaw(kept, kept + added, kept + expected) == why


def test_the_judge_sees_shown_text_change():
    assert flaw(STORY, "Another story.", STORY + " window.") == "the text that was shown has changed"
