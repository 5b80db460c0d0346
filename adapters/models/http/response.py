"""A provider's response, whichever way it came."""

from collections.abc import Callable, Mapping
from typing import Protocol, TypeAlias

from perdure.adapters.models.model import ModelError

CONNECT_SECONDS = 10
"""The only timeout of a request. Silence after that is for the stall watchdog to judge."""

Take: TypeAlias = Callable[[bytes], bool]
"""Takes the next bytes of a body, and returns whether the reading is to stop for now. It must not raise."""


class Response(Protocol):
    can_wait: bool
    """Set by the reader once the first output has come. On a busy node, the rest may wait for the next commit."""

    @property
    def url(self) -> str: ...

    @property
    def status(self) -> int: ...

    @property
    def headers(self) -> Mapping[str, str]:
        """By lower-case name."""

    @property
    def request_headers(self) -> Mapping[str, str]: ...

    async def read(self, take: Take) -> bool:
        """Give the body to `take` until that says to stop, or the body ends. Returns whether it has ended."""

    async def aclose(self) -> None: ...


def lost(how: str, *, transient: bool = True) -> ModelError:
    return ModelError(f"the connection to the provider failed ({how})", transient=transient)
