"""`python -m tests.simulation --seeds 100000` runs seeds. `--seed N` prints one as a transcript."""

import sys
import time
from collections import Counter

import click

from tests.simulation.seeds import simulate


@click.command()
@click.option("--seed", type=int, help="Replay this seed, with every step, event and command.")
@click.option("--seeds", default=1000, show_default=True, help="How many seeds to run.")
@click.option("--first", default=0, show_default=True, help="The seed to begin with.")
def main(seed: int | None, seeds: int, first: int) -> None:
    """Run the core under faults, and check every guarantee."""
    if seed is not None:
        simulate(seed, print)
        return
    counts, failures = Counter[str](), 0
    for seed in range(first, first + seeds):
        try:
            counts.update(simulate(seed))
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {type(error).__name__}: {error}", flush=True)
    for name, count in sorted(counts.items()):
        print(f"{count:>12,}  {name}")
    print(f"{seeds:,} seeds, {failures} failed, {time.process_time():.0f} s of CPU")
    sys.exit(bool(failures))


main()
