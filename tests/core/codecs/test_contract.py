"""What the engine relies on, from every codec."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure.core.codecs import AISDKCodec, Codec, codec_for
from perdure.core.codecs.codec import NO_LANE, Ending, Role, RunIds
from perdure.core.codecs.draft import Draft, is_call
from perdure.core.codecs.translate import Translator
from tests.support.replies import recovered

SIGNED = {"provider": {"signature": "abc"}}
CALL = ("tool", "c")

values = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | st.text(max_size=5) | st.sampled_from(["1", "null", "{}"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["a", "error"]), inner),
    max_leaves=4,
)
quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


@pytest.fixture(params=["ai-sdk", "ag-ui", "pi"], scope="module")
def codec(request) -> Codec:
    return codec_for(request.param)


def prose(codec, kind, *texts, stem="s", index=0, data=None):
    lane = codec.lane(kind, stem, index)
    return [*codec.open(lane), *(codec.delta(lane, text) for text in texts), *codec.close(lane, data)]


def call(codec, id="c", raw='{"q": 1}', input=None, parent="s", **options):
    deltas = [codec.delta(("tool", id), piece) for piece in (raw[:3], raw[3:])]
    return [*codec.call_start(id, "find", parent), *deltas, *codec.call_end(id, "find", input or {"q": 1}, **options)]


def reply(codec):
    return [
        *codec.step_start(),
        *prose(codec, "reasoning", "Let me ", "look.", data=SIGNED),
        *prose(codec, "text", "One ", "moment. ", index=1),
        *call(codec, data=SIGNED),
        *codec.approval_request("c", "a"),
        *codec.approval_response("c", "a", True, None),
        *codec.output("c", "find", "half", preliminary=True),
        *codec.output("c", "find", {"hits": 2}),
        *codec.step_end(),
        *codec.step_start(),
        *prose(codec, "text", "Two ", "hits.", stem="t"),
        *codec.step_end(),
        *codec.metadata({"usage": {"input": 3}}),
    ]


def folded(codec, chunks):
    draft = Draft()
    codec.fold(draft, chunks)
    return draft


def tools(codec, chunks):
    return [part for part in folded(codec, chunks).partial().parts if is_call(part)]


def test_recovery_rebuilds_text_reasoning_and_tools(codec):
    bodies = list(map(codec.encode, reply(codec)))
    partial = recovered(codec, bodies)
    assert (partial.text, partial.has_settled_tool_results) == ("One moment. Two hits.", True)
    reasoning, _, tool, step, _ = partial.parts[-5:]
    expected = {"type": "reasoning", "text": "Let me look.", "state": "done", "providerMetadata": SIGNED}
    assert reasoning.items() >= expected.items()
    expected = {"type": "tool-find", "state": "output-available", "input": {"q": 1}, "output": {"hits": 2}}
    assert tool.items() >= expected.items()
    assert (tool["approval"], tool["callProviderMetadata"]) == ({"id": "a", "approved": True}, SIGNED)
    assert "preliminary" not in tool
    assert step == {"type": "step-start"}
    assert partial == folded(codec, reply(codec)).partial()


def test_a_torn_chunk_ends_the_reading_and_keeps_what_came_before(codec):
    chunks = reply(codec)
    bodies = list(map(codec.encode, chunks))
    for at, body in enumerate(bodies):
        for cut in (1, len(body) // 2, len(body) - 1):
            torn = [*bodies[:at], body[:cut], *bodies[at + 1 :]]
            assert recovered(codec, torn) == folded(codec, chunks[:at]).partial()


def test_folding_in_pieces_changes_neither_the_result_nor_earlier_snapshots_nor_the_chunks(codec):
    chunks, draft, seen = reply(codec), Draft(), []
    for chunk in chunks:
        codec.fold(draft, [chunk])
        seen.append(draft.message("m"))
    assert seen == [folded(codec, chunks[: at + 1]).message("m") for at in range(len(chunks))]
    assert chunks == reply(codec)


def test_adopting_written_chunks_keeps_their_meaning(codec):
    adopt = codec.adopter()
    run = RunIds("chat", "request", "m")
    stream = [*codec.begin(run), *reply(codec), *codec.end(run, Ending("completed"))]
    adopted = [kept for chunk in stream for kept in adopt(chunk)]
    assert len(adopted) == len(reply(codec))
    assert folded(codec, adopted).message("m") == folded(codec, reply(codec)).message("m")


def test_written_chunks_have_the_sense_they_were_written_with(codec):
    for kind in ("text", "reasoning"):
        lane = codec.lane(kind, "s", 2)
        senses = list(map(codec.sense, prose(codec, kind, "hi", index=2, data=SIGNED)))
        assert senses == [(Role.OPEN, lane, ""), (Role.DELTA, lane, "hi"), (Role.CLOSE, lane, "")]
    roles = [Role.OPEN, Role.DELTA, Role.DELTA, Role.CLOSE, *[Role.TOOL] * 3, *[Role.RESULT] * 3]
    chunks = [
        *call(codec),
        *codec.approval_request("c", "a"),
        *codec.approval_response("c", "a", False, "no"),
        *codec.output("c", "find", 1, preliminary=True),
        *codec.output("c", "find", 1),
        *codec.output_error("c", "find", "broke"),
        *codec.output_denied("c", "find"),
    ]
    assert [codec.sense(chunk)[:2] for chunk in chunks] == [(role, CALL) for role in roles]
    failure = codec.end(RunIds("chat", "request", "m"), Ending("failed", "broke"))[0]
    assert codec.sense(failure) == (Role.ERROR, NO_LANE, "broke")


def test_milestones_and_streaming_content(codec):
    chunks = [*prose(codec, "text", "a"), *call(codec), *codec.output("c", "find", 1), *codec.metadata({"a": 1}), {}]
    kinds = "".join("M" * codec.is_milestone(chunk) + "C" * codec.is_content(chunk) or "-" for chunk in chunks)
    assert kinds == "MC--CCMM--"


@quick
@given(output=values, preliminary=st.booleans())
def test_any_output_round_trips_and_only_a_final_one_settles(codec, output, preliminary):
    chunks = [*call(codec), *codec.output("c", "find", output, preliminary=preliminary)]
    partial = recovered(codec, map(codec.encode, chunks))
    assert partial.parts[-1]["output"] == output
    assert partial.has_settled_tool_results is not preliminary


def test_errors_and_denials_settle_a_call(codec):
    (failed,) = tools(codec, [*call(codec), *codec.output_error("c", "find", '{"error": 1}')])
    assert (failed["state"], failed["errorText"]) == ("output-error", '{"error": 1}')
    asked = [*call(codec), *codec.approval_request("c", "a")]
    answered = [*asked, *codec.approval_response("c", "a", False, "too dear")]
    denied = [*answered, *codec.output_denied("c", "find")]
    drafts = [folded(codec, chunks) for chunks in (asked, answered, denied)]
    assert [d.call("c")["state"] for d in drafts] == ["approval-requested", "approval-responded", "output-denied"]
    assert [d.partial().has_settled_tool_results for d in drafts] == [False, False, True]
    assert drafts[2].call("c")["approval"] == {"id": "a", "approved": False, "reason": "too dear"}


def test_cut_and_unparsable_arguments_are_kept_as_raw_text(codec):
    chunks = call(codec, raw='{"q": "a', input='{"q": "a')
    streaming, closed = folded(codec, chunks[:-1]).call("c"), folded(codec, chunks).call("c")
    assert (streaming["state"], streaming["input"]) == ("input-streaming", '{"q": "a')
    assert (closed["state"], closed["input"]) == ("input-available", '{"q": "a')


def test_a_provider_executed_call_is_marked(codec):
    assert tools(codec, call(codec, provider_executed=True))[0]["providerExecuted"] is True
    assert "providerExecuted" not in tools(codec, call(codec))[0]


def test_repeating_a_finished_call_does_not_take_it_back(codec):
    finished = [*codec.step_start(), *call(codec), *codec.output("c", "find", 1)]
    again = [*call(codec), *codec.approval_request("c", "a"), *codec.output("c", "find", 0, preliminary=True)]
    assert tools(codec, [*finished, *again]) == tools(codec, finished)


def test_an_id_reused_in_a_later_step_is_a_new_call(codec):
    chunks = []
    for step in (1, 2):
        chunks += [*codec.step_start(), *call(codec, parent=f"s{step}"), *codec.output("c", "find", step)]
    assert [part["output"] for part in tools(codec, chunks)] == [1, 2]
    assert folded(codec, chunks).call("c")["output"] == 2


def test_interleaved_calls_keep_their_order_and_their_own_results(codec):
    ids = [f"c{n}" for n in range(1000)]
    chunks = [chunk for together in zip(*(call(codec, id) for id in ids), strict=True) for chunk in together]
    chunks += [chunk for id in reversed(ids) for chunk in codec.output(id, "find", id)]
    parts = recovered(codec, map(codec.encode, chunks)).parts
    assert [(part["toolCallId"], part["input"], part["output"]) for part in parts] == [(i, {"q": 1}, i) for i in ids]


def test_metadata_merges_deeply(codec):
    chunks = [*codec.metadata({"usage": {"input": 1}, "a": 1}), *codec.metadata({"usage": {"output": 2}, "a": 2})]
    assert folded(codec, chunks).message("m")["metadata"] == {"usage": {"input": 1, "output": 2}, "a": 2}
    assert folded(codec, []).message("m") == {"id": "m", "role": "assistant", "parts": []}


def test_nul_round_trips_and_half_a_surrogate_pair_is_reported(codec):
    assert recovered(codec, map(codec.encode, prose(codec, "text", "a\0\n", "😀"))).text == "a\0\n😀"
    with pytest.raises(UnicodeEncodeError):
        codec.encode(codec.delta(codec.lane("text", "s", 0), "\ud83d"))


def test_a_chunk_of_unknown_type_passes_untouched(codec):
    chunk = {"type": "weather", "sky": None}
    assert list(codec.adopter()(chunk)) == [chunk]
    assert codec.sense(chunk)[0] is Role.OTHER
    assert folded(codec, [chunk]).partial().parts == []


def test_the_adopter_names_the_vocabulary_of_a_foreign_chunk(codec):
    for name in {"ai-sdk", "ag-ui", "pi"} - {codec.name}:
        other = codec_for(name)
        with pytest.raises(ValueError, match=f"vocabulary='{name}'"):
            codec.adopter()(other.delta(other.lane("text", "s", 0), "hi"))


@pytest.mark.parametrize("chunk", ["text", None, {}, {"type": 1}])
def test_the_adopter_refuses_what_is_not_a_chunk(codec, chunk):
    with pytest.raises(ValueError, match="string `type`"):
        codec.adopter()(chunk)


def test_the_adopter_names_a_wrong_field(codec):
    with pytest.raises(ValueError, match=r"`delta`.*must be a string"):
        codec.adopter()(codec.delta(codec.lane("text", "s", 0), 7))


def fields(node):
    for key, value in node.items():
        yield node, key
        if isinstance(value, dict):
            yield from fields(value)


@pytest.mark.parametrize("wrong", [None, 7, "", [1], {"a": 1}, KeyError])
def test_a_damaged_field_is_passed_over_by_the_fold_and_is_refused_or_harmless_when_adopted(codec, wrong):
    for at, chunk in enumerate(reply(codec)):
        for index in range(len(list(fields(chunk)))):
            chunks = copy.deepcopy(reply(codec))
            node, key = list(fields(chunks[at]))[index]
            node[key] = wrong
            if wrong is KeyError:
                del node[key]
            text = folded(codec, chunks).partial().text
            assert "One " in text or "hits." in text
            adopt = codec.adopter()
            try:
                adopted = [kept for chunk in chunks for kept in adopt(chunk)]
            except ValueError:
                continue
            for _, (kind, id), text in map(codec.sense, adopted):
                assert type(kind) is type(id) is type(text) is str


def test_codec_for_takes_a_name_or_a_codec():
    own = AISDKCodec()
    assert codec_for(own) is own
    with pytest.raises(ValueError, match=r"unknown vocabulary 'agui'.*'ag-ui'"):
        codec_for("agui")


def test_sources_files_and_data_fold_to_the_same_parts_in_every_vocabulary(codec):
    chunks = [
        *codec.source("s", url="https://example.invalid/", title="A page", data=SIGNED),
        *codec.source("d", filename="a.PDF"),
        *codec.file("data:image/png;base64,UE5H", "image/png"),
        *codec.data("progress", 1, "p"),
        *codec.data("progress", 2, "p"),
        *codec.data("toast", "Hi", transient=True),
    ]
    parts = [
        {"type": "source-url", "sourceId": "s", "url": "https://example.invalid/", "title": "A page"}
        | {"providerMetadata": SIGNED},
        {"type": "source-document", "sourceId": "d", "mediaType": "application/pdf", "title": "a.PDF"}
        | {"filename": "a.PDF"},
        {"type": "file", "mediaType": "image/png", "url": "data:image/png;base64,UE5H"},
        {"type": "data-progress", "id": "p", "data": 2},
    ]
    adopt = codec.adopter()
    assert folded(codec, [kept for chunk in chunks for kept in adopt(chunk)]).partial().parts == parts
    other = codec_for("pi" if codec.name == "ai-sdk" else "ai-sdk")
    assert folded(other, Translator(codec, other, "t").translate(chunks[:3])).partial().parts == parts[:3]
