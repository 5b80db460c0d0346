"""What a producer saves for its later attempts, and its signs of life."""

import json

import pytest
import trio

from perdure.adapters import Agent, Budget


@pytest.mark.parametrize(("ends_step", "text"), [(True, "One. Two."), (False, "Two.")])
async def test_a_later_attempt_gets_what_was_saved_and_a_finished_step_stands(ends_step, text):
    async def produce(turn):
        if not turn.saved:
            yield "One. "
            await turn.save({"secret": 1}, ends_step=ends_step)
            yield "A false start"
            raise OSError
        assert list(turn.saved) == [{"secret": 1}]
        yield "Two."

    result = await Agent("a", producer=produce, budget=Budget(backoff=0.01)).generate("Hi")
    assert result.text == text
    assert "secret" not in json.dumps(result.message)


async def test_a_save_before_anything_new_is_shown_does_not_keep_the_cut_text():
    async def produce(turn):
        if turn.attempt == 1:
            yield "A false start"
            raise OSError
        await turn.save(turn.attempt)
        if turn.attempt == 2:
            raise OSError
        yield "Whole."

    assert (await Agent("a", producer=produce, budget=Budget(backoff=0.01)).generate("Hi")).text == "Whole."


async def test_a_producer_that_keeps_alive_outlasts_the_stall_timeout(autojump_clock):
    async def produce(turn):
        for _ in range(30):
            turn.keep_alive()
            await trio.sleep(turn.stall_timeout / 20)
        yield f"Attempt {turn.attempt}."

    assert (await Agent("a", producer=produce, stall_timeout=1).generate("Hi")).text == "Attempt 1."


async def test_the_usage_in_a_pi_producers_messages_adds_up():
    message = {"role": "assistant", "content": [{"type": "text", "text": "Hi"}], "stopReason": "stop"}

    async def produce(turn):
        for _ in range(2):
            yield {"type": "message_start", "message": message | {"content": []}}
            yield {"type": "message_end", "message": message | {"usage": {"input": 3, "output": 4}}}

    usage = (await Agent("a", producer=produce, vocabulary="pi").generate("Hi")).usage
    assert (usage["input_tokens"], usage["output_tokens"]) == (6, 8)
