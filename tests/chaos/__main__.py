"""`python -m tests.chaos`: exits with 1 unless every check counts 0."""

import sys
import time

import click

from tests.chaos.plants import PLANTS
from tests.chaos.run import run


@click.command(context_settings={"show_default": True})
@click.option("--seed", default=1)
@click.option("--nodes", default=3, type=click.IntRange(2))
@click.option("--conversations", default=50)
@click.option("--faults", default=200)
@click.option("--lease", default=2.0, help="The nodes' --lease, which bounds the failover from a frozen one.")
@click.option("--patience", default=60.0, help="Seconds after the last fault until a turn counts as stuck.")
@click.option("--plant", type=click.Choice(list(PLANTS)), help="A bug to plant, to see a check fail.")
def main(**settings):
    """Kill, freeze and stop real nodes and restart their Postgres, while clients talk to an agent with tools."""
    began = time.monotonic()
    report = run(**settings)
    for name, counts in report.counts.items():
        print(f"{name}: {', '.join(f'{count} {what}' for what, count in counts.most_common())}")
    print(f"\n{'gap at a surviving viewer, ms':<30}{'viewers':>8}{'p50':>7}{'p90':>7}{'p99':>7}{'max':>7}")
    for kind, gaps in sorted(report.gaps.items()):
        gaps.sort()
        cells = "".join(f"{1000 * gaps[round(share * (len(gaps) - 1))]:>7.0f}" for share in (0.5, 0.9, 0.99, 1))
        print(f"{kind:<30}{len(gaps):>8}{cells}")
    print()
    for name, count in report.failures.items():
        print(f"{count} {name}")
    print(f"\nseed {settings['seed']}, {time.monotonic() - began:.0f} s")
    sys.exit(any(report.failures.values()))


main()
