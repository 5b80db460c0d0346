"""What spans conversations: lists, sums of usage, and erasing all that one person has."""

import math
from collections.abc import Collection, Mapping
from datetime import datetime
from functools import reduce
from typing import Literal, TypeAlias

import anyio
from attrs import Factory, asdict, frozen
from msgspec import UNSET, UnsetType

from perdure.adapters.chat import Refused, ask_as, new_id
from perdure.adapters.runtime.node import Node
from perdure.core.inputs import Clear
from perdure.core.policy import check_choice, check_count
from perdure.core.wire.details import check_owner
from perdure.storage import Key, Overview, Recency, Store, Sums

Order: TypeAlias = Literal["name", "recent"]
Time: TypeAlias = float | datetime

ERASED_AT_ONCE = 100
"""They share a commit, and on SQLite the scrub that follows it."""
OTHERS_ERASE_SECONDS = 10
"""How long to wait for a conversation's children and its producer. What takes longer is still owed."""


@frozen
class Totals(Sums):
    """The sums over all models, and each model's."""

    by_model: Mapping[str, "Totals"] = Factory(dict)


async def conversations(
    store: Store, agent: str, owner: str | UnsetType, order: Order, after: str | Overview | None, limit: int
) -> list[Overview]:
    check_choice("order", order, Order)
    check_count("limit", limit)
    whose = _whose(owner)
    if order == "recent":
        if isinstance(after, str):
            raise TypeError('With order="recent", after= takes the last overview of a page, not its name.')
        return await store.recent(agent, whose, Recency(after.updated_at, after.name) if after else None, limit)
    name = after.name if isinstance(after, Overview) else after
    if whose is None:
        return await store.conversations(agent, after=None if name is None else (agent, name), limit=limit)
    return await _by_name(store, whose, (agent, name or ""), limit)


async def _by_name(store: Store, owner: str, after: Key, limit: int) -> list[Overview]:
    """The index also has the owner's deleted conversations, and goes on to other agents."""
    agent, _ = after
    found: list[Overview] = []
    while len(found) < limit and after[0] == agent:
        page = await store.belonging_to(owner, after, limit)
        if not page:
            break
        found += [one for one in page if one.agent == agent and one.status != "empty"]
        after = (page[-1].agent, page[-1].name)
    return found[:limit]


async def usage(store: Store, agent: str, owner: str | UnsetType, since: Time | None, until: Time | None) -> Totals:
    start = _seconds("since", since, otherwise=-math.inf)
    stop = _seconds("until", until, otherwise=math.inf)
    by_model = await store.usage(agent, _whose(owner), start, stop)
    total = reduce(Sums.plus, by_model.values(), Sums())
    each = {model: Totals(**asdict(by_model[model])) for model in sorted(by_model)}
    return Totals(**asdict(total), by_model=each)


class PartlyErased(LookupError):
    """The owner has conversations with agents that this runtime lacks."""


async def erase(node: Node, agents: Collection[str], owner: str) -> None:
    """The usage goes last, since stopping a turn adds to it. A repeat finishes what a crash left."""
    store = node.process.store
    check_owner(owner)
    unserved: set[str] = set()
    page = await store.belonging_to(owner, ("", ""), ERASED_AT_ONCE)
    while page:
        unserved |= {one.agent for one in page if one.agent not in agents}
        await _erase_each(node, owner, [(one.agent, one.name) for one in page if one.agent in agents])
        page = await store.belonging_to(owner, (page[-1].agent, page[-1].name), ERASED_AT_ONCE)
    await store.erase_usage(owner)
    if unserved:
        raise PartlyErased(
            f"The owner still has conversations with agents that this runtime lacks: {', '.join(sorted(unserved))}. "
            "Erase again from a runtime that has them."
        )


async def _erase_each(node: Node, owner: str, keys: list[Key]) -> None:
    failures: list[Exception] = []

    async def erase_one(key: Key) -> None:
        try:
            async with node.room(key) as room:
                await ask_as(owner, room, Clear(new_id(), disown=True))
                with anyio.move_on_after(OTHERS_ERASE_SECONDS):
                    await room.others_told()
        except Refused as refusal:
            if refusal.kind != "forbidden":  # it has been given to someone else since it was listed
                failures.append(refusal)
        except Exception as error:  # so that the caller gets it bare, and not in a group
            failures.append(error)

    async with anyio.create_task_group() as tasks:
        for key in keys:
            tasks.start_soon(erase_one, key)
    if failures:
        raise failures[0]


def _whose(owner: str | UnsetType) -> str | None:
    """None is refused, so that a missing login cannot come to mean everyone."""
    return None if owner is UNSET else check_owner(owner)


def _seconds(name: str, time: Time | None, *, otherwise: float) -> float:
    if time is None:
        return otherwise
    if isinstance(time, datetime):
        return time.timestamp()
    if isinstance(time, bool) or not isinstance(time, int | float) or math.isnan(time):
        raise TypeError(f"{name} must be a datetime or Unix seconds, not {time!r}.")
    return float(time)
