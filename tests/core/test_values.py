"""Counting a request's values, and mending its escapes, against the standard library's parser."""

import json
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from perdure.core.text import loads, mend
from perdure.core.wire import values

TEXT = st.text('\\",[{a', max_size=8)
JSON = st.recursive(TEXT | st.none(), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=12)


def size(value):
    """An empty array or object counts twice."""
    if not isinstance(value, dict | list):
        return 1
    return 1 + (sum(map(size, value.values() if isinstance(value, dict) else value)) or 1)


@given(JSON, st.integers(1, 9))
def test_the_count_is_the_same_wherever_the_pieces_are_cut(value, piece):
    with patch.object(values, "_PIECE_BYTES", piece):
        assert values._count(json.dumps(value), 10**6) == size(value)


@given(st.lists(st.sampled_from([r"\ud83d", r"\uDE00", r"\uD83D", r"\ude00", r"\\", "ud83d", r"\n"]), max_size=8))
def test_only_lone_halves_are_replaced(escapes):
    written = '"' + "".join(escapes) + '"'
    assert loads(written) == mend(json.loads(written))
