"""Rebuilding a reply as recovery does, from the rows that a crash leaves, against the peer's recovery codec.

Run `python -m benchmarks.rebuild [--quick] [--profile] [CHUNKS ...]`.

The rows are what the core stores for a producer that is cut after its last chunk. Each chunk is committed alone, as on
an idle server. The core packs each 64 small rows into one, merging their deltas, so the two sides do not read the same
bytes: the peer stores one body for each chunk, and is given those. The cost of packing is paid while streaming.
The rows since the last packing, up to 64 of them, are as the size leaves them, and weigh most in a short reply.

Timed: making a `Conversation`, folding the rows into its state, folding the reply into its parts, and closing it as a
node does when it drops one. The peer's `toRecoveryPartial` does the third of these. Not timed, on either side: the read
from the store, and what follows the rebuild, which is to plan the next attempt and build its request. The collector is
set as `perdure serve` sets it. Both sides run in a loop, and so reuse warm memory, which a new process lacks.

The peer has only an AI SDK codec, so each vocabulary is compared with that, on the same content.
"""

import argparse
import gc
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from benchmarks import peer
from perdure.adapters.collector import collect_seldom
from perdure.core import Conversation, Policy
from perdure.core import events as e
from perdure.core.codecs import Codec, Partial, codec_for
from perdure.core.codecs.codec import Chunk
from perdure.core.codecs.draft import Draft, is_settled
from perdure.core.commands import StartAttempt
from perdure.core.inputs import Submit
from perdure.core.log import Append, Row
from perdure.core.state.chunks import Reply
from perdure.core.state.output_rows import Line, joined, parse_lines
from perdure.core.wire.checks import text_message

SIZES = (1_000, 10_000, 100_000, 1_000_000)
QUICK_SIZES = (1_000, 10_000)
VOCABULARIES = ("ai-sdk", "ag-ui", "pi")
WORDS = {"ascii": "w{} ", "escapes": '"w{}"\n', "chinese": "汉字{}。"}
"""For each alphabet, the pattern of one delta."""
PEERS = ("agents", "agents-036")  # 0.29.0 and 0.36.0


class Result(NamedTuple):
    corpus: str
    chunks: int
    rate: float
    """Chunks a second."""
    peer_rate: float
    """Chunks a second of the faster peer version."""

    @property
    def ratio(self) -> float:
        return self.rate / self.peer_rate


class Measured(NamedTuple):
    """A rate, and counts that show whether two sides rebuilt the same reply."""

    rate: float
    chars: int
    parts: int
    """Without `step-start`."""
    settled: int


def text(codec: Codec, size: int, word: str) -> Iterator[Chunk]:
    """One text part."""
    lane = codec.lane("text", "t", 0)
    yield from codec.open(lane)
    yield from (codec.delta(lane, word.format(i)) for i in range(size - 1))


