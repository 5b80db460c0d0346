"""Questions about many conversations at once. Each names the index that answers it."""

import math

from perdure.storage.sqlite.database import Database
from perdure.storage.store import Key, Overview, Recency, Sums, first_key, overview

# JSON would round a time to 15 digits, and the next page must start at exactly that time.
OVERVIEW = "agent, name, status, quote(updated_at), belongs_to, title, metadata"
SUMMED_AT_ONCE = 4096
"""Commits wait while the store's thread adds up, so a long period is summed in slices."""
IN_PERIOD = "FROM usage INDEXED BY {whose} AND agent = ? AND at >= ? AND at < ?"
END_OF_SLICE = f"SELECT at {IN_PERIOD} ORDER BY at LIMIT 1 OFFSET {SUMMED_AT_ONCE}"
SUMS = f"""
SELECT model, count(*), sum(estimated), sum(input_tokens), sum(output_tokens), sum(reasoning_tokens),
    sum(cache_read_tokens), sum(cache_write_tokens)
{IN_PERIOD} GROUP BY model
"""


def by_key(database: Database, agent: str | None, after: Key | None, limit: int) -> list[Overview]:
    first = first_key(agent, after)
    if agent is not None and first[0] != agent:
        return []
    start = "(agent, name) >= (?, ?)" if agent is None else "agent = ? AND name >= ?"
    page = _page(database, f"listed WHERE status <> 'empty' AND {start} ORDER BY agent, name", *first, limit)
    return sorted(page, key=_key)


def recent(database: Database, agent: str, owner: str | None, after: Recency | None, limit: int) -> list[Overview]:
    whose = "recent WHERE ? IS NULL" if owner is None else "recent_of_owner WHERE belongs_to = ?"
    rest = "status <> 'empty' AND agent = ? AND (updated_at, name) < (?, ?) ORDER BY updated_at DESC, name DESC"
    start = after or Recency(float("inf"), "")
    page = _page(database, f"{whose} AND {rest}", owner, agent, *start, limit)
    return sorted(page, key=lambda one: (one.updated_at, one.name), reverse=True)


def belonging_to(database: Database, owner: str, after: Key, limit: int) -> list[Overview]:
    source = "belonging WHERE belongs_to = ? AND (agent, name) > (?, ?) ORDER BY agent, name"
    return sorted(_page(database, source, owner, *after, limit), key=_key)


def add_usage(
    database: Database, totals: dict[str, Sums], agent: str, owner: str | None, since: float, until: float
) -> float:
    """Add the first slice of a period to `totals`, and return where the next begins."""
    whose = "usage_of_agent WHERE ? IS NULL" if owner is None else "usage_of_owner WHERE belongs_to = ?"
    last = database.run(END_OF_SLICE.format(whose=whose), owner, agent, since, until)
    stop = math.nextafter(last[0][0], math.inf) if last else until
    for model, *sums in database.run(SUMS.format(whose=whose), owner, agent, since, stop):
        totals[model] = Sums(*sums).plus(totals.get(model, Sums()))
    return stop


def _page(database: Database, source: str, *parameters: object) -> list[Overview]:
    """In any order. The last parameter is the limit."""
    page = database.select(OVERVIEW, f"(SELECT * FROM conversations INDEXED BY {source} LIMIT ?)", *parameters)
    return [overview(agent, name, status, float(at), *listing) for agent, name, status, at, *listing in page]


def _key(one: Overview) -> Key:
    return one.agent, one.name
