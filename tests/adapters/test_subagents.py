"""`agent.as_tool()`: children with logs of their own."""

import json
import math

import anyio
import httpx2
import pytest

from perdure.adapters import Agent, App, Runtime, ToolContext, tool
from perdure.adapters.models import Call, Finish, ModelError, Pause, ScriptedModel
from perdure.storage import open_store
from tests.adapters.scenes import QUICK, calls_in, chatting, doomed, eventually, results, scripted, states, store_in

USED = Finish(usage={"input_tokens": 10, "output_tokens": 1})


def child_of(script, name="researcher", **settings):
    return Agent(name, model=ScriptedModel(script), budget=QUICK, **settings)


def parent_of(child, tasks=("topic",), seen=None, **settings):
    def script(request):
        if not request.reply:
            return [Call(child.name, {"task": task}) for task in tasks]
        if seen is not None:
            seen.append(request.reply)
        return ["Done: " + ", ".join(map(str, results(*request.reply))), USED]

    return scripted(script, tools=[child.as_tool("Look into a topic.")], **settings)


class Mail:
    def __init__(self, **terms):
        self.sent = []

        @tool(**terms)
        async def send(to: str, context: ToolContext) -> str:
            self.sent.append((to, context.caller))
            return "sent"

        self.tool = send


async def progress(chat, text):
    """Wait until the parent's stream has shown a child's text."""
    with anyio.fail_after(30):
        async for chunk in chat.follow():
            if chunk.get("preliminary") and text in chunk["output"]["text"]:
                return


async def children_in(url):
    async with open_store(url, observer=True) as store:
        return [(one.agent, one.status) for one in await store.conversations(None) if "/" in one.agent]


async def test_the_parents_model_gets_only_the_answer_and_usage_adds_up():
    mail = Mail()
    child = child_of([["Let me see.", Call("send", {"to": "bob"}), USED], ["The answer.", USED]], tools=[mail.tool])
    agent = parent_of(child, ["a", "b"])
    async with Runtime(agent, "sqlite://") as runtime:
        chat = runtime.chat(agent, "c").as_user("ada")
        result = await chat.result(await chat.send("Go", caller="ada"))
        totals = await runtime.usage(agent, owner="ada")
    assert result.text == "Done: The answer., The answer."
    assert mail.sent == [("bob", "ada")] * 2
    assert [request.purpose for request in result.requests].count("child") == 4
    assert result.usage["output_tokens"] == 5
    assert totals.requests == len(result.requests) == 6


@pytest.mark.parametrize(("limit", "most"), [(None, 3), (2, 2), (1, 1)])
async def test_children_run_in_parallel_up_to_the_limit(limit, most):
    at_work = []
    peaks = []

    async def script(request):
        at_work.append(request.user_text)
        peaks.append(len(at_work))
        await anyio.sleep(0.3)
        at_work.pop()
        return request.user_text

    result = await parent_of(child_of(script), "abc", tool_call_concurrency=limit).generate("Go")
    assert (result.text, max(peaks)) == ("Done: a, b, c", most)


async def test_after_a_crash_the_child_goes_on_in_mid_sentence_and_nothing_starts_twice(store_url):
    mail = Mail()
    child = child_of([Call("send", {"to": "bob"}), ["Half a ", Pause(math.inf), "sentence."]], tools=[mail.tool])
    async with doomed(parent_of(child), store_url) as chat:
        await chat.send("Go")
        await progress(chat, "Half a")
    async with chatting(parent_of(child), store_url) as chat:
        assert (await chat.result()).text == "Done: Half a sentence."
    assert len(mail.sent) == 1
    assert await children_in(store_url) == [("researcher/child", "idle")]


async def test_a_waiting_parent_does_not_hold_up_a_handover(tmp_path):
    child = child_of([["Half a ", Pause(math.inf), "sentence."]])
    with anyio.fail_after(30):
        async with chatting(parent_of(child), store_in(tmp_path), grace=3600) as chat:
            await chat.send("Go")
            await progress(chat, "Half a")
        async with chatting(parent_of(child), store_in(tmp_path)) as chat:
            assert (await chat.result()).text == "Done: Half a sentence."


