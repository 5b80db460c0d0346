"""What leaves the store and the memory, and what stays."""

import socket

import pytest

from perdure.core.state.records import Output, parse_row
from perdure.core.writer import PACK_ROWS
from tests.nodes.agents import FLOOD_CHARS
from tests.nodes.cluster import Cluster, events, metric, say, start, text_in, texts, writers
from tests.support.server import until
from tests.support.tab import Tab


def test_clean_up_frees_a_finished_idle_chat_and_spares_a_long_live_turn(store_url, tmp_path):
    with Cluster(store_url, tmp_path) as cluster:
        node = cluster.node(retention=0.2, idle=0.2)
        start(node, "count", "live")
        say(node, "echo", "done", "a")
        until(lambda: all(row.kept for row in cluster.rows("echo", "done")), "the chunks to expire")
        until(lambda: metric(node, "conversations_loaded") == 1, "the idle chat to leave memory")

        until(lambda: cluster.rows("count", "live")[-1].seq > PACK_ROWS + 20, "a long reply")
        rows = cluster.rows("count", "live")
        assert len(rows) < rows[-1].seq - PACK_ROWS // 2, "small rows must have been packed"
        assert next(parse_row(row.body)[0] for row in rows if not row.kept) == Output(0)
        cluster.go("live")
        assert cluster.ended("count", "live") == ["completed"]

        until(lambda: all(row.kept for row in cluster.rows("count", "live")))
        until(lambda: metric(node, "conversations_loaded") == 0)
        assert len(writers(texts(node, "count", "live")[1])) == 1
        assert say(node, "echo", "done", "b") == "B"
        assert texts(node, "echo", "done") == [*"aAbB"]


@pytest.mark.parametrize("kind", ["trio", "asgi"])
def test_viewers_that_stop_reading_are_dropped_slow_nobody_and_can_resume(kind, tmp_path):
    with Cluster(f"sqlite:///{tmp_path}/store.db", tmp_path) as cluster:
        node = cluster.node(kind=kind)

        def narrow():
            link = cluster.enter_context(socket.socket())
            link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
            link.connect(("127.0.0.1", node.port))
            return link

        stuck = Tab(node, "flood", "c", sock=narrow(), max_queue=1, compression=None)
        stuck.receive()
        with events(node, "flood", send=str(2**15)) as chunks:
            narrow().sendall(b"GET /api/flood/chat/c/stream HTTP/1.1\r\nHost: localhost\r\n\r\n")
            words, text = 0, []
            for chunk in chunks:
                text.append(chunk.get("delta", ""))
                words += text[-1].count(" ")
                if words % 16 == 0 and metric(node, "dropped_viewers_total") == 2:
                    cluster.go()
                elif words == FLOOD_CHARS // 2**15:
                    until(lambda: metric(node, "dropped_viewers_total") == 2, "both to be dropped")
                    cluster.go()
        assert metric(node, "dropped_viewers_total") == 2
        assert len(writers("".join(text))) == words
        with events(node, "flood") as resumed:
            assert text_in(resumed) == "".join(text)
