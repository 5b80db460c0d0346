"""What every provider's adapter does, each against a fake of its API."""

import json
import math
import subprocess
import sys
import threading
from contextlib import aclosing

import anyio
import pytest
import trio

from perdure.adapters.models import (
    Call,
    ContinuationRefused,
    Cut,
    Finish,
    KeepAlive,
    Pause,
    Reasoning,
    ToolCall,
    ToolInput,
    ToolSchema,
)
from perdure.core.text import mend
from tests.adapters.models.talk import (
    STEP,
    agent_of,
    ask,
    assistant,
    calls,
    collect,
    message,
    only,
    reasoning_part,
    text,
    text_part,
    tool,
    until_failure,
    user,
)
from tests.support.dialects import USAGE
from tests.support.providers import KEY, Drop, Fail, FakeAnthropic, FakeChat, FakeResponses, Status

LOOK = ToolSchema("look", "Look it up.", {"type": "object", "properties": {"q": {"type": "integer"}}})
can_prefill = pytest.mark.parametrize("Fake", [FakeChat, FakeAnthropic])


@pytest.fixture(params=[FakeChat, FakeResponses, FakeAnthropic])
def Fake(request):
    return request.param


async def hear(Fake, *items):
    with Fake(items) as fake:
        return await collect(fake.model())


async def sent(Fake, request, **options):
    with Fake() as fake:
        await collect(fake.model(**options), request)
    return fake.requests[0]


def test_one_model_streams_in_one_event_loop_after_another(Fake):
    with Fake("One two three.") as fake:
        model = fake.model()
        for backend in "trio", "trio", "asyncio", "asyncio", "trio":
            events = anyio.run(collect, model, backend=backend)
            assert only(str, events) == ["One", " two", " three."]
            assert (events[-1].reason, events[-1].usage, events[-1].model) == ("stop", USAGE, "m")


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
@pytest.mark.parametrize("how", ["cancel", "close"])
def test_leaving_a_stalled_stream_hangs_up(Fake, backend, how):
    async def leave(fake):
        with anyio.CancelScope() as scope:
            async with aclosing(fake.model().stream(ask())) as events:
                async for event in events:
                    if event == KeepAlive():
                        continue
                    assert event == "Hello"
                    if how == "close":
                        break
                    scope.cancel()
        assert fake.requests[0].hung_up.wait(10)

    with Fake(["Hello", Pause(math.inf)]) as fake:
        anyio.run(leave, fake, backend=backend)


async def test_the_request_holds_instructions_history_tools_settings_and_key(Fake):
    history = [message("system", "Be kind."), user("Hi"), assistant("Hello"), user("Bye")]
    options = {"settings": {"temperature": 0.5, "tools": [{"type": "search"}]}, "headers": {"X-Team": "a"}}
    request = await sent(Fake, ask(*history, instructions="Be brief.", tools=[LOOK]), **options)
    assert "\n\n".join(said for role, said in request.turns if role == "system") == "Be brief.\n\nBe kind."
    assert request.turns[-3:] == [("user", "Hi"), ("assistant", "Hello"), ("user", "Bye")]
    ours, theirs = request.body["tools"]
    assert json.dumps(LOOK.parameters) in json.dumps(ours) and theirs == {"type": "search"}
    assert (request.body["model"], request.body["temperature"], request.body["stream"]) == ("m", 0.5, True)
    assert (request.headers["x-team"], request.headers["content-type"]) == ("a", "application/json")
    assert request.headers.get("x-api-key") == KEY or request.headers["authorization"] == f"Bearer {KEY}"


async def test_parallel_tool_calls_is_sent_only_with_tools(Fake):
    body = (await sent(Fake, ask(tools=[LOOK]), parallel_tool_calls=False)).body
    assert body.get("parallel_tool_calls") is False or body["tool_choice"]["disable_parallel_tool_use"] is True
    body = (await sent(Fake, ask(), parallel_tool_calls=False)).body
    assert not body.keys() & {"tools", "tool_choice", "parallel_tool_calls"}


