import pytest

from perdure.core import commands as c
from perdure.core import inputs as i
from perdure.core.model import Finish, Reasoning, ReasoningEnd, TextEnd, ToolInput
from perdure.core.request import NOTE
from perdure.core.state.records import Call
from perdure.core.turn.from_model import whole_call
from tests.core.rig import VOCABULARIES, Rig


@pytest.fixture(params=VOCABULARIES)
def codec(request):
    return request.param


def cut(text, **policy):
    rig = Rig(**policy)
    rig.send()
    rig.say(text)
    rig.crash()
    return rig


@pytest.mark.parametrize("source", ["model", "producer"])
@pytest.mark.parametrize("continuation", ["prefill", "anchor", "restart"])
def test_a_retry_that_repeats_itself_is_shown_once(codec, source, continuation):
    rig = cut("Alpha beta ", codec=codec, source=source, continuation=continuation)
    rig.finish("Alpha beta ", "gamma.")
    assert [part["text"] for part in rig.parts] == ["Alpha beta gamma."]


def test_a_misfit_is_replaced_and_costs_no_budget(codec):
    rig = cut("The first answer was", codec=codec, continuation="prefill")
    rig.say("Another answer")
    assert (rig.text, rig.attempt.strategy, rig.turn.spent.interruptions) == ("The first answer was", None, 1)
    rig.finish("A third answer.")
    rig.crash()
    assert rig.text == "A third answer."


def test_what_the_user_read_stays_until_there_is_something_in_its_place(codec):
    rig = cut("The first answer was", codec=codec, continuation="restart")
    rig.say()
    rig.fail("permanent")
    assert (rig.outcome, rig.text) == ("failed", "The first answer was")


def test_a_prefix_that_was_the_whole_reply_completes(codec):
    rig = cut("All done.", codec=codec, continuation="prefill")
    rig.finish()
    assert (rig.outcome, rig.parts[0]["text"], rig.parts[0]["state"]) == ("completed", "All done.", "done")


def test_a_continuation_may_go_straight_to_a_call(codec):
    rig = cut("Let me look.", codec=codec, continuation="prefill")
    rig.plan("look")
    rig.report("look", output=1)
    rig.finish("Found.")
    assert [part.get("text") or part["output"] for part in rig.parts] == ["Let me look.", 1, "Found."]


def test_fresh_reasoning_does_not_land_in_mid_sentence(codec):
    rig = cut("The answer is", codec=codec, continuation="anchor")
    rig.finish(Reasoning("Where was I?"), ReasoningEnd(), "The answer is", " seven.")
    assert [part["text"] for part in rig.parts] == ["The answer is seven."]


@pytest.mark.parametrize("source", ["model", "producer"])
@pytest.mark.parametrize(
    ("deltas", "stored"),
    [
        (["a\ud83d", "\ude00b"], "a😀b"),
        (["a\ud83d", "b"], "a\ufffdb"),
        (["\ude00", "b"], "\ufffdb"),
        (["a\0", "b\u2028\n"], "a\0b\u2028\n"),
    ],
    ids=["a split pair", "a lone first half", "a lone second half", "NUL"],
)
def test_awkward_characters_reach_the_store_and_come_back(codec, source, deltas, stored):
    rig = Rig(source, codec=codec)
    rig.send()
    for delta in deltas:
        rig.say(delta)
    rig.finish()
    rig.crash()
    assert rig.text == stored


def test_a_pair_split_across_a_calls_arguments_is_rejoined(codec):
    rig = Rig(codec=codec)
    rig.send()
    rig.say(ToolInput(0, "c", "look", '{"q": "\ud83d'))
    rig.say(ToolInput(0, "c", "look", '\ude00"}'))
    rig.plan(Call("c", "look", '{"q": "\ud83d\ude00"}'))
    assert (rig.parts[0]["input"], rig.all(c.RunTool)[0].call.arguments) == ({"q": "😀"}, '{"q": "😀"}')


def test_reused_and_empty_call_ids_each_keep_their_own_result(codec):
    rig = Rig(codec=codec)
    for turn in ("first", "second"):
        rig.send(turn)
        rig.plan(Call("same", "a", "{}"), Call("same", "b", "{}"), Call("", "c", "{}"))
        for name in "cba":
            rig.report(name, output=f"{turn} {name}")
        rig.finish("Done.")
    calls = [part for message in rig.core.state.history() for part in message["parts"] if "toolCallId" in part]
    assert [part["output"] for part in calls] == [f"{turn} {name}" for turn in ("first", "second") for name in "abc"]
    assert len({part["toolCallId"] for part in calls}) == 6
    assert len({run.idempotency_key for run in rig.all(c.RunTool)}) == 6


