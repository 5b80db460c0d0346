import msgspec
import pytest

from perdure.core.text import dumps, loads


def test_surrogates_are_mended_on_the_way_out():
    assert loads(dumps({"\ud83d": ["\ud83d\ude00", "\0"]})) == {"\ufffd": ["😀", "\0"]}


def test_escaped_halves_are_mended_on_the_way_in():
    assert loads(rb'["\ud83d\ude00", "\ud83d", "\\ud83d"]') == ["😀", "\ufffd", "\\ud83d"]


@pytest.mark.parametrize("data", [b'"\xff"', b"[" * 100_000, b'{"cut": '], ids=["not UTF-8", "deep", "cut"])
def test_bad_json_raises_one_kind_of_error(data):
    with pytest.raises(msgspec.DecodeError):
        loads(data)
