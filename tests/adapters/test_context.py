"""However long the history, the next message is answered, and the stored history stays whole."""

import itertools
import json

import anyio
import pytest

from perdure.adapters import Agent, StepSettings, tool
from perdure.adapters.models import Finish, ModelError, ScriptedModel
from perdure.core.context.view import LEFT_OUT
from perdure.core.prompt import text_of
from perdure.core.turn import fitting
from perdure.core.wire.checks import text_message
from tests.adapters.picky import Picky, facts, is_summary
from tests.adapters.scenes import chatting, doomed, eventually, results, store_in

WINDOW = 6000


def fact(number):
    return f"Remember F{number}. " + "Please do. " * 20


async def tell(chat, numbers):
    told = [await chat.result(await chat.send(fact(number))) for number in numbers]
    assert {result.outcome for result in told} == {"completed"}
    return told


def all_facts(count):
    return [f"F{number}" for number in range(count)]


@pytest.mark.parametrize("names_window", [False, True])
async def test_a_long_chat_goes_on_with_no_setting_and_every_fact_reaches_the_model(names_window):
    model = Picky(WINDOW, names_window=names_window)
    async with chatting(Agent("test", model=model, instructions="Be brief.")) as chat:
        told = await tell(chat, range(80))
        stored = await chat.messages()
    assert [text_of(message) for message in stored[::2]] == [fact(number) for number in range(80)]
    assert facts(model.taken[-1].messages) == all_facts(80)
    assert model.taken[-1].instructions == "Be brief."
    assert all(fact(number - 1) in json.dumps(request.messages) for number, request in answered(model)[1:])
    assert 3 < len(model.summaries) < 30
    refusals = len(model.seen) - len(model.taken)
    assert refusals == 1 if names_window else refusals > 3
    recorded = [request for result in told for request in result.requests]
    assert len(recorded) == len(model.seen)
    assert sum(result.usage["output_tokens"] for result in told) == 10 * len(model.taken)


def answered(model):
    return list(enumerate(request for request in model.taken if not is_summary(request)))


