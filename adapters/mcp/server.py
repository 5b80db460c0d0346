"""An MCP server among an agent's tools."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, TypeAlias
from urllib.parse import urlsplit

from attrs import field, frozen

from perdure.adapters.tools import DEFAULT_TIMEOUT, is_tool_name
from perdure.core.policy import check_flag, check_seconds

if TYPE_CHECKING:
    from httpx2 import Auth

Pairs: TypeAlias = tuple[tuple[str, str], ...]
Gate: TypeAlias = Callable[[str, dict[str, Any]], Any]
"""Given a tool's name and a call's arguments, says whether the call needs approval. Sync or async."""


@frozen
class Http:
    url: str = field(repr=False)
    headers: Pairs = field(repr=False)
    auth: "Auth | None" = field(repr=False)

    def __str__(self) -> str:
        """Only the host and the port: any other part of a URL may hold a key."""
        return urlsplit(self.url).netloc.rpartition("@")[2]


@frozen
class Stdio:
    command: tuple[str, ...] = field(repr=False)
    env: Pairs = field(repr=False)
    cwd: str | None

    def __str__(self) -> str:
        """Only the program: its arguments may hold a key."""
        return os.path.basename(self.command[0])


Address: TypeAlias = Http | Stdio


class Mcp:
    """The tools of a server: at a URL, or started with a command. See `docs/mcp.md` for each setting."""

    def __init__(
        self,
        server: str | Sequence[str | os.PathLike[str]],
        *,
        tools: Collection[str] | None = None,
        prefix: str = "",
        needs_approval: bool | Collection[str] | Gate = False,
        idempotent: Collection[str] = (),
        trust_hints: bool = False,
        timeout: float | None = DEFAULT_TIMEOUT,
        headers: Mapping[str, str] | None = None,
        auth: "Auth | None" = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
    ) -> None:
        if find_spec("mcp") is None:
            raise ImportError("Mcp needs the official SDK. Install perdure[mcp].")
        self.address: Address
        if isinstance(server, str):
            if env or cwd:
                raise ValueError("env= and cwd= are for a server that is given as a command, not as a URL.")
            self.address = Http(_checked_url(server), _pairs("headers", headers), auth)
        else:
            if headers or auth:
                raise ValueError("headers= and auth= are for a server that is given as a URL, not as a command.")
            self.address = Stdio(_checked_command(server), _pairs("env", env), os.fspath(cwd) if cwd else None)
        if prefix and not is_tool_name(prefix):
            raise ValueError(f"prefix= takes letters, digits, _ or -, not {prefix!r}.")
        check_flag("trust_hints", trust_hints)
        if timeout is not None:
            check_seconds("timeout", timeout)
        self.tools = None if tools is None else _names("tools", tools)
        self.prefix = prefix
        self.needs_approval: bool | frozenset[str] | Gate
        if isinstance(needs_approval, bool) or callable(needs_approval):
            self.needs_approval = needs_approval
        else:
            self.needs_approval = _names("needs_approval", needs_approval)
        self.idempotent = _names("idempotent", idempotent)
        self.trust_hints = trust_hints
        self.timeout = timeout

    def __repr__(self) -> str:
        return f"<Mcp {self.address}>"


def _checked_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError('Mcp takes an http:// or https:// URL, or a command as a list, such as ["python", "a.py"].')
    return url


def _checked_command(command: object) -> tuple[str, ...]:
    if not (isinstance(command, Sequence) and command and all(isinstance(word, str | os.PathLike) for word in command)):
        raise TypeError('Mcp takes a URL, or a command as a list of strings, such as ["python", "a.py"].')
    return tuple(map(os.fspath, command))


def _pairs(setting: str, given: Mapping[str, str] | None) -> Pairs:
    for name, value in (given or {}).items():
        if not isinstance(value, str):
            raise TypeError(f"{setting}= takes strings, and the value of {name!r} is {type(value).__name__}.")
    return tuple(sorted((given or {}).items()))


def _names(setting: str, names: object) -> frozenset[str]:
    if isinstance(names, str) or not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{setting}= takes a list of the server's names for its tools, not {names!r}.")
    return frozenset(names)
