import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure.core.codecs import AGUICodec, AISDKCodec, PiCodec
from perdure.core.codecs.codec import Role
from perdure.core.codecs.lines import read_plainly
from tests.support.replies import recovered

each_codec = pytest.mark.parametrize("codec", [AISDKCodec(), AGUICodec(), PiCodec()], ids=lambda codec: codec.name)

VALID = [b"", b"w ", b"}", rb"\n", rb"\"", rb"\\", rb"\"}", rb"\u00e9", rb"\ud83d\ude00", "é😀".encode()]
# Each pair means something else, or nothing, once its halves are joined.
HALVES = [
    (b"\\", b"n"),
    (b"\\", b"\\"),
    (rb"\u", b"0041"),
    (rb"\u004", b"1"),
    (rb"\ud83d", rb"\ude00"),
    (b"\xc3", b"\xa9"),
    (b'a","extra":"b', b"c"),
    (b'a","delta":"b', b"c"),
    (b'a","extra', b'":"b'),
    (b'a"}\nb', b"c"),
    (b"\t", b"a"),
]


def line(codec, text, lane=0):
    lane = codec.lane("text", "s", lane) if lane < 2 else ("tool", "c")
    return codec.encode(codec.delta(lane, "@")).replace(b"@", text)


def meaning(codec, chunks):
    """Chunks with adjacent deltas joined the slow way."""
    joined = []
    for chunk in chunks:
        role, lane, text = codec.sense(chunk)
        if role is not Role.DELTA or codec.delta(lane, text) != chunk:
            joined.append(chunk)
        elif joined and isinstance(joined[-1], list) and joined[-1][0] == lane:
            joined[-1][1] += text
        else:
            joined.append([lane, text])
    return joined


def assert_reads_plainly(codec, lines):
    data = b"\n".join(lines)
    assert meaning(codec, codec.read(data)) == meaning(codec, read_plainly(data.split(b"\n")))


@each_codec
@pytest.mark.parametrize("lane", [0, 2])
def test_a_run_of_deltas_is_read_as_one(codec, lane):
    lines = [line(codec, text, lane) for text in VALID * 5 if text != rb"\\" and not text.startswith(rb"\u")]
    assert len(codec.read(b"\n".join(lines))) == 1
    assert_reads_plainly(codec, lines)


@each_codec
@pytest.mark.parametrize("halves", HALVES)
def test_texts_that_are_not_whole_strings_are_never_joined(codec, halves):
    for before in range(10):
        for after in (0, 9):
            assert_reads_plainly(codec, [line(codec, text) for text in (*[b"a"] * before, *halves, *[b"z"] * after)])


DAMAGE = [
    lambda line: line[:-1],
    lambda line: line[:-3],
    lambda line: line[line.rindex(b':"') + 2 :],
    lambda line: line[:-1] + b',"extra":"x"}',
    lambda line: line[:-1] + b',"timestamp":1}',
    lambda line: b'{"extra":1,' + line[1:],
    lambda line: line.replace(b'":', b'": '),
    lambda line: line + b"\r",
    lambda line: line + line,
    lambda line: b'{"type":"other"}',
    lambda line: b"[1]",
    lambda line: b"",
]


@each_codec
@pytest.mark.parametrize("damage", DAMAGE)
def test_an_odd_line_is_noticed_anywhere_in_a_run(codec, damage):
    for at in range(20):
        lines = [line(codec, b"%d" % n) for n in range(20)]
        lines[at] = damage(lines[at])
        assert_reads_plainly(codec, lines)


@each_codec
@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_merging_never_changes_what_is_read(codec, data):
    texts = st.sampled_from(VALID * 8 + [half for halves in HALVES for half in halves])
    runs = data.draw(st.lists(st.tuples(st.integers(0, 2), st.lists(texts, min_size=1, max_size=20)), max_size=4))
    lines = [line(codec, text, lane) for lane, run in runs for text in run]
    if lines:
        for at in data.draw(st.sets(st.integers(0, len(lines) - 1), max_size=2)):
            lines[at] = data.draw(st.sampled_from(DAMAGE))(lines[at])
    assert_reads_plainly(codec, lines)


@each_codec
def test_nothing_is_read_past_a_torn_line_in_a_long_log(codec):
    lines = [*map(codec.encode, codec.open(codec.lane("text", "s", 0))), *[line(codec, b"a")] * 9000]
    lines[5001] = lines[5001][:-2]
    assert recovered(codec, lines).text == "a" * 5000


def test_a_line_nested_too_deeply_counts_as_torn():
    assert AISDKCodec().read(b'{"type":"a"}\n{"a":' + b"[" * 200_000 + b'\n{"type":"b"}') == [{"type": "a"}]
