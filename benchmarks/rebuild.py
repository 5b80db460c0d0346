"""Rebuilding a partial from the rows that Perdure really stores, against the peer's codec on the same chunks.

Each chunk is committed alone, as on an idle server, and the rows are packed as usual.
Run `python -m benchmarks.rebuild`.
"""

import statistics
import time
from collections.abc import Sequence

from benchmarks import peer, replay
from perdure.core import Conversation, Policy
from perdure.core import events as e
from perdure.core.codecs import codec_for
from perdure.core.commands import StartAttempt
from perdure.core.inputs import Submit
from perdure.core.log import Append, Row
from perdure.core.wire.checks import text_message

SIZES = (1_000, 10_000, 100_000)


def stored_rows(policy: Policy, bodies: list[bytes]) -> list[Row]:
    core, rows, attempt = Conversation("agent", "chat", policy), {}, ""

    def handle(event: e.Event) -> None:
        nonlocal attempt
        for command in core.handle(event):
            if isinstance(command, Append):
                rows.update((row.seq, row) for row in command.rows)
                for low, high in command.drops:
                    for seq in range(low, high):
                        rows.pop(seq, None)
                handle(e.Committed(0, command.rows[-1].seq))
            elif isinstance(command, StartAttempt):
                attempt = command.attempt

    handle(e.Acquired(0))
    handle(e.Asked(0, Submit("turn", "request", text_message("user", "Hello"))))
    for body in bodies:
        handle(e.Produced(0, attempt, [body]))
    return list(rows.values())


def rebuild(policy: Policy, rows: list[Row]) -> str:
    core = Conversation("agent", "chat", policy)
    core.handle(e.Learned(0, rows))
    return core.state.active.reply.draft().partial().text


def rows(sizes: Sequence[int] = SIZES) -> list[replay.Row]:
    peer.install()
    codec, found = codec_for("ai-sdk"), []
    policy = Policy(codec=codec)
    for corpus in (replay.text, replay.mixed):
        for size in sizes:
            bodies = list(map(codec.encode, corpus(codec, size)))
            log = stored_rows(policy, bodies)
            if rebuild(policy, log) != codec.replay(bodies).text:
                raise RuntimeError(f"the stored log of {size} {corpus.__name__} chunks gives another text")
            samples = []
            for _ in range(21):
                began = time.perf_counter()
                rebuild(policy, log)
                samples.append(size / (time.perf_counter() - began))
            peer_rate = max(replay.measure_peer(package, bodies).rate for package in replay.PEERS)
            found.append(replay.Row(corpus.__name__, size, codec.name, statistics.median(samples), peer_rate))
    return found


if __name__ == "__main__":
    for row in rows():
        print(
            f"{row.corpus:8}{row.chunks:10,}{row.rate / 1e6:8.2f} M/s  peer {row.peer_rate / 1e6:.2f}{row.ratio:7.2f}x"
        )