@pytest.mark.parametrize("vocabulary", ["ai-sdk", "ag-ui", "pi"])
@pytest.mark.parametrize("approved", [True, False])
async def test_an_approval_two_levels_down_surfaces_and_survives_a_restart(vocabulary, approved, tmp_path):
    mail = Mail(needs_approval=True)
    grandchild = child_of([Call("send", {"to": "bob"}), "Deep."], "mailer", tools=[mail.tool])
    child = child_of([Call("mailer", {"task": "mail"}), "The answer."], tools=[grandchild.as_tool("Mail.")])
    seen = []
    agent = parent_of(child, seen=seen, vocabulary=vocabulary)
    async with doomed(agent, store_in(tmp_path)) as chat:
        waiting = await chat.result(await chat.send("Go"))
        [asked] = [part for part in calls_in(waiting.message) if part["state"] == "approval-requested"]
        assert (waiting.outcome, asked["type"], asked["input"]) == ("waiting", "tool-send", {"to": "bob"})
    async with chatting(agent, store_in(tmp_path)) as chat:
        result = await chat.result(await chat.approve(asked["toolCallId"], approved))
    assert result.text == "Done: The answer."
    assert len(mail.sent) == approved
    assert results(result.message)[1] == ("sent" if approved else "output-denied")
    assert "bob" not in json.dumps(seen)


async def test_each_of_several_childrens_approvals_reaches_its_own_child():
    mail = Mail(needs_approval=True)
    child = child_of(
        lambda asked: "Mailed." if asked.reply else Call("send", {"to": asked.user_text}), tools=[mail.tool]
    )
    async with chatting(parent_of(child, ["ann", "bob"])) as chat:
        waiting = await chat.result(await chat.send("Go"))
        asks = {call.arguments["to"]: call.id for call in waiting.calls if call.name == "send"}
        await chat.approve(asks["bob"], False)
        result = await chat.result(await chat.approve(asks["ann"]))
    assert (result.outcome, mail.sent) == ("completed", [("ann", None)])


async def test_a_stop_reaches_every_descendant_even_across_a_crash(store_url):
    started = []

    def endless(request):
        started.append(request)
        return ["Working ", Pause(math.inf), Pause(math.inf)] if not request.continuation else Pause(math.inf)

    grandchild = child_of(endless, "worker")
    child = child_of([Call("worker", {"task": "work"}), "Never."], tools=[grandchild.as_tool("Work.")])
    async with doomed(parent_of(child), store_url) as chat:
        await chat.send("Go")
        await eventually(lambda: started)
        await chat.stop()
    async with chatting(parent_of(child), store_url) as chat:
        with anyio.fail_after(30):
            while "running" in dict(await children_in(store_url)).values():
                await anyio.sleep(0.05)
            while "child" not in [request.purpose for request in (await chat.result()).requests]:
                await anyio.sleep(0.05)
        assert states(await chat.result()) == ["error"]


async def test_a_delete_erases_every_descendant_of_every_turn(store_url):
    grandchild = child_of("A secret.", "worker")
    child = child_of([Call("worker", {"task": "work"}), "The answer."], tools=[grandchild.as_tool("Work.")])
    async with chatting(parent_of(child), store_url) as chat:
        for _ in range(2):
            await chat.result(await chat.send("Go"))
        assert len(await children_in(store_url)) == 4
        await chat.delete()
        with anyio.fail_after(30):
            while await children_in(store_url):
                await anyio.sleep(0.05)


@pytest.mark.parametrize(("acts", "state"), [(False, "error"), (True, "unknown")])
async def test_a_child_that_fails_after_a_side_effect_must_not_be_asked_again(acts, state):
    steps = [Call("send", {"to": "bob"})] * acts + [ModelError("No key.")]
    assert states(await parent_of(child_of(steps, tools=[Mail().tool])).generate("Go")) == [state]


async def test_nesting_stops_at_its_limit_and_the_model_is_told():
    agent = child_of("Bottom.", "level5")
    for level in reversed(range(5)):
        below = agent.name

        def script(request, below=below):
            return str(results(*request.reply)[0]) if request.reply else Call(below, {"task": "go"})

        agent = child_of(script, f"level{level}", tools=[agent.as_tool("Go deeper.")])
    assert "nest at most 4 deep" in (await agent.generate("Go")).text


async def test_a_child_that_outlasts_its_timeout_is_stopped(tmp_path):
    child = child_of([["Working ", Pause(math.inf)]])
    agent = scripted(Call("researcher", {"task": "go"}), "Gave up.", tools=[child.as_tool("Look.", timeout=0.3)])
    async with chatting(agent, store_in(tmp_path)) as chat:
        result = await chat.result(await chat.send("Go"))
        assert results(result.message) == ["The call timed out."]
        with anyio.fail_after(30):
            while await children_in(store_in(tmp_path)) != [("researcher/child", "idle")]:
                await anyio.sleep(0.05)


