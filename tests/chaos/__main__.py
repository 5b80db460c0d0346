"""`python -m tests.chaos`: exits with 1 unless every check counts 0."""

import sys
import time

import click

from tests.chaos.audit import is_p99, percentile
from tests.chaos.plants import PLANTS
from tests.chaos.run import run


@click.command(context_settings={"show_default": True})
@click.option("--seed", default=1)
@click.option("--nodes", default=3, type=click.IntRange(2))
@click.option("--conversations", default=50)
@click.option("--errands", default=12, help="More conversations, with children, steering, waits and timers.")
@click.option("--faults", default=200)
@click.option("--lease", default=2.0, help="The nodes' --lease, which bounds the failover from a frozen one.")
@click.option("--checkpoint-turns", default=3, help="Turns between checkpoints. Few, so that faults meet many.")
@click.option("--patience", default=60.0, help="Seconds after the last fault until a turn counts as stuck.")
@click.option("--plant", type=click.Choice(list(PLANTS)), help="A bug to plant, to see a check fail.")
def main(**settings):
    """Kill, freeze and stop real nodes and restart their Postgres, while clients talk to an agent with tools."""
    began = time.monotonic()
    report = run(**settings)
    for name, counts in report.counts.items():
        print(f"{name}: {', '.join(f'{count} {what}' for what, count in counts.most_common())}")
    print(f"\n{'gap at a surviving viewer, ms':<30}{'viewers':>8}{'p50':>7}{'p90':>7}{'p99':>7}{'max':>7}")
    p99 = {}
    for kind, gaps in sorted(report.gaps.items()):
        p99[kind] = percentile(gaps, 99)
        cells = "".join(
            f"{1000 * gap:>7.0f}" for gap in (percentile(gaps, 50), percentile(gaps, 90), p99[kind], max(gaps))
        )
        print(f"{kind:<30}{len(gaps):>8}{cells}")
    print()
    sound = is_p99(p99.get("SIGKILL"), report.gaps.get("SIGKILL", []))
    failures = report.failures | {"missing or wrong p99 gaps after SIGKILL": int(not sound)}
    for name, count in failures.items():
        print(f"{count} {name}")
    print(f"\nseed {settings['seed']}, {time.monotonic() - began:.0f} s")
    sys.exit(any(failures.values()))


main()
