"""The working tree's packages, for uv to install from. A build would leave its files in the tree itself."""

import shutil

from tests.support.programs import missing
from tests.support.server import ROOT


def copy_of_the_source(folder):
    if not shutil.which("uv"):
        missing("uv", "see the README")
    for package in ("core", "storage", "adapters"):
        shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder
