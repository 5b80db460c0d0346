"""How errors are told apart, in the words of the providers that send them."""

import pytest

from perdure.adapters.models import ContinuationRefused, ProviderDetail
from perdure.adapters.models.failures import from_status
from tests.adapters.models.talk import ask, assistant, collect, text, until_failure, user
from tests.support.providers import KEY, FakeAnthropic, FakeChat, FakeResponses, Raw, Status
from tests.support.strict import STRICT, Groq, OpenAIResponsesApi, openai_error

every_api = pytest.mark.parametrize("Fake", [FakeChat, FakeResponses, FakeAnthropic])


def judged(status, message, **fields):
    return from_status(status, {}, {"error": {"message": message, **fields}})


@pytest.mark.parametrize("Fake", STRICT)
async def test_each_providers_refusals_are_understood(Fake):
    with Fake(window=100, refuses=["BAD"]) as fake:
        model = fake.model()
        _, long = await until_failure(model, ask(user("word " * 200)))
        _, bad = await until_failure(model, ask(user("BAD")))
    window = None if Fake in (Groq, OpenAIResponsesApi) else 100
    assert (long.refusal, long.window, long.transient) == ("too-long", window, False)
    assert (bad.refusal, bad.window, bad.transient) == ("content", None, False)


@pytest.mark.parametrize(
    ("status", "message", "window"),
    [
        (413, "<html>Request Entity Too Large</html>", None),
        (400, "input length and `max_tokens` exceed context limit: 197000 + 8192 > 200000", 200_000),
        (400, "Input is too long for requested model.", None),
        (400, "This model's maximum prompt length is 131072 but the request contains 537812 tokens.", 131_072),
        (400, "The decoder prompt (length 9000) is longer than the maximum model length of 8192.", 8192),
        (400, "The input (9000 tokens) is longer than the model's context length (8,192 tokens).", 8192),
        (400, "Input tokens exceed the configured limit of 272000 tokens.", 272_000),
        (422, "`inputs` tokens + `max_new_tokens` must be <= 4096. Given: 5000", 4096),
        (429, "Request too large for gpt-4o on tokens per min (TPM): Limit 30000, Requested 45000.", None),
        (500, "Context size has been exceeded.", None),
        (None, "Your input exceeds the context window of this model.", None),
    ],
)
def test_a_request_that_is_too_long(status, message, window):
    error = judged(status, message)
    assert (error.refusal, error.window, error.transient) == ("too-long", window, False)


@pytest.mark.parametrize(
    ("status", "message", "fields"),
    [
        (400, "messages.1.content.0: Invalid `signature` in `thinking` block", {}),
        (400, "messages.0.content.1.image.source.base64: image exceeds 5 MB maximum", {}),
        (400, "Invalid chat format. Content blocks are expected to be text or image_url.", {"param": "messages[0]"}),
        (400, "Error while downloading https://example.invalid/a.png.", {"param": "url"}),
        (400, "The response was filtered.", {"code": "content_filter", "param": "prompt"}),
        (400, "Something that no provider has said before", {}),
        (404, "No endpoints found that support image input", {}),
        (404, "Item with id 'rs_1' not found. Items are not persisted when `store` is false.", {"param": "input"}),
        (500, "image input is not supported - hint: you may need to provide the mmproj", {}),
        (500, "Failed to parse tool call arguments as JSON", {}),
    ],
)
def test_a_refusal_that_the_messages_may_have_caused(status, message, fields):
    error = judged(status, message, **fields)
    assert (error.refusal, error.transient) == ("content", False)


@pytest.mark.parametrize(
    ("status", "message", "fields", "transient"),
    [
        (401, "Incorrect API key provided.", {"code": "invalid_api_key"}, False),
        (400, "API key not valid. Please pass a valid API key.", {}, False),
        (404, "The model `gpt-vision` does not exist.", {"code": "model_not_found"}, False),
        (400, "Invalid model: pixtral-vision", {}, False),
        (400, "Unsupported value: 'temperature' does not support 0.5.", {"param": "temperature"}, False),
        (400, "max_tokens: 64000 > 8192, which is the maximum allowed number of output tokens", {}, False),
        (400, "max_tokens must be less than the `context_window` for this model", {"param": "max_tokens"}, False),
        (400, "tools.0.custom.input_schema: JSON schema is invalid.", {}, False),
        (400, "Invalid schema for function 'resize_image'.", {}, False),
        (400, "context_management: Extra inputs are not permitted", {}, False),
        (400, "Your credit balance is too low to access the Anthropic API.", {}, False),
        (429, "Your limit is used up.", {"type": "insufficient_quota", "code": "spend_limit"}, False),
        (429, "Too many tokens, please wait before trying again.", {}, True),
        (500, "The server had an error while processing your request.", {}, True),
        (400, "Failed to call a function.", {"code": "tool_use_failed"}, True),
    ],
)
def test_an_error_that_leaner_messages_cannot_mend(status, message, fields, transient):
    error = judged(status, message, **fields)
    assert (error.refusal, error.transient) == (None, transient)


@every_api
async def test_the_providers_words_are_in_the_detail_and_no_credential_is(Fake):
    refusal = openai_error(f"Bad value, for {KEY} and gateway-secret", "bad_value", "seed")
    with Fake(refusal) as fake:
        _, error = await until_failure(fake.model(headers={"x-gateway-token": "gateway-secret"}))
    assert error.detail == ProviderDetail(400, "bad_value", "Bad value, for [key] and [key]", "seed", "req_1")
    assert str(error) == "the provider answered HTTP 400 (bad_value)"


@every_api
@pytest.mark.parametrize("code", ["too_many_requests", "rate_limit_exceeded", "429"])
async def test_a_rate_limit_inside_a_200_honours_retry_after(Fake, code):
    with Fake(Raw([{"type": "error", "error": {"code": code, "message": "Slow down"}}], {"retry-after": "7"})) as fake:
        _, error = await until_failure(fake.model())
    assert (error.transient, error.retry_after, error.detail.message) == (True, 7, "Slow down")


async def test_a_continuation_that_is_too_long_is_not_a_refusal_to_continue():
    request = ask(user("Hi"), assistant("It " * 200), user("Note"), continuation="anchor")
    with Groq(window=100) as fake:
        _, error = await until_failure(fake.model(), request)
    assert error.refusal == "too-long" and not isinstance(error, ContinuationRefused)


@pytest.mark.parametrize(
    ("Fake", "field", "refusal"),
    [
        (FakeChat, "stream_options", Status(422, body={"message": {"detail": [{"loc": ["body", "stream_options"]}]}})),
        (
            FakeResponses,
            "include",
            openai_error("Encrypted content is not supported with this model.", None, "include"),
        ),
        (FakeAnthropic, "cache_control", openai_error("cache_control: Extra inputs are not permitted")),
    ],
)
async def test_a_field_that_we_added_is_left_out_once_a_server_refuses_it(Fake, field, refusal):
    with Fake(lambda request: refusal if field in request.body else "Hi") as fake:
        model = fake.model()
        assert [text(await collect(model)), text(await collect(model))] == ["Hi", "Hi"]
        assert [field in request.body for request in fake.requests] == [True, False, False]
        await until_failure(fake.model(settings={field: fake.requests[0].body[field]}))
