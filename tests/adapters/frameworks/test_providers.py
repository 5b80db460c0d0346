"""Each framework's own client for each provider, against strict fakes of their APIs."""

from itertools import product

import pytest

from perdure.adapters.models import Call, Cut, Finish, Reasoning
from tests.adapters.frameworks.clients import Anthropic, Responses, langgraph, openai_agents, pydantic_ai
from tests.adapters.frameworks.scripted import ask, calls_of, on_asyncio, running
from tests.support.providers import Drop, FakeChat, Status

pytestmark = pytest.mark.parametrize(
    ("make", "provider"),
    [*product([pydantic_ai, langgraph], [FakeChat, Responses, Anthropic]), (openai_agents, Responses)],
)


def charge(cents: int = 100) -> str:
    """Charge a card."""
    return f"charged {cents}"


@pytest.mark.parametrize("fault", [Drop(), Cut()])
@on_asyncio
async def test_a_broken_stream_is_replaced_and_the_provider_takes_the_history(make, provider, fault, tmp_path):
    first = [Reasoning("Hmm."), "Charging. ", Call("charge", {"cents": 5}, "c1")]
    answers = first, ["Half an ", fault], "The whole answer.", "Again."
    with provider(*answers, prefill="refuse") as fake:
        async with running(make(fake, charge), tmp_path) as runtime:
            result = await ask(runtime)
            assert (result.error, result.text) == (None, "Charging. The whole answer.")
            assert [part["output"] for part in calls_of(result.message)] == ["charged 5"]
            assert (await ask(runtime)).text == "Again."


@pytest.mark.parametrize("arguments", ['{"cents": 12', ""])
@on_asyncio
async def test_a_call_that_the_token_limit_cut_does_not_run(make, provider, arguments, tmp_path):
    with provider([Call("charge", arguments, "c1"), Finish("length")], "Sorry.", strict=False) as fake:
        async with running(make(fake, charge), tmp_path) as runtime:
            result = await ask(runtime)
    assert ([part["state"] for part in calls_of(result.message)], result.calls) == (["output-error"], [])


@on_asyncio
async def test_a_refused_key_ends_the_turn_without_the_providers_text(make, provider, tmp_path):
    with provider(Status(401, "bad_key")) as fake:
        async with running(make(fake, charge), tmp_path) as runtime:
            assert (await ask(runtime)).error == "the provider answered HTTP 401 (bad_key)"
    assert len(fake.requests) == 1