async def test_images_and_pdfs_are_attached_and_other_files_put_in_words(Fake):
    files = {
        "image/png": "data:image/png;base64,UE5H",
        "image/jpeg": "https://example.invalid/cat.jpg",
        "application/pdf": "data:application/pdf;base64,UERG",
        "text/plain": "data:text/plain,caf%C3%A9",
        "application/zip": "data:application/zip;base64,WklQ",
    }
    parts = [{"type": "file", "mediaType": kind, "url": url, "filename": "f"} for kind, url in files.items()]
    request = await sent(Fake, ask(user("See", *parts), assistant("Seen"), user("Thanks")))
    asked, _, _ = request.body.get("messages") or request.body["input"]
    _, png, jpeg, pdf, notes, archive = asked["content"]
    assert "image" in png["type"] and "UE5H" in str(png)
    assert "image" in jpeg["type"] and "cat.jpg" in str(jpeg)
    assert pdf["type"] in ("file", "input_file", "document") and "UERG" in str(pdf)
    assert notes["text"].endswith("café")
    assert "cannot read" in archive["text"] and "WklQ" not in archive["text"]


async def test_calls_are_shown_as_they_stream_and_given_once_the_response_is_whole(Fake):
    events = await hear(Fake, "Wait", Call("a", {"x": 1}, "same"), Call("b", "", "same"), Call("a", '{"x": 1', "c"))
    assert calls(events) == [("a", '{"x": 1}'), ("b", "{}"), ("a", '{"x": 1')]
    assert [(call.index, call.id) for call in events[-4:-1]] == [(0, "same"), (1, "same"), (2, "c")]
    assert "".join(shown.delta for shown in only(ToolInput, events) if shown.index == 0) == '{"x": 1}'
    assert events[-1].reason == "tool-calls"


async def test_a_body_that_ends_with_no_finish_reason_gives_no_finish_and_no_calls(Fake):
    events = await hear(Fake, "Paying", Call("pay", {"cents": 12}), Cut())
    assert text(events) == "Paying" and not only(Finish | ToolCall, events)


async def test_a_torn_last_event_is_a_cut(Fake):
    assert await hear(Fake, "Hi", b'data: {"type": "resp', Cut()) == ["Hi"]


@pytest.mark.parametrize("arguments", ["", '{"n": 1, "cents": 12'])
@pytest.mark.parametrize("reason", ["length", "content-filter"])
async def test_a_call_that_was_cut_short_is_not_made_valid(Fake, arguments, reason):
    events = await hear(Fake, Call("pay", arguments), Finish(reason))
    assert calls(events) == [("pay", arguments)] and events[-1].reason == reason


async def test_an_unknown_finish_reason_is_kept(Fake):
    [finish] = await hear(Fake, Finish(raw_reason="new_reason"))
    assert (finish.reason, finish.raw_reason) == ("other", "new_reason")


@pytest.mark.parametrize("afterwards", [Drop(), Pause(math.inf)])
async def test_a_whole_response_stays_whole_whatever_its_connection_does(Fake, afterwards):
    assert (await hear(Fake, "Hi", Finish(), afterwards))[-1].reason == "stop"


@pytest.mark.parametrize("sign", [b": PROCESSING\n\n", b"data:\n\n", {"type": "ping"}, {"type": "keepalive"}])
async def test_a_keep_alive_is_a_sign_of_life_and_not_output(Fake, sign):
    heard = threading.Event()
    with Fake(["Hi", heard, Pause(0.1), sign, Pause(math.inf)]) as fake:
        async with aclosing(fake.model().stream(ask())) as events:
            while await anext(events) != "Hi":
                pass
            heard.set()
            assert await anext(events) == KeepAlive()


async def test_a_model_that_thinks_for_longer_than_the_stall_timeout_is_waited_for_while_it_pings():
    with FakeAnthropic("Ready.", [*[Pause(0.1), b": thinking\n\n"] * 25, "Done."]) as fake:
        model = fake.model()
        await collect(model)  # so that no import counts as silence
        result = await agent_of(model, stall_timeout=2).generate("Go")
    assert (result.text, len(fake.requests)) == ("Done.", 2)


async def test_the_halves_of_a_split_emoji_are_handed_on(Fake):
    events = await hear(Fake, "a\ud83d", "\ude00\x00")
    assert events[:2] == ["a\ud83d", "\ude00\x00"] and mend(text(events)) == "a😀\x00"


async def test_a_lone_half_in_the_history_does_not_fail_the_request(Fake):
    assert (await sent(Fake, ask(user("a\ud83d\x00")))).turns == [("user", "a\ufffd\x00")]


