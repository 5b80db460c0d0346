"""The SQLite journal against writing straight to `log`: `python -m benchmarks.journal`. Needs Linux and `cc`.

Each stream makes 50 tokens a second, and the writes have the runtime's shape: one row for each stream in a group
commit, the same rest between commits, and 64 rows packed into one. A slow disk is a library preloaded into the
measuring process, which makes each sync sleep for a fixed time, plus a time for each byte written since the last one.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import trio

from perdure.core.log import Append, Row
from perdure.storage import Write, open_store

RATE = 50
PACK_ROWS = 64
TOKEN = b'\n{"type":"text-delta","id":"0","delta":"word "}'
HEADER = b'{"t":"output","offset":1000}'
HISTORY = [Row(seq, True, bytes(100)) for seq in range(1, 201)]
"""With some history, as in any real store, two conversations do not share a page of the index."""
DISKS = {
    "0 ms": (0, 0),
    "1 ms": (1_000_000, 0),
    "5 ms": (5_000_000, 0),
    "10 ms": (10_000_000, 0),
    "1 ms, and 125 MB/s": (1_000_000, 8),
}
"""Nanoseconds added to each sync, and for each byte."""

SLOW_DISK = """
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static long unsynced;

ssize_t pwrite64(int file, const void *bytes, size_t count, off64_t offset) {
    unsynced += count;
    return syscall(SYS_pwrite64, file, bytes, count, offset);
}

static int delayed(long call, int file) {
    long delay = PER_SYNC + PER_BYTE * unsynced;
    unsynced = 0;
    nanosleep(&(struct timespec){delay / 1000000000, delay % 1000000000}, 0);
    return syscall(call, file);
}

int fsync(int file) { return delayed(SYS_fsync, file); }
int fdatasync(int file) { return delayed(SYS_fdatasync, file); }
"""


class Straight(Append):
    """An append that the store will not put in its journal. It causes no other work."""

    only_adds_rows = False


class Stream:
    def __init__(self, key, epoch, dice):
        self.key = key
        self.epoch = epoch
        self.seq = len(HISTORY)
        self.pack_seq = len(HISTORY)
        self.tokens = 0
        self.packed_tokens = 0
        self.phase = dice.random()
        self.pack_after = dice.randrange(1, PACK_ROWS + 1)  # so that the streams do not all pack at once

    def write(self, elapsed, kind):
        """The tokens that have arrived since the last write, or None."""
        arrived = int(elapsed * RATE + self.phase) - self.tokens
        if not arrived:
            return None
        self.tokens += arrived
        self.seq += 1
        if self.seq - self.pack_seq <= self.pack_after:
            return Write(self.key, self.epoch, kind([Row(self.seq, False, HEADER + TOKEN * arrived)]))
        packed = Row(self.seq, False, HEADER + TOKEN * (self.tokens - self.packed_tokens))
        append = kind([packed], drops=[(self.pack_seq + 1, self.seq)])
        self.pack_seq = self.seq
        self.packed_tokens = self.tokens
        self.pack_after = PACK_ROWS
        return Write(self.key, self.epoch, append)


def bytes_written():
    counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counters["wchar"])


async def measure(url, count, kind, seconds):
    dice = random.Random(0)
    rest = min(0.05, max(0.004, 250e-6 * count))
    latencies = []
    async with open_store(url) as store:
        claims = await store.claim({("agent", f"{number}"): 0 for number in range(count)})
        streams = [Stream(key, claim.epoch, dice) for key, claim in claims.items()]
        await store.commit([Write(each.key, each.epoch, Append(HISTORY, status="running")) for each in streams])

        started = trio.current_time()
        written = bytes_written()
        cpu = 0.0
        while trio.current_time() < started + seconds:
            now = trio.current_time()
            writes = list(filter(None, (stream.write(now - started, kind) for stream in streams)))
            if writes:
                cpu_before = time.process_time()
                before = time.perf_counter()
                await store.commit(writes)
                latencies.append(time.perf_counter() - before)
                cpu += time.process_time() - cpu_before
            await trio.sleep_until(now + rest)
        written = bytes_written() - written
    tokens = sum(stream.tokens for stream in streams)
    p95 = statistics.quantiles(latencies, n=20)[-1]
    return [statistics.median(latencies) * 1e3, p95 * 1e3, cpu / tokens * 1e6, written / tokens]


def build_slow_disk(folder, per_sync, per_byte):
    library = folder / f"slow-{per_sync}.so"
    costs = [f"-DPER_SYNC={per_sync}L", f"-DPER_BYTE={per_byte}L"]
    subprocess.run(["cc", "-shared", "-fPIC", *costs, "-o", library, "-xc", "-"], input=SLOW_DISK.encode(), check=True)
    return library


@click.command()
@click.option("--seconds", default=4.0, show_default=True, help="How long each case runs.")
@click.option("--case", type=(int, bool), hidden=True)
def main(seconds, case):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if case:
            count, journal = case
            url = f"sqlite:///{folder / 'store.db'}"
            print(json.dumps(trio.run(measure, url, count, Append if journal else Straight, seconds)))
            return
        print("Each cell: with the journal / straight to the log.\n")
        print("| Sync delay | Streams | Commit, median ms | Commit, p95 ms | CPU a token, µs | Written a token, B |")
        print("|---|---|---|---|---|---|")
        for disk, costs in DISKS.items():
            preload = {"LD_PRELOAD": str(build_slow_disk(folder, *costs))} if any(costs) else {}
            for count in (1, 100, 1000):
                command = [sys.executable, "-m", "benchmarks.journal", f"--seconds={seconds}", "--case", f"{count}"]
                both = [subprocess.check_output([*command, way], env=os.environ | preload) for way in ("yes", "no")]
                columns = zip(*map(json.loads, both), (1, 1, 1, 0), strict=True)
                cells = [f"{one:,.{digits}f} / {other:,.{digits}f}" for one, other, digits in columns]
                print(f"| {disk} | {count:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
