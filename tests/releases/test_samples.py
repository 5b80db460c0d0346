"""The Python that the released docs show still runs, unchanged."""

import pkgutil
import subprocess
import sys

import pytest

from tests.releases.stores import FOLDER


@pytest.mark.parametrize("sample", sorted((FOLDER / "samples").iterdir()), ids=lambda sample: sample.stem)
def test_a_released_sample_runs(sample, tmp_path):
    (tmp_path / "sample.py").write_text(sample.read_text())
    result = subprocess.run([sys.executable, "sample.py"], cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stderr


def test_every_name_in_the_released_docs_can_be_imported():
    missing = []
    for name in (FOLDER / "names.txt").read_text().split():
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            missing.append(name)
    assert missing == []