@pytest.mark.parametrize(
    ("status", "transient", "retry_after"),
    [
        (Status(429, "rate_limit_error", {"retry-after": "7"}), True, 7),
        (Status(503, "overloaded", {"retry-after-ms": "250", "retry-after": "1"}), True, 0.25),
        (Status(529, "overloaded", {"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}), True, 0),
        (Status(408, "slow", {"retry-after": "nan"}), True, None),
        (Status(500, "api_error", {"x-should-retry": "false"}), False, None),
        (Status(429, "insufficient_quota"), False, None),
        (Status(401, "invalid_api_key"), False, None),
        (Status(400, "context_length_exceeded"), False, None),
    ],
)
async def test_an_http_error_is_classified_and_not_retried(Fake, status, transient, retry_after):
    with Fake(status) as fake:
        _, error = await until_failure(fake.model())
    assert error.cause == f"the provider answered HTTP {status.status} ({status.code})"
    assert (error.transient, error.retry_after, len(fake.requests)) == (transient, retry_after, 1)
    assert not isinstance(error, ContinuationRefused)
    assert error.__cause__ is None and error.__suppress_context__, "a logged traceback would quote the provider"


@pytest.mark.parametrize(
    ("fault", "transient"),
    [
        (Fail("server_error"), True),
        (Fail("overloaded_error"), True),
        (Fail("invalid_prompt"), False),
        (Fail(f"bad key {KEY}"), True),
        (Drop(), True),
        (b"data: <html>\n\n", True),
    ],
)
async def test_a_failure_mid_stream_keeps_the_text_and_gives_no_calls(Fake, fault, transient):
    with Fake(["So far", Call("pay"), fault]) as fake:
        events, error = await until_failure(fake.model())
    assert (text(events), calls(events), error.transient) == ("So far", [], transient)
    assert KEY not in error.cause and "Free text" not in error.cause


async def test_an_unreachable_provider_is_a_transient_error(Fake):
    with Fake() as fake:
        model = fake.model()
    _, error = await until_failure(model)
    assert error.transient and "ConnectError" in error.cause


async def test_an_answer_that_is_no_stream_is_a_permanent_error(Fake):
    with Fake(Status(200)) as fake:
        _, error = await until_failure(fake.model())
    assert not error.transient and "base_url" in error.cause


async def test_a_missing_key_is_named(Fake, monkeypatch, tmp_path):
    for name in "OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    with Fake() as fake:
        monkeypatch.setenv("OPENAI_BASE_URL", fake.url)
        monkeypatch.setenv("ANTHROPIC_BASE_URL", fake.url)
        _, error = await until_failure(fake.adapter("m"))
        assert not error.transient and "_API_KEY" in error.cause
        assert text(await collect(fake.adapter("m", base_url=fake.url))) == "Hello."


async def test_a_damaged_history_is_accepted_by_a_strict_provider(Fake):
    unsigned = {"type": "reasoning", "text": "Hm", "state": "done"}
    cut = {
        "type": "reasoning",
        "text": "Hm",
        "state": "streaming",
        "providerMetadata": {"anthropic": {"signature": "c"}},
    }
    denied = tool("functions.look:0", "output-denied", approval={"approved": False, "reason": "Too dear"})
    request = await sent(
        Fake,
        ask(
            user("Go"),
            assistant(unsigned, " ", tool("a"), tool("a", output={"n": 2}), "Next", tool("", "input-available")),
            user("Hello"),
            assistant(cut, denied, STEP, tool("theirs", providerExecuted=True), STEP, unsigned),
            user("Hello?"),
        ),
    )
    results = "result of a", '{\\"n\\":2}', "may or may not", "Too dear"
    places = [json.dumps(request.body).index(result) for result in results]
    assert places == sorted(places) and "theirs" not in str(request.body)


@pytest.mark.parametrize("following", ["Sure", Call("look")])
async def test_reasoning_goes_back_as_it_came(Fake, following):
    with Fake([Reasoning("Let me think "), following]) as fake:
        events = await collect(model := fake.model())
        thought = reasoning_part(events)
        parts = [tool(call.id, callProviderMetadata=call.data) for call in only(ToolCall, events)] or [
            text_part(events)
        ]
        await collect(model, ask(user("Hi"), assistant(thought, *parts), user("Thanks")))
    assert thought["text"] == "Let me think "
    assert '"Let me think "' in json.dumps(fake.requests[1].body)  # the strict fake has checked the signature


@can_prefill
async def test_prefill_ends_in_the_prefix_without_its_whitespace(Fake):
    with Fake("It occurs in plants", prefill="refuse-whitespace") as fake:
        request = ask(user("Hi"), assistant("It occurs "), continuation="prefill", prefix="It occurs")
        assert text(await collect(fake.model(continuation="prefill"), request)) == " in plants"
    assert request.messages[-1] == assistant("It occurs ")


@can_prefill
@pytest.mark.parametrize(("status", "refused"), [(400, True), (422, True), (401, False), (500, False)])
async def test_only_a_bad_request_is_a_refused_prefill(Fake, status, refused):
    with Fake(Status(status)) as fake:
        request = ask(user("Hi"), assistant("It"), continuation="prefill", prefix="It")
        _, error = await until_failure(fake.model(continuation="prefill"), request)
    assert isinstance(error, ContinuationRefused) == refused


async def test_anchor_suits_a_provider_that_refuses_prefill(Fake):
    with Fake("It occurs in plants", prefill="refuse") as fake:
        request = ask(user("Hi"), assistant("It occurs"), user("Note"), continuation="anchor")
        assert text(await collect(fake.model(), request)) == "It occurs in plants"


async def test_a_connection_is_reused_until_the_model_is_closed(Fake):
    with Fake() as fake:
        model = fake.model()
        await collect(model)
        await collect(model)
        await model.aclose()
        await collect(model)
    first, second, third = (request.port for request in fake.requests)
    assert first == second != third


async def test_closing_the_model_lets_a_running_stream_finish(Fake):
    with Fake(["One", go_on := threading.Event(), " two"]) as fake:
        model = fake.model()
        events = model.stream(ask())
        while await anext(events) != "One":
            pass
        await model.aclose()
        go_on.set()
        assert text([event async for event in events]) == " two"


async def test_a_ready_made_client_is_used_without_its_retries(Fake):
    import anthropic
    import openai

    with Fake(Status(500), "Hi") as fake:
        kind = anthropic.AsyncAnthropic if Fake is FakeAnthropic else openai.AsyncOpenAI
        async with kind(base_url=fake.url, api_key=KEY, default_headers={"x-mine": "1"}) as client:
            model = fake.adapter("m", client=client)
            await until_failure(model)
            await model.aclose()
            assert text(await collect(model, ask(user("\ud83d")))) == "Hi"
    assert [request.headers["x-mine"] for request in fake.requests] == ["1", "1"]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"continuation": "nudge"}, "one of 'anchor'.*not 'nudge'"),
        ({"continuation": "reattach"}, "'reattach'|background=True"),
        ({"settings": {"stream": False}}, "cannot hold 'stream'"),
        ({"settings": {"n": 2}}, "one reply"),
        ({"settings": {"seed": object()}}, "only JSON"),
        ({"base_url": "127.0.0.1:8080"}, "http://"),
        ({"client": object()}, "must be an Async"),
        ({"client": object(), "api_key": KEY}, "either client"),
    ],
)
def test_bad_settings_fail_in_the_constructor(Fake, options, complaint):
    with pytest.raises((ValueError, TypeError), match=complaint):
        Fake.adapter("m", **options)


