"""Node, and the npm packages of a folder."""

import fcntl
import hashlib
import re
import shutil
import subprocess
from pathlib import Path

from tests.support.programs import missing

OLDEST = 22


def find_node():
    """The path of a recent enough `node` that has `npm` beside it."""
    node = shutil.which("node")
    version = subprocess.run([node, "--version"], capture_output=True, text=True).stdout if node else ""
    major = re.match(r"v(\d+)", version)
    if not major or int(major[1]) < OLDEST or not shutil.which("npm"):
        missing(f"Node {OLDEST} or later, with npm", "see https://nodejs.org/en/download")
    return node


def npm_install(folder: Path, *options):
    """Install a folder's packages, unless its `package.json` is as it was last time. Returns `node`."""
    node, manifest, stamp = find_node(), folder / "package.json", folder / "node_modules" / ".installed"
    wanted = hashlib.sha256(manifest.read_bytes()).hexdigest()
    with manifest.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # other test processes may want the same folder
        if not stamp.exists() or stamp.read_text() != wanted:
            command = ["npm", "install", "--no-package-lock", "--no-audit", "--no-fund", *options]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            assert done.returncode == 0, f"npm install failed in {folder}:\n{done.stderr[-3000:]}"
            stamp.write_text(wanted)
    return node
