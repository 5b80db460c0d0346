"""An HTTPS provider in a process of its own, on loopback, with a certificate from a CA made for the run."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Provider:
    pid: int
    address: str
    ca_file: Path


@contextmanager
def running() -> Iterator[Provider]:
    import trustme

    with tempfile.TemporaryDirectory() as folder:
        ca = trustme.CA()
        ca_file = Path(folder, "ca.pem")
        ca.cert_pem.write_to_path(ca_file)
        certificate = Path(folder, "provider.pem")
        ca.issue_cert("127.0.0.1", "provider.test").private_key_and_cert_chain_pem.write_to_path(certificate)
        command = [sys.executable, "-m", "benchmarks.provider", certificate]
        with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE) as process:
            try:
                yield Provider(process.pid, f"127.0.0.1:{int(process.stdout.readline())}", ca_file)
            finally:
                process.kill()
