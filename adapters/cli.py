"""The `perdure` command. Every option can also come from the environment, as `PERDURE_<OPTION>`."""

import importlib
import logging
import os
import resource
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

import anyio
import click

from perdure.adapters.agent import Agent
from perdure.adapters.asgi.access import is_loopback
from perdure.adapters.asgi.app import App
from perdure.adapters.collector import collect_seldom
from perdure.adapters.metrics import FOLDER_VARIABLE
from perdure.adapters.runtime.runtime import DEFAULT_STORE
from perdure.adapters.telemetry import JsonLines, logger, root_of
from perdure.adapters.trio_server.supervisor import Supervisor
from perdure.adapters.trio_server.worker import Worker, this_worker
from perdure.storage import StoreError, StoreUnavailable

if TYPE_CHECKING:
    from perdure.adapters.trio_server.bridge import Loop

SECONDS = click.FloatRange(0, min_open=True)


def option(flag: str, *names: str, **settings: Any) -> Callable[[Any], Any]:
    variable = "PERDURE_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *names, envvar=variable, show_envvar=True, show_default=True, **settings)


@click.group()
@click.version_option(package_name="perdure")
def main() -> None:
    """LLM chat turns that survive a reload, a dropped socket, a deploy and kill -9."""
    collect_seldom()


@main.command()
@click.argument("targets", metavar="MODULE:AGENT...", nargs=-1, required=True)
@option("--host", default="127.0.0.1", help="Anything but loopback needs a user or authorize hook, or --open.")
@option("--port", default=8787, type=click.IntRange(0, 65535))
@option("--store", default=DEFAULT_STORE, help="sqlite:///FILE or postgresql://...")
@option("--workers", type=click.IntRange(1), help="Processes that are replaced if they die. Above 1 needs Postgres.")
@option("--loop", default="asyncio", type=click.Choice(["asyncio", "trio"]), help="What the app's own code runs on.")
@option("--open", is_flag=True, help="Serve anyone who can connect, with no user or authorize hook.")
@option("--allow-origin", "origins", multiple=True, help="A page's origin to serve, such as https://app.example.")
@option("--allow-host", "hosts", multiple=True, help="A name to answer to, as behind a proxy on this machine.")
@option("--max-connections", default=20_000, type=click.IntRange(1), help="Sockets and streams, for each worker.")
@option("--max-turns", default=2_000, type=click.IntRange(1), help="Turns that clients have running, for each worker.")
@option("--max-turns-per-caller", default=100, type=click.IntRange(1), help="The same, for one user or identity.")
@option("--keep-alive", default=15.0, type=SECONDS, help="Seconds between pings or comments on an open link.")
@option("--grace", default=25.0, type=SECONDS, help="Seconds that work under way gets at a shutdown.")
@option("--lease", default=10.0, type=SECONDS, help="Seconds until a silent node loses its conversations.")
@option("--retention", default=600.0, type=SECONDS, help="Seconds that a finished reply's chunks are kept.")
@option("--idle", default=30.0, type=SECONDS, help="Seconds until an unused conversation leaves memory.")
@option("--log-level", default="info", type=click.Choice(["debug", "info", "warning", "error"]))
@option("--log-format", type=click.Choice(["text", "json"]), help="Text on a terminal, otherwise JSON lines.")
def serve(
    targets: Sequence[str],
    host: str,
    port: int,
    store: str,
    workers: int | None,
    loop: "Loop",
    hosts: Sequence[str],
    log_level: str,
    log_format: str | None,
    **settings: Any,
) -> None:
    """Serve agents. MODULE is a file, or a module in the working directory. AGENT may also name a list of agents."""
    _set_up_logs(log_level, log_format)
    worker = this_worker()
    if workers and worker is None:
        if workers > 1 and store.startswith("sqlite"):
            raise click.UsageError("A SQLite file serves one process. --workers needs --store postgresql://...")
        _supervise(host, port, workers, FOLDER_VARIABLE)
    agents = [agent for target in targets for agent in _load(target)]
    unguarded = [agent.name for agent in agents if agent.authorize is None and agent.user is None]
    if unguarded and not settings["open"] and (hosts or not is_loopback(host)):
        raise click.UsageError(
            f"Other machines could reach the agent {unguarded[0]!r}, which has no authorize hook. "
            "Give it Agent(user=...) or Agent(authorize=...), or pass --open to serve anyone."
        )
    try:
        app = App(agents, store, hosts=hosts if hosts or is_loopback(host) else None, **settings)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    _run(app, worker, host, port, loop)


@main.command()
@option("--port", default=8787, type=click.IntRange(0, 65535))
@click.option("--store", help="sqlite:///FILE or postgresql://...  [default: a temporary file]")
@click.option("--base-url", help="An OpenAI-compatible endpoint to use in place of the scripted model.")
@click.option("--model", help="The model's name at that endpoint.")
@click.option("--api-key", envvar="OPENAI_API_KEY", show_envvar=True)
@click.option("--continuation", default="anchor", type=click.Choice(["anchor", "prefill", "restart"]))
def demo(
    port: int, store: str | None, base_url: str | None, model: str | None, api_key: str | None, continuation: Any
) -> None:
    """Serve a chat page with a button that kills the server."""
    _set_up_logs("info", "text")
    if base_url and not model:
        raise click.UsageError("--base-url needs --model, the model's name at that endpoint.")
    worker = this_worker()
    if worker is None:
        _supervise("127.0.0.1", port, 1, "PERDURE_DEMO_FOLDER")
    from perdure.adapters.demo import demo_app
    from perdure.adapters.models import OpenAIChat

    key = api_key or ("none" if base_url else None)
    real = OpenAIChat(model, base_url=base_url, api_key=key, continuation=continuation) if model else None
    app = demo_app(store or f"sqlite:///{os.environ['PERDURE_DEMO_FOLDER']}/demo.db", real)
    _run(app, worker, "127.0.0.1", port)


