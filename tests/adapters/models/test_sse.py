from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from perdure.adapters.models.sse import Splitter

STREAM = ': hi\n\nevent: a\r\ndata: {"a":\r\ndata: "好"}\r\n\r\nid: 1\ndata:2\n\n\n\ndata: torn'.encode()


@given(st.lists(st.integers(0, len(STREAM))))
def test_events_do_not_depend_on_how_the_bytes_were_chunked(cuts):
    edges, splitter = [0, *sorted(cuts), len(STREAM)], Splitter()
    events = [event for start, end in pairwise(edges) for event in splitter.feed(STREAM[start:end])]
    assert events == ['{"a":\n "好"}'.encode(), b"2"]