def test_a_model_with_a_key_imports_no_sdk(Fake):
    program = """if True:
        import sys, trio
        from perdure.adapters import models

        model = getattr(models, sys.argv[1])("m", base_url=sys.argv[2])
        assert "pycurl" not in sys.modules
        async def call():
            request = models.ModelRequest([{"role": "user", "parts": [{"type": "text", "text": "Hi"}]}])
            assert "Hello." in [event async for event in model.stream(request)]
        model.warm()
        trio.run(call)
        assert not {"openai", "anthropic", "httpx2", "pydantic"} & sys.modules.keys()
    """
    with Fake() as fake:
        subprocess.run([sys.executable, "-c", program, Fake.adapter.__name__, fake.url], check=True)


async def test_more_streams_than_the_sdks_connection_limit_run_at_once():
    import resource

    _, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (ceiling if ceiling > 0 else 10_000, ceiling))
    streams = 1010
    everyone = threading.Barrier(streams, timeout=60)
    with FakeChat(lambda _: str(everyone.wait())) as fake:
        model, heard = fake.model(), set()

        async def listen():
            heard.add(text(await collect(model)))

        async with trio.open_nursery() as nursery:
            for _ in range(streams):
                nursery.start_soon(listen)
        await model.aclose()
    assert len(heard) == streams
