"""Chunk replay: rebuilding a reply from a list of unmerged chunk bodies, through our codecs and the peer's.

Run `python -m benchmarks.replay [CHUNKS ...]`.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks import peer
from perdure.core.codecs import Codec, codec_for
from perdure.core.codecs.codec import Chunk
from perdure.core.codecs.draft import is_settled

SIZES = (1_000, 10_000, 100_000, 1_000_000)
VOCABULARIES = ("ai-sdk", "ag-ui", "pi")
PEERS = ("agents", "agents-036")  # 0.29.0 and 0.36.0


class Row(NamedTuple):
    corpus: str
    chunks: int
    vocabulary: str
    rate: float
    """Chunks a second."""
    peer_rate: float
    """Chunks a second of the faster peer version, on the AI SDK form of the corpus."""

    @property
    def ratio(self) -> float:
        return self.rate / self.peer_rate


class Measured(NamedTuple):
    rate: float
    chars: int
    parts: int
    """Without `step-start`, which AG-UI has only between steps."""
    settled: int


def text(codec: Codec, size: int) -> Iterator[Chunk]:
    """One text part."""
    lane = codec.lane("text", "t", 0)
    yield from codec.open(lane)
    yield from (codec.delta(lane, f"w{i} ") for i in range(size - 1))


def mixed(codec: Codec, size: int) -> Iterator[Chunk]:
    """Steps of 100 chunks: 20 reasoning deltas, 56 text deltas, 15 tool input deltas and 9 others."""
    pieces = ['{"q":"', *(f"a{i} " for i in range(13)), '"}']
    for step in range(size // 100):
        stem, call = f"s{step}", f"c{step}"
        yield from codec.step_start() or [{"type": "STEP_STARTED", "stepName": stem}]
        for index, (kind, count) in enumerate([("reasoning", 20), ("text", 56)]):
            lane = codec.lane(kind, stem, index)
            yield from codec.open(lane)
            yield from (codec.delta(lane, f"w{i} ") for i in range(count))
            yield from codec.close(lane)
        yield from codec.call_start(call, "search", lane[1])
        yield from (codec.delta(("tool", call), piece) for piece in pieces)
        yield from codec.call_end(call, "search", json.loads("".join(pieces)))
        yield from codec.output(call, "search", {"hits": [1, 2, 3], "note": "ok"})
        yield from codec.step_end() or [{"type": "STEP_FINISHED", "stepName": stem}]


def measure(codec: Codec, bodies: list[bytes]) -> Measured:
    """The median of 9 samples of at least 60 ms, after 300 ms of warm-up, as in `peer/codec.mjs`."""

    def sample(seconds: float) -> float:
        start, runs = time.perf_counter(), 0
        while not runs or time.perf_counter() - start < seconds:
            codec.replay(bodies)
            runs += 1
        return runs * len(bodies) / (time.perf_counter() - start)

    sample(0.3)
    rate = statistics.median(sample(0.06) for _ in range(9))
    partial = codec.replay(bodies)
    parts = [part for part in partial.parts if part["type"] != "step-start"]
    return Measured(rate, len(partial.text), len(parts), sum(map(is_settled, parts)))


def measure_peer(package: str, bodies: list[bytes]) -> Measured:
    with tempfile.TemporaryDirectory() as folder:
        corpus = Path(folder) / "corpus.ndjson"
        corpus.write_bytes(b"\n".join(bodies))
        return Measured(**json.loads(subprocess.check_output(["node", "codec.mjs", package, corpus], cwd=peer.FOLDER)))


def rows(sizes: Sequence[int] = SIZES) -> list[Row]:
    """Time every codec on every corpus. Raises `RuntimeError` if any of them rebuilds a different reply."""
    peer.install()
    found = []
    for corpus in (text, mixed):
        for size in sizes:
            results: dict[str, Measured] = {}
            for codec in map(codec_for, VOCABULARIES):
                bodies = list(map(codec.encode, corpus(codec, size)))
                if codec.name == "ai-sdk":
                    results |= {package: measure_peer(package, bodies) for package in PEERS}
                results[codec.name] = measure(codec, bodies)
            if len({result[1:] for result in results.values()}) > 1:
                raise RuntimeError(f"the codecs disagree on {size} {corpus.__name__} chunks: {results}")
            peer_rate = max(results[package].rate for package in PEERS)
            found += [Row(corpus.__name__, size, name, results[name].rate, peer_rate) for name in VOCABULARIES]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", metavar="CHUNKS", type=int, nargs="*", default=SIZES, help="multiples of 100")
    sizes = parser.parse_args().sizes
    if any(size <= 0 or size % 100 for size in sizes):
        parser.error("each size must be a positive multiple of 100")
    print(f"{'corpus':8}{'chunks':>10}  {'codec':8}{'M chunks/s':>11}{'peer':>7}{'ratio':>8}")
    for row in rows(sizes):
        rates = f"{row.rate / 1e6:11.2f}{row.peer_rate / 1e6:7.2f}{row.ratio:7.2f}x"
        print(f"{row.corpus:8}{row.chunks:10,}  {row.vocabulary:8}{rates}")
    print(
        "\nThe peer exports only an AI SDK codec, so the ag-ui and pi rows compare with it on the same reply in AI SDK"
        "\nchunks. Its figure is the faster of agents 0.29.0 and 0.36.0. All agreed on every count."
    )


if __name__ == "__main__":
    main()