def shown_call(rig, id, input, output):
    codec = rig.policy.codec
    return [*whole_call(codec, id, "look", input, "m"), *codec.output(id, "look", output)]


def test_a_producer_that_repeats_a_finished_call_does_not_reopen_it(codec):
    rig = Rig("producer", codec=codec)
    rig.send()
    rig.say("Looking. ", *shown_call(rig, "c", {"q": 1}, "one"), "It is")
    rig.crash()
    for item in ["Looking. ", *shown_call(rig, "c", {"q": 1}, "one")]:
        rig.say(item)
        assert [part["state"] for part in rig.parts if "toolCallId" in part] == ["output-available"]
    rig.finish("It is one.")
    assert [part.get("text") or part["output"] for part in rig.parts] == ["Looking. ", "one", "It is one."]


@pytest.mark.parametrize("crash", [False, True])
def test_a_producer_that_reuses_an_id_for_a_new_call_keeps_both(codec, crash):
    rig = Rig("producer", codec=codec)
    rig.send()
    rig.say(*shown_call(rig, "c", {"q": 1}, "one"))
    if crash:
        rig.crash()
    rig.finish(*shown_call(rig, "c", {"q": 2}, "two"))
    assert [(part["input"], part["output"]) for part in rig.parts] == [({"q": 1}, "one"), ({"q": 2}, "two")]


def test_a_stop_keeps_the_words_that_were_shown(codec):
    rig = Rig(codec=codec)
    rig.send()
    rig.say("thirty words ")
    rig.ask(i.Stop)
    rig.say("and one more")
    rig.send("Go on")
    assert rig.history == ["Hello", "thirty words ", "Go on"]
    assert rig.core.state.history()[1]["metadata"] == {"outcome": "stopped"}
    assert b"thirty words" in rig.attempt.history[1]


def test_the_bytes_written_for_a_chunk_do_not_depend_on_the_chat_or_the_reply():
    def written(messages, tokens):
        rig = Rig()
        rig.ask(i.Import, [{"id": f"m{n}", "role": "user", "parts": []} for n in range(messages)])
        rig.send()
        rig.say("word " * tokens)
        rig.say("next ")
        return len(rig.rows[-1].body)

    assert written(1000, 2000) <= written(1, 1) + 10


def test_a_retry_that_gives_nothing_leaves_what_was_read(codec):
    rig = Rig("producer", codec=codec)
    rig.send()
    rig.say("The first half")
    rig.crash()
    rig.finish()
    assert (rig.text, rig.outcome) == ("The first half", "failed")


def test_progress_reports_are_no_replacement():
    rig = Rig("producer")
    rig.send()
    rig.say("The first half")
    rig.crash()
    rig.say(*[{"type": "data-status", "data": n, "transient": True} for n in range(100)])
    rig.fail("permanent")
    assert (rig.text, rig.outcome) == ("The first half", "failed")


def test_a_producers_finish_reason_is_kept_and_an_error_is_recovered():
    rig = Rig("producer")
    rig.send()
    rig.say("One", {"type": "finish", "finishReason": "error"})
    assert rig.turn.interruption.cause == "error"
    rig.wait(1)
    rig.finish("Two", {"type": "finish", "finishReason": "length"})
    assert (rig.text, rig.turn.run.ending.reason) == ("Two", "length")


def test_a_join_that_goes_on_to_quote_the_note_is_replaced(codec):
    rig = cut("The keeper climbed the stairs and found the", codec=codec, continuation="anchor")
    rig.say(rig.attempt.anchor, " lamp cold. " + NOTE[:5])
    assert "lamp" in rig.text
    rig.say(NOTE[5:])
    rig.finish("Another answer.")
    assert rig.text == "Another answer."


@pytest.mark.parametrize("between", [" ", "\n", "\n\n"])
@pytest.mark.parametrize(
    ("rest", "again"),
    [(" name.", " name."), (" name to the one that you use.", " name to the one in your schema.")],
    ids=["a short one", "a long one in other words"],
)
def test_a_join_that_begins_the_cut_sentence_again_is_replaced(between, rest, again):
    rig = cut("That is the query. Change the table's", continuation="anchor")
    rig.say(rig.attempt.anchor, rest + between)
    assert rest in rig.text
    rig.say("Change the table's" + again)
    rig.finish("Another answer.")
    assert rig.text == "Another answer."


def test_a_producer_must_repeat_the_whole_anchor():
    rig = cut("Like this:\n```py\nx = 1\ny = x +", continuation="anchor", source="producer")
    rig.say("y = x + 1")
    assert (rig.text, rig.turn.attempts) == ("Like this:\n```py\nx = 1\ny = x +", 3)


