"""The first step of every route: which agent is meant, who asks, and whether the app's hooks let them.

Whose conversation it is, is not decided here. The user goes with each input, read and viewer, and the core decides.
"""

from typing import Any, NamedTuple

from attrs import evolve
from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

from perdure.adapters.asgi.access import Guard, is_local, user_of
from perdure.adapters.definition import Definition
from perdure.adapters.hooks import Access, Action, Hook
from perdure.adapters.runtime.process import ShuttingDown
from perdure.adapters.runtime.runtime import Runtime
from perdure.core.wire.checks import check_id
from perdure.core.wire.cloudflare import name_in_url
from perdure.storage import Key


class Visit(NamedTuple):
    key: Key
    caller: Any
    user: str | None
    """None in an app whose conversations do not belong to people."""


class Door(Struct, frozen=True):
    runtime: Runtime
    guard: Guard
    authorize: Hook[Access, Any] | None
    user: Hook[HTTPConnection, str | None] | None

    def agent(self, connection: HTTPConnection) -> Definition:
        name = connection.path_params["agent"]
        agents = self.runtime.agents
        if name in agents:
            return agents[name]
        alike = [agent for agent in agents.values() if name_in_url(agent.name) == name]
        if len(alike) != 1:
            raise HTTPException(404, f"There is no agent named {name[:64]!r}.")
        return alike[0]

    async def to_conversation(self, connection: HTTPConnection, action: Action, name: str | None = None) -> Visit:
        agent = self.agent(connection)
        name = check_id(connection.path_params["conversation"] if name is None else name, "conversation name")
        access = await self._access(connection, agent, name, action)
        if action in ("update", "delete") and access.user is None:
            # A hook may be older than these actions, and allow what it does not know. A socket could always do as much.
            await self._caller(agent, evolve(access, action="connect"))
        return Visit((agent.name, name), await self._caller(agent, access), access.user)

    async def allows(self, connection: HTTPConnection, action: Action, name: str) -> bool:
        try:
            await self.to_conversation(connection, action, name)
        except HTTPException:
            return False
        return True

    async def to_own_data(self, connection: HTTPConnection, action: Action) -> str | None:
        """The user whose list or usage is meant. None means everyone's, which only this machine gets, with no hooks."""
        agent = self.agent(connection)
        access = await self._access(connection, agent, "", action)
        has_hook = (agent.authorize or self.authorize) is not None
        is_development = not has_hook and not self.guard.open and is_local(connection)
        if access.user is None and (action == "erase" or not is_development):
            raise HTTPException(403, "This route needs to know who the user is. Give the app a user= hook.")
        if action == "erase" and not has_hook:
            raise HTTPException(403, "Erasing also removes the user's usage, so an authorize hook must allow it.")
        await self._caller(agent, access)
        return access.user

    async def to_metrics(self, connection: HTTPConnection) -> None:
        """Being a user is no reason to see them."""
        for agent in self.runtime.agents.values():
            access = self._asking(connection, agent, "", "metrics")
            await self.guard.identify(agent.authorize or self.authorize, access)

    async def _access(self, connection: HTTPConnection, agent: Definition, name: str, action: Action) -> Access:
        hook = agent.user or self.user
        user = await user_of(hook, connection, agent.name) if hook else None
        return self._asking(connection, agent, name, action, user)

    def _asking(
        self, connection: HTTPConnection, agent: Definition, name: str, action: Action, user: str | None = None
    ) -> Access:
        resources = self.runtime.resources(agent)
        return Access(
            agent=agent.name, conversation=name, action=action, request=connection, user=user, resources=resources
        )

    async def _caller(self, agent: Definition, access: Access) -> Any:
        authorize = agent.authorize or self.authorize
        needs_no_check = access.user is not None and authorize is None
        caller = True if needs_no_check else await self.guard.identify(authorize, access)
        if self.runtime.node.process.closing:
            raise ShuttingDown
        return access.user if access.user is not None and caller is True else caller
