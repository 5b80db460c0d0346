"""A real, small model on loopback: SmolLM2-135M-Instruct under llama.cpp.

`python -m tests.support.llama` builds it once, with micromamba and uv. Tests that use it run when
PERDURE_REAL_MODEL=1.
"""

import http.client
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.support.ports import free_port

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE = Path(__file__).parents[2] / ".cache" / "llama"
PROGRAMS = CACHE / "env" / "bin"
WEIGHTS = CACHE / "model.gguf"
HOW_TO_BUILD = "run `uv run python -m tests.support.llama` once"


def build():
    if not (PROGRAMS / "llama-server").exists():
        if not shutil.which("micromamba"):
            sys.exit("llama.cpp comes from conda-forge: install micromamba and run this again")
        run("micromamba", "create", "--yes", "--prefix", PROGRAMS.parent, "-c", "conda-forge", "llama.cpp=*=cpu*")
    if not WEIGHTS.exists():
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            full, quantized = Path(scratch, "f16.gguf"), Path(scratch, "q8.gguf")
            needs = [f"--with={name}" for name in ("gguf", "huggingface_hub", "ml_dtypes", "numpy", "safetensors")]
            converter = Path(__file__).with_name("convert_to_gguf.py")
            run("uv", "run", "--no-project", "--isolated", *needs, "python", "-P", converter, REPOSITORY, full)
            run(PROGRAMS / "llama-quantize", full, quantized, "q8_0", "1")
            quantized.rename(WEIGHTS)


def run(*command):
    subprocess.run(command, check=True)


class Llama:
    """A running llama-server. `url` is the `base_url` for `OpenAIChat`, and `origin` the one for `Anthropic`."""

    def __enter__(self):
        if not WEIGHTS.exists():
            raise FileNotFoundError(f"{WEIGHTS} is missing: {HOW_TO_BUILD}")
        self._port = free_port()
        self.origin = f"http://127.0.0.1:{self._port}"
        self.url = f"{self.origin}/v1"
        log = CACHE / "server.log"
        options = f"--host 127.0.0.1 --port {self._port} --threads 1 --ctx-size 2048 --parallel 1".split()
        options += ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]  # conda-forge's build is slow at half precision
        with log.open("wb") as output:
            command = [PROGRAMS / "llama-server", "--model", WEIGHTS, *options]
            self._process = subprocess.Popen(command, stdout=output, stderr=output)
        try:
            deadline = time.monotonic() + 60
            while not self._is_healthy():
                if self._process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"llama-server did not start: see {log}")
                time.sleep(0.1)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def _is_healthy(self):
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=5)
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False
        finally:
            connection.close()


@pytest.fixture(scope="session")
def llama():
    if os.environ.get("PERDURE_REAL_MODEL") != "1":
        pytest.skip(f"needs a real model: {HOW_TO_BUILD}, then set PERDURE_REAL_MODEL=1")
    with Llama() as server:
        yield server


if __name__ == "__main__":
    build()
    print("Ready. Set PERDURE_REAL_MODEL=1 to run the tests that use it.")