STANDS = "It was late. The keeper climbed the stairs."
UNFINISHED = " At the top he found the"


def after_a_misfit(times=2, **policy):
    """The first try closes the sentence that it was told to repeat, and the others begin somewhere else."""
    rig = cut(STANDS + UNFINISHED, continuation="anchor", **policy)
    rig.say(rig.attempt.anchor + ". Then")
    for _ in range(times - 1):
        rig.say("Once upon a time")
    return rig


@pytest.mark.parametrize("source", ["model", "producer"])
def test_a_model_that_does_not_repeat_the_anchor_gets_a_wider_one_at_the_same_cut(codec, source):
    rig = cut(STANDS + UNFINISHED, continuation="anchor", codec=codec, source=source)
    rig.say("Once upon a time")
    assert rig.attempt.anchor == STANDS + UNFINISHED
    rig.finish(rig.attempt.anchor, " lamp.")
    assert (rig.text, rig.turn.reply.revision) == (STANDS + UNFINISHED + " lamp.", 0)


def test_no_anchor_is_asked_for_twice():
    rig = cut(STANDS + UNFINISHED, continuation="anchor")
    anchors = []
    while rig.attempt.anchor:
        anchors.append(rig.attempt.anchor)
        rig.say("Once upon a time")
    assert anchors == [UNFINISHED.strip(), STANDS + UNFINISHED, STANDS + " At the top he found", STANDS[13:]]

    rig = cut("It was late, and the", continuation="anchor")
    rig.say("Once upon a time")
    assert rig.attempt.anchor == "It was late, and"


@pytest.mark.parametrize("source", ["model", "producer"])
@pytest.mark.parametrize(("times", "said"), [(1, STANDS + UNFINISHED), (2, STANDS[13:] + UNFINISHED)])
def test_a_later_try_that_writes_the_shown_text_again_withdraws_nothing(codec, source, times, said):
    rig = after_a_misfit(times, codec=codec, source=source)
    for character in said:
        rig.say(character)
    rig.finish(" lamp.")
    assert rig.turn.reply.revision == 0
    rig.crash()
    assert [part["text"] for part in rig.parts] == [STANDS + UNFINISHED + " lamp."]


def test_the_second_try_has_a_wider_anchor_and_may_replace_only_the_last_word(codec):
    rig = after_a_misfit(1, codec=codec)
    assert rig.attempt.anchor == STANDS + " At the top he found"
    rig.finish(rig.attempt.anchor, " nothing.")
    assert rig.text == STANDS + " At the top he found nothing."


def test_a_later_try_that_stops_at_the_cut_is_no_join():
    rig = after_a_misfit(1)
    rig.finish(STANDS + UNFINISHED)
    assert (rig.outcome, rig.attempt.prefix) == (None, STANDS)


@pytest.mark.parametrize("source", ["model", "producer"])
def test_a_sentence_that_does_not_join_is_replaced_alone(codec, source):
    rig = after_a_misfit(codec=codec, source=source)
    assert (rig.attempt.prefix, rig.attempt.partial.text) == (STANDS, STANDS)
    rig.say("The keeper climbed the stairs.")
    assert rig.text == STANDS + UNFINISHED
    rig.finish(" The lamp was cold.")
    assert rig.turn.spent.interruptions == 1
    rig.crash()
    assert [part["text"] for part in rig.parts] == [STANDS + " The lamp was cold."]


@pytest.mark.parametrize("adds_nothing", [False, True])
def test_a_third_misfit_replaces_the_step(codec, adds_nothing):
    rig = after_a_misfit(codec=codec)
    if adds_nothing:
        rig.finish(rig.attempt.anchor)
    else:
        rig.say("Once upon a time")
    assert (rig.text, rig.attempt.strategy) == (STANDS + UNFINISHED, None)
    rig.finish("Another answer.")
    assert (rig.text, rig.turn.attempts) == ("Another answer.", 5)


def test_a_sentence_stays_if_its_replacement_never_comes(codec):
    rig = after_a_misfit(codec=codec)
    rig.fail("permanent")
    assert (rig.outcome, rig.text) == ("failed", STANDS + UNFINISHED)


def test_a_crash_while_a_sentence_is_being_replaced_loses_nothing(codec):
    rig = after_a_misfit(codec=codec)
    rig.say("The keeper climbed")
    rig.crash()
    rig.finish(rig.attempt.anchor, " lamp cold.")
    assert rig.text == STANDS + UNFINISHED + " lamp cold."


