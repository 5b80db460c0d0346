"""With kills and stops at random, the requests on record are those that a provider saw, and every turn's hook runs.

A request is recorded before it is sent, so a fault between the two leaves a record that the provider never saw. Faults
that are aimed elsewhere must leave none. For a long run, set PERDURE_BILLED_TURNS to a count.
"""

import math
import os
import random
import time
from collections import Counter

import anyio
import pytest

from perdure.adapters import Agent, Runtime, StepSettings, tool
from perdure.adapters.models import Call, Pause
from tests.adapters.scenes import QUICK, doomed, eventually, store_in
from tests.support.dialects import USAGE
from tests.support.providers import FakeChat, Status

TURNS = int(os.environ.get("PERDURE_BILLED_TURNS", "5"))
TURNS_PER_SEED = 5
MOST_KILLS = 3
"""In one turn, before it is left to finish."""

seeds = pytest.mark.parametrize("seed", range(math.ceil(TURNS / TURNS_PER_SEED)))


class Provider(FakeChat):
    def answer(self, request):
        """A fault can part a request's head from its body. No provider bills that."""
        return super().answer(request) if request.body else Status(400)


class Shop:
    """An agent whose turns take two tool steps and an answer. Each fault follows a response, tool run or hook.

    If the faults are `aimed`, that place hangs until its fault comes. Otherwise the turn goes on meanwhile.
    """

    def __init__(self, seed, *, aimed):
        self.aimed = aimed
        self.random = random.Random(seed)
        self.provider = Provider(self._answer)
        self.hooked = {}
        self.faults = Counter()
        self.fault_after(math.inf)

    def fault_after(self, places):
        self._places_left = places
        self._items_sent = self.random.randrange(3)
        self.is_fault_due = False

    def agent(self):
        @tool(idempotent=True)
        async def look_up() -> str:
            await self._work()
            return "found"

        async def on_turn_end(result):
            number = result.fields["number"]
            # A cut hook is retried after a second or more, so few are aimed at. A repeat overlaps the next turn.
            if number not in self.hooked and not self.faults["hooks"]:
                self.faults["hooks"] += self._places_left == 0
                await self._work()
            self.hooked[number] = result

        def stamp(step):
            # This runs between a request's record and its sending, so the time tells which record is the request's.
            return StepSettings(instructions=f"{step.turn.fields['number']} {step.number} {time.time()}")

        model = self.provider.model(continuation="prefill")
        return Agent("shop", model=model, tools=[look_up], budget=QUICK, prepare_step=stamp, on_turn_end=on_turn_end)

    def stamps(self, number):
        """When each request that the provider got for a turn was prepared."""
        stamps = [_stamp_of(request) for request in self.provider.requests if request.body]
        return [at for turn, _, at in stamps if turn == number]

    def _hangs_here(self):
        self._places_left -= 1
        is_the_place = self._places_left == -1
        self.is_fault_due |= is_the_place
        return is_the_place and self.aimed

    async def _work(self):
        await anyio.sleep(math.inf if self._hangs_here() else 0.002)

    def _answer(self, request):
        _, step, _ = _stamp_of(request)
        items = ["Let me see about that.", Pause(0.004), Call("look_up", {}) if step < 3 else " It is in stock."]
        if self._hangs_here():
            items.insert(self._items_sent, Pause(math.inf))
        return items


def _stamp_of(request):
    turn, step, at = request.body["messages"][0]["content"].split()
    return int(turn), int(step), float(at)


async def live(shop, store):
    """Take turns through kills and stops. Returns their results and the usage, as a later process reads them."""
    agent = shop.agent()
    for number in range(TURNS_PER_SEED):
        for kills in range(MOST_KILLS + 1):
            is_spared = kills == MOST_KILLS
            shop.fault_after(math.inf if is_spared else shop.random.randrange(6))
            delay = shop.random.uniform(0, 0.03)
            stops = shop.random.random() < 0.25
            async with doomed(agent, store) as chat:
                await chat.send("In stock?", request=f"turn-{number}", fields={"number": number})
                await eventually(lambda number=number: shop.is_fault_due or number in shop.hooked)
                await anyio.sleep(delay)
                if number in shop.hooked:
                    break
                if stops:
                    shop.faults["stops"] += 1
                    await chat.stop()
                shop.faults["kills"] += 1
            if number in shop.hooked:
                break
    async with Runtime(agent, store) as runtime:
        chat = runtime.chat(agent, "chat")
        results = [await chat.result(f"turn-{number}") for number in range(TURNS_PER_SEED)]
        return results, await runtime.usage(agent)


def audit(shop, results, usage):
    """Check the books against the provider's, and return the records of requests that it never saw."""
    unseen = []
    for number, result in enumerate(results):
        assert result.outcome in ("completed", "stopped")
        assert (shop.hooked[number].outcome, shop.hooked[number].requests) == (result.outcome, result.requests)
        seen = Counter(_record_at(stamp, result.requests) for stamp in shop.stamps(number))
        assert set(seen.values()) <= {1}, "two requests share a record"
        for index, record in enumerate(result.requests):
            if record.outcome == "completed":
                assert (seen[index], record.estimated, record.usage) == (1, False, USAGE)
            else:
                assert (record.outcome, record.estimated) in [("cut", True), ("stopped", True)]
                assert record.usage["input_tokens"] > 0
            if not seen[index]:
                assert record.usage["output_tokens"] == 0
                unseen.append(record)

    records = [record for result in results for record in result.requests]
    outcomes = Counter(record.outcome for record in records)
    received = sum(1 for request in shop.provider.requests if request.body)
    assert usage.requests == len(records) == received + len(unseen)
    assert usage.estimated_requests == outcomes["cut"] + outcomes["stopped"]
    assert usage.input_tokens == sum(record.usage["input_tokens"] for record in records)
    assert usage.output_tokens == sum(record.usage["output_tokens"] for record in records)
    assert outcomes["cut"] <= shop.faults["kills"]
    assert outcomes["stopped"] <= shop.faults["stops"]
    print(dict(turns=len(results), received=received, unseen=len(unseen), **shop.faults, **outcomes))
    return unseen


def _record_at(stamp, records):
    begun = [index for index, record in enumerate(records) if record.started_at <= stamp]
    assert begun, "a request has no record"
    return begun[-1]


@seeds
async def test_faults_in_responses_tools_and_hooks_leave_one_record_for_each_request(seed, tmp_path):
    shop = Shop(seed, aimed=True)
    with shop.provider:
        results, usage = await live(shop, store_in(tmp_path))
    assert audit(shop, results, usage) == []


@seeds
async def test_faults_at_any_moment_lose_no_request_and_add_only_estimates_with_no_output(seed, tmp_path):
    shop = Shop(seed, aimed=False)
    with shop.provider:
        results, usage = await live(shop, store_in(tmp_path))
    audit(shop, results, usage)
