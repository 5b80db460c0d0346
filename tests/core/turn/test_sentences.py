import pytest

from perdure.core.turn.sentences import (
    BLOCK_CHARS,
    SENTENCE_CHARS,
    anchor_of,
    wide_anchor_of,
    without_last_sentence,
    without_last_word,
)


@pytest.mark.parametrize(
    ("prefix", "anchor"),
    [
        pytest.param("The lamp was cold. Anna had gone to the ", "Anna had gone to the", id="an unfinished sentence"),
        pytest.param("The lamp was cold. Anna had gone.\n\n", "Anna had gone.", id="a finished one"),
        pytest.param("\nThe lamp was", "The lamp was", id="the first one"),
        pytest.param("It was late. The lamp was cold. An", "The lamp was cold. An", id="too short alone"),
        pytest.param('She said "Go." Then the door was', "Then the door was", id="after a quotation"),
        pytest.param("Steps:\n1. Boil it.\n2. Peel the egg and", "2. Peel the egg and", id="a list item"),
        pytest.param("It is late. Buy food, e.g. eggs and some", "Buy food, e.g. eggs and some", id="an abbreviation"),
        pytest.param("See:\n\n| a |\n|---|\n| Mars is red", "| a |\n|---|\n| Mars is red", id="a table"),
        pytest.param("See:\n```py\nx = 1\nprint(x, x, x", "```py\nx = 1\nprint(x, x, x", id="a code block"),
        pytest.param("See:\n```\nx = 1\n```\nThat sets it to", "That sets it to", id="after a code block"),
        pytest.param("Buy:\n- Food\n  - eggs\n  - some bread", "- Food\n  - eggs\n  - some bread", id="indented"),
        pytest.param("光合作用是一个过程。它把水和二氧化碳变成糖，并且", "它把水和二氧化碳变成糖，并且", id="Chinese"),
    ],
)
def test_the_anchor_is_the_last_sentence_or_line(prefix, anchor):
    assert anchor_of(prefix) == anchor


@pytest.mark.parametrize("filler", ["{} ", "{},"], ids=["words", "no spaces"])
def test_an_endless_sentence_is_not_repeated_whole(filler):
    prefix = "".join(map(filler.format, range(10_000))).strip()
    assert prefix.endswith(anchor_of(prefix))
    assert len(anchor_of(prefix)) < SENTENCE_CHARS


def test_a_long_code_block_is_repeated_from_its_last_line_with_no_indentation():
    functions = [f"def f{number}():\n    x = {number}\n\n    return x + x + x" for number in range(500)]
    assert anchor_of("```python\n" + "\n".join(functions)) == functions[-1]


def test_a_long_table_is_repeated_from_its_last_row():
    rows = [f"| Row {number} | of the table |" for number in range(500)]
    assert anchor_of("\n".join(rows)) == rows[-1]


def test_a_repeated_line_takes_in_what_tells_it_apart():
    prefix = "An introduction.\n" + "It goes on and on.\n" * 50_000
    assert prefix.count(anchor_of(prefix)) == 1


@pytest.mark.parametrize(
    ("prefix", "standing"),
    [("One. Two. Th", "One. Two."), ("a = 1\n    b = ", "a = 1"), ("One. Two.\n", "One."), ("One and", ""), ("", "")],
)
def test_what_stands_without_the_last_sentence(prefix, standing):
    assert without_last_sentence(prefix) == standing


@pytest.mark.parametrize(
    ("prefix", "standing"),
    [("It costs $1.05 ", "It costs"), ("| a |\n|", "| a |"), ("放出氧气", "放出氧"), ("One", ""), ("", "")],
)
def test_what_stands_without_the_last_word(prefix, standing):
    assert without_last_word(prefix) == standing


def test_a_wide_anchor_is_all_of_a_short_text_and_whole_paragraphs_of_a_long_one():
    assert wide_anchor_of("See:\n\n| a |\n| b ") == "See:\n\n| a |\n| b"
    code = "```\n" + "".join(f"x = {number}\n\n" for number in range(500)) + "```\n\n"
    prose = "\n\n".join(f"Paragraph {number}. It goes on." for number in range(500))
    assert wide_anchor_of(code + "That sets it. So it is") == "That sets it. So it is"
    assert wide_anchor_of(prose).startswith("Paragraph")
    assert BLOCK_CHARS - 30 < len(wide_anchor_of(prose)) <= BLOCK_CHARS