async def test_no_route_leads_to_a_child_even_if_its_agent_is_served_too(tmp_path):
    child = child_of("A secret.")
    app = App([parent_of(child), child], store_in(tmp_path), authorize=lambda access: True)
    async with app.runtime, httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://test") as http:
        chat = app.runtime.chat("test", "c")
        await chat.result(await chat.send("Go"))
        [stored] = await app.runtime.node.process.store.conversations("researcher/child")
        for agent in ("researcher", "researcher/child", "researcher%2Fchild"):
            assert "secret" not in (await http.get(f"/agents/{agent}/{stored.name}/get-messages")).text
        assert "secret" in (await http.get("/agents/test/c/get-messages")).text


async def test_server_code_answers_a_call_that_a_child_handed_to_the_outside():
    jobs = []

    @tool
    async def render(context: ToolContext):
        jobs.append((context.agent, context.conversation, context.call_id))
        return context.wait()

    agent = parent_of(child_of([Call("render"), "Ready."], tools=[render]))
    async with Runtime(agent, "sqlite://") as runtime:
        chat = runtime.chat(agent, "c")
        assert (await chat.result(await chat.send("Go"))).outcome == "waiting"
        await runtime.resolve(*jobs[0], "film.mp4")
        with anyio.fail_after(30):
            while (await chat.result()).outcome == "waiting":
                await anyio.sleep(0.05)
        assert (await chat.result()).text == "Done: Ready."


@pytest.mark.parametrize("in_a_child", [False, True])
async def test_a_call_that_times_out_after_an_inner_side_effect_is_not_made_again(in_a_child):
    mail = Mail()

    @tool(idempotent=True, timeout=None if in_a_child else 1)
    async def order(task: str, context: ToolContext) -> None:
        await context.run_tool(mail.tool, {"to": "bob"})
        await anyio.sleep_forever()

    call = Call("order", {"task": "go"})
    offered = child_of([call], "order", tools=[order]).as_tool("Order.", timeout=1) if in_a_child else order
    result = await scripted(call, call, "Gave up.", tools=[offered]).generate("Go")
    assert [made.state for made in result.calls if made.name == "order"] == ["unknown", "not-run"]
    assert len(mail.sent) == 1


async def test_a_child_with_an_unknown_outcome_gives_its_answer_and_is_not_asked_again():
    charges = []

    @tool
    async def charge() -> None:
        charges.append(1)
        raise TimeoutError

    child = child_of([Call("charge"), "The bank did not answer."], tools=[charge])
    call = Call("researcher", {"task": "Pay"})
    result = await scripted(call, call, "Gave up.", tools=[child.as_tool("Pay.")]).generate("Go")
    assert states(result) == ["unknown", "not-run"]
    assert result.calls[0].error.endswith("The bank did not answer.")
    assert charges == [1]


async def test_erasing_an_owner_waits_for_their_children(tmp_path):
    helper = Agent("helper", model=ScriptedModel("SECRET"))
    agent = scripted([Call("helper", {"task": "SECRET"}) for _ in range(5)], "Done.", tools=[helper.as_tool("Help.")])
    async with chatting(agent, store_in(tmp_path)) as chat:
        await chat.result(await chat.as_user("ann").send("Hi"))
    async with Runtime(agent, store_in(tmp_path)) as runtime:
        await runtime.erase("ann")
        assert not [file.name for file in tmp_path.iterdir() if b"SECRET" in file.read_bytes()]


async def test_a_childs_recoveries_are_counted_under_the_name_of_its_interruptions():
    agent = parent_of(child_of([["One ", ModelError("down", transient=True), "two."]]))
    async with Runtime(agent, "sqlite://") as runtime:
        chat = runtime.chat(agent, "c")
        await chat.result(await chat.send("Go"))
    metrics = runtime.metrics.exposition().decode()
    assert 'interruptions_total{agent="researcher/child",cause="error"} 1' in metrics
    assert 'recoveries_total{agent="researcher/child",kind="prefill"} 1' in metrics


def test_a_childs_counters_start_at_zero_so_that_an_alert_sees_the_first_increase():
    runtime = Runtime(parent_of(child_of("Done.", tools=[Mail().tool])), "sqlite://")
    metrics = runtime.metrics.exposition().decode()
    assert 'unknown_tool_outcomes_total{agent="researcher/child",tool="send"} 0' in metrics