async def test_with_a_context_window_no_request_is_refused():
    model = Picky(WINDOW)
    async with chatting(Agent("test", model=model, context_window=WINDOW // 4)) as chat:
        await tell(chat, range(60))
    assert model.seen == model.taken
    assert facts(model.taken[-1].messages) == all_facts(60)


@pytest.mark.parametrize("calls", [1, 8])
async def test_oversized_results_are_stored_whole_and_visibly_shortened_between_steps(calls):
    pages = []

    @tool
    def fetch(page: int) -> str:
        pages.append(page)
        return f"F{100 + page} " + "x" * 700_000

    model = Picky(40_000)
    async with chatting(Agent("test", model=model, tools=[fetch])) as chat:
        await tell(chat, range(3))
        model.calls = calls
        [result] = await tell(chat, [3])
        assert pages == list(range(calls))
        assert [len(output) for output in results(result.message)] == [700_005] * calls
        assert model.last.count("shortened to fit") == calls
        assert facts(model.taken[-1].messages) == [*all_facts(4), *(f"F{100 + page}" for page in pages)]

        model.calls = 0
        [later] = await tell(chat, [4])
        assert [request.outcome for request in later.requests] == ["completed"]


async def test_a_summary_is_made_once_and_outlives_restarts_and_checkpoints(store_url):
    model = Picky(WINDOW)
    for start in range(0, 70, 5):
        async with chatting(Agent("test", model=model), store_url) as chat:
            await tell(chat, range(start, start + 5))
    folded = [name for request in model.summaries for name in facts(text_of(request.messages[0]).split("The conv")[1])]
    assert len(folded) == len(set(folded)) > 50
    assert facts(model.taken[-1].messages) == all_facts(70)


async def test_a_kill_while_summarising_costs_only_that_request(tmp_path):
    asked = []

    async def stuck(request):
        asked.append(request)
        await anyio.sleep_forever()

    model = Picky(WINDOW)
    history = [text_message(f"m{number}", fact(number)) for number in range(30)]
    async with doomed(Agent("test", model=model, summariser=stuck), store_in(tmp_path)) as chat:
        await chat.import_messages(history)
        await chat.send(fact(30))
        await eventually(lambda: asked)
    async with chatting(Agent("test", model=model), store_in(tmp_path)) as chat:
        result = await chat.result()
    assert [request.outcome for request in result.requests][:2] == ["refused", "cut"]
    assert facts(model.taken[-1].messages) == all_facts(31)


async def test_a_branch_gets_no_summary_of_messages_that_it_does_not_have():
    model = Picky(WINDOW)
    async with chatting(Agent("test", model=model)) as chat:
        await tell(chat, range(40))
        edited = (await chat.messages())[20]
        await chat.result(await chat.send(text_message(edited["id"], fact(99))))
    assert facts(model.taken[-1].messages) == [*all_facts(10), "F99"]


async def test_the_summarys_own_requests_fit_and_instructions_in_the_history_stay():
    model = Picky(WINDOW)
    system = {"role": "system", "parts": [{"type": "text", "text": "Speak French."}]}
    async with chatting(Agent("test", model=model)) as chat:
        await chat.import_messages([system, *(text_message(f"m{number}", fact(number)) for number in range(50))])
        await tell(chat, [50])
    assert len(model.summaries) > 1
    assert facts(model.taken[-1].messages) == all_facts(51)
    assert model.taken[-1].messages[0]["parts"] == system["parts"]


async def test_a_history_too_vast_to_summarise_keeps_its_end_and_says_so():
    model = Picky(WINDOW)
    async with chatting(Agent("test", model=model)) as chat:
        await chat.import_messages([text_message(f"m{number}", fact(number)) for number in range(3000)])
        await tell(chat, [3000])
    assert len(model.seen) < 30
    assert LEFT_OUT in model.last
    assert facts(model.taken[-1].messages)[-20:] == all_facts(3001)[-20:]


@pytest.mark.parametrize("why", ["off", "refused", "raises", "empty", "filtered"])
async def test_with_no_summary_the_oldest_turns_are_left_out_and_the_model_is_told(why, monkeypatch):
    def raises(request):
        raise OSError

    model = Picky(WINDOW)
    model.summary_error = ModelError("No.", refusal="content")
    summariser = {
        "off": False,
        "refused": True,
        "raises": raises,
        "empty": lambda request: " ",
        "filtered": ScriptedModel([["I cannot help with that.", Finish("content-filter")]]),
    }[why]
    monkeypatch.setattr(fitting, "SUMMARY_BACKOFF", 0.001)
    async with chatting(Agent("test", model=model, summariser=summariser)) as chat:
        await tell(chat, range(14))
    assert LEFT_OUT in model.last
    assert facts(model.taken[-1].messages)[-2:] == ["F12", "F13"]
    assert "F0" not in facts(model.taken[-1].messages)


async def test_the_summariser_can_be_another_model_or_a_function():
    for summariser in (Picky(), lambda request: " ".join(facts([request.summary, request.text]))):
        model = Picky(WINDOW)
        async with chatting(Agent("test", model=model, summariser=summariser)) as chat:
            await tell(chat, range(30))
        assert model.summaries == []
        assert facts(model.taken[-1].messages) == all_facts(30)


async def test_a_message_that_cannot_fit_fails_its_turn_and_costs_no_context():
    model = Picky(WINDOW)
    async with chatting(Agent("test", model=model)) as chat:
        await tell(chat, range(4))
        result = await chat.result(await chat.send("Read this: " + "word " * 5000))
        assert result.outcome == "failed"
        assert "does not fit even without the history" in result.error
        await tell(chat, [4])
    assert all(fact(number) in model.last for number in range(5))


@pytest.mark.parametrize("calls", [0, 2])
async def test_a_message_that_fills_the_window_crowds_out_the_history_for_its_own_turn_only(calls):
    @tool
    def fetch(page: int) -> str:
        return "A page."

    model = Picky()
    async with chatting(Agent("test", model=model, tools=[fetch], context_window=8000)) as chat:
        await tell(chat, range(20))
        model.calls = calls
        pasted = await chat.result(await chat.send("Read this: " + "word " * 5200))
        assert pasted.outcome == "completed"
        assert LEFT_OUT in model.last
        model.calls = 0
        await tell(chat, [20])
    assert facts(model.taken[-1].messages) == all_facts(21)


def routed(own, other, numbers):
    """An agent that gives the turns with these facts to another model."""
    texts = [fact(number) for number in numbers]
    return Agent(
        "test", model=own, prepare_step=lambda step: StepSettings(model=other if step.turn.text in texts else own)
    )


@pytest.mark.parametrize("small_is_own", [False, True])
async def test_what_a_small_model_cannot_take_is_not_kept_from_a_large_one(small_is_own, tmp_path):
    large, small = Picky(name="large"), Picky(WINDOW, name="small")
    agent = routed(small, large, [*range(30), 31]) if small_is_own else routed(large, small, [30, 32])
    async with chatting(agent, store_in(tmp_path)) as chat:
        await tell(chat, range(31))
    assert fact(0) not in small.last
    async with chatting(agent, store_in(tmp_path)) as chat:
        later = await tell(chat, [31, 32])
    assert all(fact(number) in large.last for number in range(32))
    assert facts(small.taken[-1].messages) == all_facts(33)
    assert [[request.model for request in result.requests] for result in later] == [["large"], ["small"]]


async def test_a_window_is_learned_for_a_model_that_is_not_the_agents_own():
    large, small = Picky(name="large"), Picky(WINDOW, names_window=True, name="small")
    async with chatting(routed(large, small, range(0, 60, 2))) as chat:
        await tell(chat, range(60))
    assert len(small.seen) - len(small.taken) == 1
    assert facts(small.taken[-1].messages) == all_facts(59)
    assert all(fact(number) in large.last for number in range(60))


async def test_a_model_that_comes_late_to_a_vast_history_starts_from_anothers_summary():
    first, second = Picky(WINDOW, name="first"), Picky(WINDOW, name="second")
    async with chatting(routed(first, second, [100])) as chat:
        await tell(chat, range(101))
    assert facts(second.taken[-1].messages) == all_facts(101)


async def test_a_hook_that_changes_its_mind_at_every_request_still_gets_an_answer():
    models = [Picky(WINDOW, name="first"), Picky(WINDOW // 2, name="second")]
    choices = itertools.cycle(models)
    agent = Agent("test", model=models[0], prepare_step=lambda step: StepSettings(model=next(choices)))
    async with chatting(agent) as chat:
        told = await tell(chat, range(16))
    assert sum(len(result.requests) for result in told) == sum(len(model.seen) for model in models)


async def test_a_producer_is_given_the_same_view():
    model = Picky(WINDOW)
    lengths = []

    async def produce(turn):
        if len(json.dumps(turn.model_messages)) > WINDOW:
            raise ModelError("Too long.", refusal="too-long")
        lengths.append(len(turn.messages))
        yield " ".join(facts(turn.model_messages))

    async with chatting(Agent("test", producer=produce, summariser=model)) as chat:
        told = await tell(chat, range(30))
    assert told[-1].text.split() == all_facts(30)
    assert lengths[-1] == 59
    assert model.summaries
