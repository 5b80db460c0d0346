"""`python -m tests.simulation --seeds 10000` runs seeds. `--seed N` prints one as a transcript."""

import sys
import time
from collections import Counter
from math import inf

import click

from tests.simulation.seeds import simulate


@click.command()
@click.option("--seed", type=int, help="Replay this seed, with every step, event and command.")
@click.option("--seeds", default=1000, show_default=True, help="How many seeds to run.")
@click.option("--first", default=0, show_default=True, help="The seed to begin with.")
@click.option("--minutes", default=inf, help="Stop after this long, even if seeds are left.")
def main(seed: int | None, seeds: int, first: int, minutes: float) -> None:
    """Run the shipped runtime under faults, and check every guarantee."""
    if seed is not None:
        simulate(seed, print)
        return
    deadline = time.monotonic() + 60 * minutes
    counts = Counter[str]()
    ran = 0
    failures = 0
    while ran < seeds and time.monotonic() < deadline:
        try:
            counts.update(simulate(first + ran))
        except Exception as error:
            failures += 1
            print(f"seed {first + ran}: {type(error).__name__}: {error}", flush=True)
        ran += 1
    for name, count in sorted(counts.items()):
        print(f"{count:>12,}  {name}")
    print(f"{ran:,} seeds, {failures} failed, {time.process_time():.0f} s of CPU")
    sys.exit(bool(failures))


main()