def mixed(codec: Codec, size: int, word: str) -> Iterator[Chunk]:
    """Steps of 100 AI SDK chunks: 20 reasoning deltas, 56 text deltas, 15 tool input deltas and 9 others."""
    pieces = ['{"q":"', *(json.dumps(word.format(i), ensure_ascii=False)[1:-1] for i in range(13)), '"}']
    for step in range(size // 100):
        stem = f"s{step}"
        call = f"c{step}"
        yield from codec.step_start()
        for index, (kind, count) in enumerate([("reasoning", 20), ("text", 56)]):
            lane = codec.lane(kind, stem, index)
            yield from codec.open(lane)
            yield from (codec.delta(lane, word.format(i)) for i in range(count))
            yield from codec.close(lane)
        yield from codec.call_start(call, "search", lane[1])
        yield from (codec.delta(("tool", call), piece) for piece in pieces)
        yield from codec.call_end(call, "search", json.loads("".join(pieces)))
        yield from codec.output(call, "search", {"hits": [1, 2, 3], "note": "ok"})
        yield from codec.step_end()


def stored_rows(policy: Policy, bodies: list[bytes]) -> list[Row]:
    """The log of a turn that is cut after its producer has yielded `bodies`."""
    core = Conversation("agent", "chat", policy)
    rows = {}
    attempt = ""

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


def rebuild(policy: Policy, rows: list[Row]) -> Partial:
    core = Conversation("agent", "chat", policy)
    core.handle(e.Learned(0, rows))
    partial = core.state.active.reply.draft().partial()
    core.close()
    return partial


def measure(policy: Policy, bodies: list[bytes], size: int, *, quick: bool) -> Measured:
    """The median of 9 samples of at least 60 ms, after 300 ms of warm-up, as in `peer/codec.mjs`."""
    rows = stored_rows(policy, bodies)
    scale = 0.1 if quick else 1.0

    def sample(seconds: float) -> float:
        start = time.perf_counter()
        runs = 0
        while not runs or time.perf_counter() - start < seconds * scale:
            rebuild(policy, rows)
            runs += 1
        return runs * size / (time.perf_counter() - start)

    sample(0.3)
    rate = statistics.median(sample(0.06) for _ in range(9))
    partial = rebuild(policy, rows)
    parts = [part for part in partial.parts if part["type"] != "step-start"]
    return Measured(rate, chars=len(partial.text), parts=len(parts), settled=sum(map(is_settled, parts)))


def measure_peer(package: str, bodies: list[bytes]) -> Measured:
    with tempfile.TemporaryDirectory() as folder:
        corpus = Path(folder) / "corpus.ndjson"
        corpus.write_bytes(b"\n".join(bodies))
        return Measured(**json.loads(subprocess.check_output(["node", "codec.mjs", package, corpus], cwd=peer.FOLDER)))


def results(sizes: Sequence[int] = SIZES, *, quick: bool = False) -> Iterator[Result]:
    """Time both sides on each corpus. Raises `RuntimeError` if they rebuild different replies."""
    peer.install()
    collect_seldom()
    for corpus, (alphabet, word), size in product((text, mixed), WORDS.items(), sizes):
        codecs = {name: codec_for(name) for name in VOCABULARIES}
        bodies = {name: list(map(codec.encode, corpus(codec, size, word))) for name, codec in codecs.items()}
        peers = [measure_peer(package, bodies["ai-sdk"]) for package in (PEERS[-1:] if quick else PEERS)]
        for vocabulary, codec in codecs.items():
            name = f"{corpus.__name__}, {alphabet}, {vocabulary}"
            ours = measure(Policy(codec=codec), bodies.pop(vocabulary), size, quick=quick)
            if any(theirs._replace(rate=ours.rate) != ours for theirs in peers):
                raise RuntimeError(f"the sides disagree on {size} chunks of {name}: {ours} against {peers}")
            yield Result(name, size, ours.rate, peer_rate=max(theirs.rate for theirs in peers))


def cpu_of(work: Callable[[], object], runs: int) -> float:
    """The least microseconds a run, of 5 samples. Each includes collecting the garbage that it left."""
    samples = []
    for _ in range(5):
        start = time.process_time()
        for _ in range(runs):
            work()
        gc.collect()
        samples.append((time.process_time() - start) / runs * 1e6)
    return min(samples)


def stages(codec: Codec, size: int) -> dict[str, float]:
    """What each stage of rebuilding a mixed reply costs alone. The rest is mostly loading and closing."""
    policy = Policy(codec=codec)
    rows = stored_rows(policy, list(map(codec.encode, mixed(codec, size, WORDS["ascii"]))))

    def parse() -> list[Line]:
        return [line for row in joined(rows, after=0) for line in parse_lines(row.body.partition(b"\n")[2])]

    def index() -> Reply:
        reply = Reply(codec)
        reply.extend(lines)
        return reply

    def fold() -> Partial:
        draft = Draft()
        codec.fold(draft, chunks)
        return draft.partial()

    lines = parse()
    chunks = index().chunks()
    runs = max(1, 200_000 // size)
    costs = {stage.__name__: cpu_of(stage, runs) for stage in (parse, index, fold)}
    whole = cpu_of(lambda: rebuild(policy, rows), runs)
    return costs | {"the rest": whole - sum(costs.values()), "in all": whole}


def print_profile(sizes: Sequence[int]) -> None:
    collect_seldom()
    print("CPU µs for each step of 100 chunks")
    for size, name in product(sizes, VOCABULARIES):
        costs = [f"{stage} {cost * 100 / size:.1f}" for stage, cost in stages(codec_for(name), size).items()]
        print(f"{name:8}{size:10,}  {', '.join(costs)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", metavar="CHUNKS", type=int, nargs="*", help="multiples of 100")
    parser.add_argument("--quick", action="store_true", help="small sizes, short samples and one version of the peer")
    parser.add_argument("--profile", action="store_true", help="instead, the stages of our side on mixed replies")
    arguments = parser.parse_args()
    sizes = arguments.sizes or (QUICK_SIZES if arguments.quick else SIZES)
    if any(size <= 0 or size % 100 for size in sizes):
        parser.error("each size must be a positive multiple of 100")
    if arguments.profile:
        print_profile(sizes)
        return
    print(f"{'corpus':24}{'chunks':>10}{'M chunks/s':>12}{'peer':>7}{'ratio':>8}")
    for result in results(sizes, quick=arguments.quick):
        rates = f"{result.rate / 1e6:12.2f}{result.peer_rate / 1e6:7.2f}{result.ratio:7.2f}x"
        print(f"{result.corpus:24}{result.chunks:10,}{rates}", flush=True)


if __name__ == "__main__":
    main()
