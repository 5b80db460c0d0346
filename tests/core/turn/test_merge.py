import pytest

from perdure.core import events as e
from perdure.core.request import NOTE, anchor_note
from perdure.core.turn.merge import Joined, Misfit, Seam, Undecided
from perdure.core.turn.sentences import anchor_of
from tests.core.rig import Rig

PREFIX = "Photosynthesis is a vital process that occurs in the leaves of"
ANCHOR = anchor_of(PREFIX)

TEXTS = {
    "prose": "The keeper climbed the stairs. The lamp was cold, and Anna had gone.\n\nThe keeper climbed down again.",
    "code": '```python\ndef area(self):\n    return self.w * self.h\n\n\ndef area_of(box):\n    print("Area:", '
    "box.getArea())\n```\n\nOr, shorter:\n\n```python\ndef area(box): return box.w * box.h\n```",
    "table": "| Name | Size |\n|------|------|\n| Mars | 6779 |\n| Mars | 6779 |\n| Earth | 12742 |\n| | |\n",
    "chinese": "光合作用是植物利用光能的过程。光合作用发生在叶绿体中，它把水和二氧化碳变成糖，并且放出氧气。",
    "markdown": "## Getting started\nInstall it first.\n\n## Next steps\nRun it and open the page\n\nThat is all.",
    "letter": "Dear Ada,\n\nThank you for the notes on the engine.\n\nBest regards,\nCharles\n",
    "dockerfile": "FROM python:3.12-slim\nWORKDIR /app\nCOPY requirements.txt /app\nRUN pip install flask\nEXPOSE 80\n",
    "sql": "SELECT name, total\nFROM orders\nWHERE paid\nORDER BY total;",
    "chained": "def f(self):\n    self.session.query.filter(a)\n    self.session.query.filter(b)\n    return x\n",
}


def judged(strategy, prefix, said, size):
    """The final text, or None for a misfit, when `said` arrives `size` characters at a time."""
    seam = Seam(prefix, anchor_of(prefix) if strategy == "anchor" else "")
    for at in range(0, len(said), size):
        verdict = seam.feed(said[at : at + size])
        if not isinstance(verdict, Undecided):
            return None if isinstance(verdict, Misfit) else prefix + verdict.text + said[at + size :]
    verdict = seam.end()
    return None if isinstance(verdict, Misfit) else prefix + verdict.text


@pytest.mark.parametrize("size", [1, 5, 1000])
@pytest.mark.parametrize(
    ("strategy", "prefix", "said", "added"),
    [
        pytest.param("prefill", PREFIX, " green plants.", " green plants.", id="plain"),
        pytest.param("prefill", PREFIX + " ", " green plants.", "green plants.", id="the space comes again"),
        pytest.param("prefill", "One.\n", "\n\ntwo", "\ntwo", id="half of a paragraph break"),
        pytest.param("prefill", PREFIX, PREFIX + " plants.", " plants.", id="echo of all"),
        pytest.param("prefill", PREFIX, " occurs in the leaves of plants.", " plants.", id="echo of the end"),
        pytest.param("prefill", "It was very", " very good.", " very good.", id="a short repeat is text"),
        pytest.param("prefill", "All done.", "", "", id="already whole"),
        pytest.param("prefill", "All done.", "All done.", "", id="already whole, and echoed"),
        pytest.param("prefill", PREFIX, " European oaks.", " European oaks.", id="a name comes next"),
        pytest.param("prefill", "Use SEL", "ECT here.", "ECT here.", id="a word in capitals goes on"),
        pytest.param("anchor", PREFIX, ANCHOR + " plants.", " plants.", id="anchor"),
        pytest.param("anchor", PREFIX + " ", f"\n{ANCHOR} plants.", "plants.", id="anchor and whitespace"),
        pytest.param("anchor", PREFIX, PREFIX + " plants.", " plants.", id="all in place of the anchor"),
        pytest.param("anchor", "1. Boil it.\n2", "1. Boil it.\n2. Peel it.", ". Peel it.", id="a list's number"),
        pytest.param("anchor", "It is tilted by 23", "It is tilted by 23.5°.", ".5°.", id="a decimal point"),
        pytest.param("anchor", "1. Wipe the desk.\n2. Use", "2. Use a tray.", " a tray.", id="the last line alone"),
        pytest.param("anchor", "```py\nx = 1\ny = x +", "x = 1\ny = x + 1", " 1", id="code without its fence"),
        pytest.param("anchor", "| a\\|b |\n| c |", "| a\\|b |\n| c |\n| d |", "\n| d |", id="an escaped pipe"),
        pytest.param("anchor", "All done.", "All done.", "", id="anchor of a whole reply"),
    ],
)
def test_a_continuation_joins(strategy, prefix, said, added, size):
    assert judged(strategy, prefix, said, size) == prefix + added


