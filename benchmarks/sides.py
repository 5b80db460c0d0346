"""The servers under test, and their probe. A server has one core, and everything else shares another."""

import json
import os
import shlex
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from benchmarks import peer
from benchmarks.provider import Provider
from tests.support.ports import free_port
from tests.support.postgres import Postgres

ROOT = Path(__file__).parents[1]
PORT = free_port()
LEDGER_PORT = free_port()
SERVER_CORE = min(os.sched_getaffinity(0))
PROBE_CORE = max(os.sched_getaffinity(0))
TICKS = os.sysconf("SC_CLK_TCK")
PERDURE = f"{shlex.quote(sys.executable)} -m perdure.adapters"
HTTPS_AGENT = "benchmarks.https_agent:agent"


@dataclass(frozen=True)
class Side:
    name: str
    command: Callable[[], str]
    """Gives the shell command of a server with an empty store."""
    options: tuple[str, ...] = ()
    postgres: Postgres | None = None
    environment: Mapping[str, str] = field(default_factory=dict)


def serve(store: str, target: str = "benchmarks.probe_agent:agent", port: int = PORT) -> str:
    return f"{PERDURE} serve {target} --port {port} --store {store}"


SQLITE_STORE = "sqlite:///$STATE_DIR/chat.db"
RAW = Side("Peer, Raw", lambda: "benchmarks/peer/serve.sh aichat")
SQLITE = Side("Perdure, SQLite", lambda: serve(SQLITE_STORE))


def calling(provider: Provider, side: Side, model: str = "OpenAIChat") -> Side:
    """The side, told where the provider is and to trust it. `model` is the adapter of `HTTPS_AGENT`."""
    environment = {
        "PROVIDER": provider.address,
        "SSL_CERT_FILE": str(provider.ca_file),
        "no_proxy": "127.0.0.1",
        "BENCHMARK_MODEL": model,
        "OPENAI_BASE_URL": f"https://{provider.address}/v1",
        "OPENAI_API_KEY": "benchmark",
        "ANTHROPIC_BASE_URL": f"https://{provider.address}",
        "ANTHROPIC_API_KEY": "benchmark",
    }
    return replace(side, options=(*side.options, "--provider", str(provider.pid)), environment=environment)


def set_up() -> None:
    peer.install()
    subprocess.run([peer.FOLDER / "build.sh"], check=True, capture_output=True)
    os.sched_setaffinity(0, {PROBE_CORE})


@contextmanager
def on_postgres() -> Iterator[Side]:
    with Postgres(fsync=True) as postgres:
        yield Side("Perdure, Postgres", lambda: serve(postgres.create_database()), postgres=postgres)


def probe(side: Side, mode: str, *flags: str, **options: object) -> dict[str, float]:
    """The median of each figure over the probe's runs. Raises if any delivered text was not exact."""
    given = [word for name, value in options.items() for word in (f"--{name}", str(value))]
    server = f"taskset -c {SERVER_CORE} {side.command()}"
    command = ["node", peer.FOLDER / "probe.mjs", mode, "--url", f"http://127.0.0.1:{PORT}", "--cmd", server]
    command += ["--ledger", str(LEDGER_PORT), *side.options, *flags, *given]
    environment = {**os.environ, "PORT": str(PORT), "LEDGER_PORT": str(LEDGER_PORT), **side.environment}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or each start would compile the server again
    before = postgres_cpu(side.postgres)
    output = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    rows = [row for row in map(json.loads, output.stdout.splitlines()) if "median" not in row]
    wrong = [row for row in rows if "error" in row or not _exact(row)]
    if wrong or not rows:
        raise RuntimeError(f"{side.name}, {mode} {options}: {wrong[0] if wrong else output.stderr}")
    figures = {
        name: statistics.median(row[name] for row in rows) for name, value in rows[0].items() if _is_number(value)
    }
    most_lost = max(row.get("lost", 0) for row in rows)
    return figures | {"mostLost": most_lost, "postgresCpu": postgres_cpu(side.postgres) - before}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _exact(row: dict) -> bool:
    if "finalOk" in row:
        return row["finalOk"] and row.get("exact", True) and row.get("unattended", True)
    return row["exact"] is True or (_is_number(row["exact"]) and row["exact"] == row["conns"])


def postgres_cpu(postgres: Postgres | None) -> float:
    """Seconds used by the cluster's processes, living and ended."""
    if postgres is None:
        return 0.0
    children = Path(f"/proc/{postgres.pid}/task/{postgres.pid}/children").read_text().split()
    ticks = 0
    for pid in (*children, postgres.pid):
        try:
            ticks += sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[11:15]))
        except FileNotFoundError:  # it has just ended, and now counts among its parent's children
            continue
    return ticks / TICKS