def test_a_sentence_is_replaced_after_a_settled_call_which_stays(codec):
    rig = Rig(codec=codec, continuation="anchor")
    rig.send()
    rig.say("Let me look.")
    rig.plan("look")
    rig.report("look", output=1)
    rig.say(STANDS + UNFINISHED)
    rig.crash()
    for _ in range(3):
        rig.say("Once upon a time")
    rig.finish(rig.attempt.anchor, " It was cold.")
    assert [part.get("text") or part["output"] for part in rig.parts] == ["Let me look.", 1, STANDS + " It was cold."]


def test_a_sentence_cannot_be_cut_out_of_a_delta_that_has_metadata():
    rig = Rig("producer", continuation="anchor")
    rig.send()
    rig.say({"type": "text-delta", "id": "t", "delta": STANDS + UNFINISHED, "providerMetadata": {"a": {"b": 1}}})
    rig.crash()
    rig.say(rig.attempt.anchor + ". Then")
    rig.finish("Another answer.")
    assert rig.text == "Another answer."


def test_a_prefill_that_does_not_join_keeps_no_sentence():
    rig = cut(STANDS + UNFINISHED, continuation="prefill")
    rig.say("Once upon a time")
    assert (rig.attempt.strategy, rig.attempt.partial.text) == (None, "")


def test_a_provider_that_refuses_the_note_is_not_sent_another():
    rig = cut(STANDS + UNFINISHED, continuation="anchor")
    rig.fail("misfit")
    assert (rig.attempt.strategy, rig.attempt.partial.text) == (None, "")


@pytest.mark.parametrize(
    ("between", "replaced"), [("", True), ("It stood on a rock. " * 12, False)], ids=["soon", "late"]
)
def test_a_join_that_finishes_the_sentence_and_starts_over_is_replaced(between, replaced):
    rig = cut(STANDS + UNFINISHED, continuation="anchor")
    rig.say(rig.attempt.anchor, " lamp. ")
    rig.say(between + STANDS[:20])
    rig.say(STANDS[20:])
    assert (rig.attempt.strategy is None) == replaced


def test_a_join_that_starts_over_below_the_title_is_replaced():
    rig = cut("Subject: Thanks\n\nDear Ms Lovelace,\n\nI hope this finds you", continuation="anchor")
    rig.say(rig.attempt.anchor, " well.")
    rig.say("\n\nDear Ms Lovelace,\n\n")
    assert rig.attempt.strategy is None


QUERY = "```sql\nSELECT name FROM customers\nWHERE id NOT IN (SELECT customer FROM orders);\n```\n\n"
FACT = "It was invented by Baron Karl von Drais in 1817, in Mannheim.\n\n"


@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize(
    ("shown", "added", "replaced"),
    [
        pytest.param(QUERY, QUERY, True, id="a query"),
        pytest.param(FACT, FACT, True, id="a sentence"),
        pytest.param(QUERY, QUERY.replace("NOT ", ""), False, id="a like query"),
        pytest.param(f"{FACT}So they say.\n\n{FACT}", FACT, False, id="a refrain"),
    ],
)
def test_a_join_that_soon_repeats_a_long_stretch_is_replaced(shown, added, replaced, size):
    rig = cut(f"Here is the answer that you asked me for.\n\n{shown}That should be", continuation="anchor")
    rig.say(rig.attempt.anchor, " all.\n\n")
    for at in range(0, len(added), size):
        if rig.attempt.strategy:
            rig.say(added[at : at + size])
    assert (rig.attempt.strategy is None) == replaced


CODE = "Run this:\n\n```sh\nfor file in *; do\n    echo $file"


@pytest.mark.parametrize("ending", [[], [TextEnd()]], ids=["open part", "closed part"])
def test_a_join_that_forgets_to_close_its_code_block_is_continued_once_more(codec, ending):
    rig = cut(CODE, codec=codec, continuation="anchor")
    rig.finish(rig.attempt.anchor, "\ndone", *ending, Finish())
    rig.finish(rig.attempt.anchor, "\ndone\n```", Finish())
    rig.crash()
    assert [part["text"] for part in rig.parts] == [CODE + "\ndone\n```"]


def test_a_code_block_that_the_token_limit_cut_stays_as_it_is():
    rig = cut(CODE, continuation="anchor")
    rig.finish(rig.attempt.anchor, "\ndone", Finish("length"))
    assert (rig.outcome, rig.text) == ("completed", CODE + "\ndone")


def test_a_model_that_never_closes_its_code_block_is_not_asked_for_ever():
    rig = cut(CODE, continuation="anchor")
    while rig.attempt.strategy:
        rig.finish(CODE[CODE.rindex(rig.attempt.anchor[:9]) :], "\ndone", Finish())
    assert rig.turn.attempts == 5