@pytest.mark.parametrize("size", [1, 5, 1000])
@pytest.mark.parametrize(
    ("strategy", "prefix", "said"),
    [
        pytest.param("prefill", PREFIX, "Photosynthesis is the way in which", id="starts over"),
        pytest.param("prefill", PREFIX, "Plants make sugar from light.", id="starts over in other words"),
        pytest.param("prefill", PREFIX + " oaks.", "Plants make sugar.", id="starts over after a full stop"),
        pytest.param("prefill", PREFIX + " oaks. ", " Sure! Photosynthesis is the way", id="after a courtesy"),
        pytest.param("prefill", TEXTS["chinese"][:22], "光合作用是绿色植物的一种本领。", id="starts over in Chinese"),
        pytest.param("anchor", PREFIX, " green plants.", id="no anchor"),
        pytest.param("anchor", PREFIX, "Photosynthesis is the way in which", id="anchor, starts over"),
        pytest.param("anchor", PREFIX, ANCHOR[:-3], id="half of the anchor"),
        pytest.param("anchor", "def f():\n    x = 1\n    return", "return x\nprint(x)", id="an indented line alone"),
        pytest.param("anchor", "| a |\n|---|\n| Mars", "| Mars |\n|---|", id="a table's last row alone"),
        pytest.param("anchor", "It was late. The", "The night was long.", id="a last word that any text begins with"),
        pytest.param("anchor", "It fades in autumn. Chlorophyll", "Chlorophyll is indeed", id="one word alone"),
        pytest.param("anchor", "It rises. Here is", "Here is the rest of my answer:", id="a comment that begins alike"),
        pytest.param("anchor", "| a | b |\n|---|", "| a | b |\n|---|\n| c | d |", id="a row that lacks a cell"),
        pytest.param("anchor", PREFIX, ANCHOR, id="only the anchor of an unfinished sentence"),
        pytest.param("anchor", "The steps are these:", "The steps are these:", id="only the anchor of a lead-in"),
        pytest.param("anchor", PREFIX, f"{ANCHOR}\n\n{PREFIX} plants.", id="the anchor, and then starts over"),
        pytest.param("anchor", PREFIX, f"{ANCHOR} {NOTE}", id="the note's words"),
        pytest.param("anchor", PREFIX, f"{ANCHOR}\n\nI apologize for the cut.", id="an apology"),
        pytest.param("anchor", PREFIX, f'{ANCHOR}" is where I stopped.', id="a closing quote and a comment"),
        pytest.param("prefill", "They are red, yellow and ", "\n\nRed, yellow and blue are", id="after a space"),
        pytest.param("prefill", "It happened in 1969", "The first Moon landing", id="after a number"),
        pytest.param("prefill", "For that you can use SQL", "Postgres is", id="after capitals"),
        pytest.param("prefill", "1. **Boil**", "Sure! To cook", id="after markup"),
        pytest.param("prefill", "1. Boil it.\n", "\nSure! To cook", id="a greeting"),
        pytest.param("anchor", PREFIX, f"{ANCHOR}.\n2. {ANCHOR}", id="the anchor, a full stop and the anchor"),
        pytest.param("anchor", PREFIX, f"{ANCHOR}.\n{NOTE}", id="the note's words after a full stop"),
        pytest.param("anchor", PREFIX + " ", f"{ANCHOR}ten", id="a whole word grows"),
        pytest.param("anchor", PREFIX, f"Sure! {ANCHOR} plants.", id="words before the anchor"),
        pytest.param("anchor", f"Hello. {PREFIX} oaks. It is slow work", f"It is slow work.\n{PREFIX}", id="a repeat"),
        pytest.param("anchor", PREFIX, f"{ANCHOR}. Then it is night.", id="a full stop on the anchor"),
        pytest.param("anchor", "| a |\n| b |\n", "| a |\n| b |", id="only the anchor, though a line had begun"),
        pytest.param("anchor", PREFIX, "", id="nothing"),
    ],
)
def test_a_second_answer_is_not_spliced_on(strategy, prefix, said, size):
    assert judged(strategy, prefix, said, size) is None


@pytest.mark.parametrize("closing", [".", "\nA leaf is green.", ""])
def test_a_model_that_only_quotes_the_note_is_not_joined(closing):
    quoted = anchor_note(ANCHOR).partition("\n")[2]
    assert judged("anchor", PREFIX, quoted + closing, 1) is None


def test_a_good_join_is_not_held_back():
    assert Seam(PREFIX).feed(" green") == Joined(" green")


@pytest.mark.parametrize("size", [1, 1000])
@pytest.mark.parametrize("kind", TEXTS)
def test_a_model_that_follows_the_note_joins_at_every_character(kind, size):
    text = TEXTS[kind]
    for cut in range(1, len(text) + 1):
        rig = Rig(continuation="anchor")
        rig.send()
        rig.say(text[:cut])
        rig.crash()
        while not rig.outcome:
            attempt = rig.attempt
            said = text[attempt.prefix.rindex(attempt.anchor) :]
            for at in range(0, len(said), size):
                rig.tell(e.Produced, attempt.attempt, [said[at : at + size]])
            rig.tell(e.Finished, attempt.attempt)
        assert (rig.text, rig.turn.reply.revision) == (text, 0), text[:cut]
        # A full stop or an end just at the cut is believed only from a model that was not told where the cut is.
        assert rig.turn.attempts == 2 or (rig.turn.attempts == 3 and text[cut : cut + 1] in ".。"), text[:cut]