@main.command()
@click.argument("agent", required=False)
@click.argument("conversation", required=False)
@click.argument("turn", required=False)
@option("--store", default=DEFAULT_STORE, help="sqlite:///FILE or postgresql://...")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")
def inspect(agent: str | None, conversation: str | None, turn: str | None, store: str, as_json: bool) -> None:
    """List conversations, or show the timeline of a conversation's turns. TURN is a turn's or a request's id."""
    import trio

    from perdure.adapters.inspection import report

    with _explained(StoreError, StoreUnavailable, LookupError):
        trio.run(report, store, agent, conversation, turn, as_json, click.echo)


def _load(target: str) -> list[Agent]:
    path, _, name = target.partition(":")
    name = name or "agent"
    folder, module_name = _locate(path)
    sys.path[:0] = [str(folder), os.getcwd()]
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise click.UsageError(f"There is no module {module_name!r} in {folder}.") from None
    if _is_path(path) and not _is_inside(module, folder):
        raise click.UsageError(f"{path} has the name of another module, {module!r}. Rename the file.")
    found = getattr(module, name, None)
    agents: list[Any] = list(found) if isinstance(found, list | tuple) else [found]
    if not agents or not all(isinstance(agent, Agent) for agent in agents):
        raise click.UsageError(f"{module_name}.{name} must be an Agent or a list of them, and is {found!r}.")
    return agents


def _is_path(target: str) -> bool:
    return target.endswith(".py") or "/" in target


def _locate(target: str) -> tuple[Path, str]:
    """The folder to import from, and the module's name there."""
    if not _is_path(target):
        if not all(target.split(".")):
            raise click.UsageError(f"{target!r} is not a module or a file. Write app:agent, or path/to/app.py:agent.")
        return Path.cwd(), target
    file = Path(os.path.abspath(os.path.expanduser(target.removesuffix(".py"))))
    if "." in file.name:
        raise click.UsageError(f"Python cannot import {target}, since its name has a dot. Rename the file.")
    if not (file.with_suffix(".py").is_file() or file.is_dir()):
        raise click.UsageError(f"There is no file {file}.py.")
    folder = file.parent
    while (folder / "__init__.py").exists() and folder not in (Path.cwd(), folder.parent):
        folder = folder.parent
    if file.is_relative_to(Path.cwd()) and "." not in str(file.relative_to(Path.cwd())):
        folder = Path.cwd()
    return folder, ".".join(file.relative_to(folder).parts)


def _is_inside(module: ModuleType, folder: Path) -> bool:
    return Path(getattr(module, "__file__", None) or "/").is_relative_to(folder)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        raise click.ClickException(f"Cannot listen on {host}:{port}: {error.strerror}. Try another --port.") from None


def _supervise(host: str, port: int, workers: int, folder_variable: str) -> NoReturn:
    """The workers share a temporary folder, which they find under this variable."""
    with tempfile.TemporaryDirectory(prefix="perdure-") as folder:
        sys.exit(Supervisor(_listen(host, port), workers, {folder_variable: folder}).run())


def _run(app: App, worker: Worker | None, host: str, port: int, loop: "Loop" = "asyncio") -> None:
    import trio  # not at the top: a supervisor has no use for the server

    from perdure.adapters.trio_server import listen

    def ready() -> socket.socket:
        listener = worker.listener if worker else _listen(host, port)
        if worker is None or worker.announces:
            shown = f"[{host}]" if ":" in host else host
            click.echo(f"Perdure is serving on http://{shown}:{listener.getsockname()[1]}")
        return listener

    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # the usual soft limit of 1,024 is far below --max-connections
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    if worker and worker.is_spare:
        app.runtime.warm()
        anyio.run(anyio.sleep, 0, backend=loop)  # anyio imports a backend at its first use
        worker.wait_for_call()
    collect_seldom()  # again, or a search of all that has been imported since could fall in the middle of a recovery
    with _explained(StoreError, StoreUnavailable):
        trio.run(listen.serve, app, ready, loop)


@contextmanager
def _explained(*kinds: type[Exception]) -> Iterator[None]:
    """Show these errors as a message, with no traceback, however deep in task groups they were raised."""
    try:
        yield
    except Exception as error:
        root = root_of(error)
        if isinstance(root, (*kinds, click.ClickException)):
            raise click.ClickException(str(root)) from None
        raise root from root.__cause__


def _set_up_logs(level: str, format: str | None) -> None:
    handler = logging.StreamHandler()
    as_text = format == "text" or (format is None and sys.stderr.isatty())
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s") if as_text else JsonLines())
    logger.addHandler(handler)
    logger.setLevel(level.upper())
    logger.propagate = False
