"""Cloudflare Agents from npm, which the benchmarks compare with."""

import shutil
import subprocess
from pathlib import Path

FOLDER = Path(__file__).parent


def install() -> None:
    """Install the peer's packages, unless that was done since `package.json` last changed."""
    if not (shutil.which("node") and shutil.which("npm")):
        raise SystemExit("The peer needs Node 22.15 or later, with npm: see https://nodejs.org/en/download")
    installed = FOLDER / "node_modules" / ".installed"
    if not installed.exists() or installed.stat().st_mtime < (FOLDER / "package.json").stat().st_mtime:
        options = ["--legacy-peer-deps", "--no-package-lock", "--no-audit", "--no-fund", "--loglevel=error"]
        subprocess.run(["npm", "install", *options], cwd=FOLDER, check=True, stdout=subprocess.DEVNULL)
        installed.touch()
