"""Citations and generated files, from each API into each vocabulary."""

import base64

import pytest

from perdure.adapters.models import Reasoning, Source
from tests.adapters.models.talk import agent_of, collect, only, parts_of, talking
from tests.support.providers import FakeAnthropic, FakeChat, FakeResponses
from tests.support.strict import OpenAIResponsesApi

URL = "https://example.invalid/cats"
PAGE = {"url": URL, "title": "Cats"}
IMAGE = base64.b64encode(b"\x89PNG\r\n\x1a\npixels").decode()
IMAGE_URL = f"data:image/png;base64,{IMAGE}"
every_vocabulary = pytest.mark.parametrize("vocabulary", ["ai-sdk", "ag-ui", "pi"])


def in_chat(**delta):
    return {"choices": [{"delta": delta}]}


def in_responses(annotation):
    return {"type": "response.output_text.annotation.added", "annotation": annotation}


def in_messages(citation):
    return {"type": "content_block_delta", "index": 0, "delta": {"type": "citations_delta", "citation": citation}}


CITATIONS = {
    "OpenAI Chat": (FakeChat, [in_chat(annotations=[{"type": "url_citation", "url_citation": PAGE}])]),
    "Azure": (FakeChat, [in_chat(context={"citations": [PAGE]})]),
    "Perplexity": (FakeChat, [{**in_chat(), "citations": [URL], "search_results": [PAGE]}] * 2),
    "Responses": (FakeResponses, [in_responses({"type": "url_citation", **PAGE, "start_index": 0})]),
    "Anthropic": (FakeAnthropic, [in_messages({"type": "web_search_result_location", **PAGE})]),
}


@every_vocabulary
@pytest.mark.parametrize("provider", CITATIONS)
async def test_a_citation_becomes_a_source_part_and_leaves_its_sentence_whole(provider, vocabulary):
    Fake, cites = CITATIONS[provider]
    with Fake(["Cats", *cites, " purr."]) as fake:
        result = await agent_of(fake.model(), vocabulary=vocabulary).generate("Go")
    [said], [source] = parts_of(result, "text"), parts_of(result, "source-")
    assert said["text"] == "Cats purr."
    assert source.items() >= {"type": "source-url", **PAGE}.items()


@pytest.mark.parametrize(
    ("Fake", "cites", "kept"),
    [
        (FakeResponses, in_responses({"type": "file_citation", "file_id": "f1", "filename": "a.pdf"}), "f1"),
        (FakeAnthropic, in_messages({"type": "page_location", "document_title": "a.pdf", "cited_text": "Hm"}), "Hm"),
    ],
)
async def test_a_cited_document_keeps_what_the_provider_said_of_it(Fake, cites, kept):
    with Fake(["Cats", cites]) as fake:
        [source] = parts_of(await agent_of(fake.model()).generate("Go"), "source-document")
    assert source["title"] == "a.pdf" and kept in str(source["providerMetadata"])


async def test_only_a_web_address_becomes_a_link():
    with FakeResponses(["Cats", in_responses({"type": "url_citation", "url": "javascript:alert(1)"})]) as fake:
        [source] = only(Source, await collect(fake.model()))
    assert source.url is None


@every_vocabulary
async def test_a_generated_image_is_stored_once_as_a_file_part_and_goes_back(vocabulary):
    item = {"type": "image_generation_call", "id": "ig", "status": "completed", "result": IMAGE}
    done = {"type": "response.output_item.done", "item": {**item, "size": "1x1"}}
    with OpenAIResponsesApi([Reasoning("Hm"), done], "Bye.") as fake:
        async with talking(fake.model(), vocabulary=vocabulary) as say:
            result = await say("Draw")
            await say("Bigger")
    [file] = parts_of(result, "file")
    assert (file["mediaType"], file["url"], str(result.message).count(IMAGE)) == ("image/png", IMAGE_URL, 1)
    assert (fake.requests[1].body["input"][2], fake.refused) == (item, [])


async def test_images_audio_and_a_providers_own_tools_in_a_chat_completion_are_kept():
    image = in_chat(images=[{"type": "image_url", "image_url": {"url": IMAGE_URL}}])
    sounds = [in_chat(audio={"data": "AA==", "transcript": word}) for word in ("Me", "ow")]
    with FakeChat([image, *sounds, in_chat(executed_tools=[{"type": "search"}])]) as fake:
        result = await agent_of(fake.model()).generate("Go")
    assert [part["url"] for part in parts_of(result, "file")] == [IMAGE_URL, "data:audio/pcm;base64,AAA="]
    assert result.text == "Meow" and "search" in str(parts_of(result, "data-provider-item"))
