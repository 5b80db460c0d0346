"""Fuzz one parser with atheris: `uv run --with atheris python -m tests.fuzz frames|requests|codecs [SECONDS]`.

What it finds is written to `tests/fuzz/found`, where the tests replay it.
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["perdure"]):
    from tests.fuzz.mutate import mutate_json
    from tests.fuzz.targets import TARGETS, seeds


def mutate(data, limit, seed):
    changed = mutate_json(data, seed) if seed % 2 else None
    return changed[:limit] if changed else atheris.Mutate(data, limit)


if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
    sys.exit(__doc__)
name, seconds = sys.argv[1], sys.argv[2] if len(sys.argv) > 2 else 600
corpus = Path(tempfile.mkdtemp(prefix="perdure-fuzz-"))
for number, seed in enumerate(seeds(name)):
    (corpus / str(number)).write_bytes(seed)
found = Path(__file__).parent / "found"
options = [f"-max_total_time={seconds}", "-max_len=4096", "-timeout=20", f"-artifact_prefix={found}/{name}-"]
atheris.Setup([sys.argv[0], *options, str(corpus)], TARGETS[name], custom_mutator=mutate)
atheris.Fuzz()
