"""An agent as another's tool."""

from collections.abc import Iterable

from perdure.adapters.definition import Definition
from perdure.adapters.tools import Tool, Wait, takes_context


class SubAgent(Tool):
    """Its call only names the child and the task. The core starts the child, and hears of its end."""

    def __init__(
        self, agent: Definition, description: str, *, name: str | None, needs_approval: bool, timeout: float | None
    ) -> None:
        async def delegate(task: str) -> Wait:
            return Wait(timeout, child=stored_name(agent), task=task, harmless=_is_harmless(agent))

        super().__init__(
            delegate,
            name=name or agent.name.replace(".", "_"),
            description=description,
            idempotent=True,
            needs_approval=needs_approval,
        )
        self.agent = agent


def stored_name(agent: Definition) -> str:
    """No route takes a name with a slash, so no client can reach a child."""
    return f"{agent.name}/child"


def descendants(agents: Iterable[Definition]) -> dict[str, Definition]:
    """Every agent that these have as a tool, at any depth, by its stored name."""
    found: dict[str, Definition] = {}
    unseen = list(agents)
    while unseen:
        for child in _children(unseen.pop()):
            if stored_name(child) not in found:
                found[stored_name(child)] = child
                unseen.append(child)
            elif found[stored_name(child)] is not child:
                raise ValueError(f"Two sub-agents are named {child.name!r}.")
    return found


def _children(agent: Definition) -> list[Definition]:
    return [tool.agent for tool in agent.tools.values() if isinstance(tool, SubAgent)]


def _is_harmless(agent: Definition) -> bool:
    """Whether the agent is known to have no side effect that must not be repeated."""
    family = [agent, *descendants([agent]).values()]
    has_unknown_tools = any(one.producer or one.servers or one.prepare_call or one.prepare_step for one in family)
    return not has_unknown_tools and all(_is_harmless_tool(tool) for one in family for tool in one.tools.values())


def _is_harmless_tool(tool: Tool) -> bool:
    """A tool with a context may be idempotent only through its key or its inner steps. A new child has new ones."""
    return tool.idempotent and not tool.has_effect and not takes_context(tool.function)
