"""Compares what the errands' clients asked for, what the store holds, and what the exactly-once tools wrote."""

import asyncio
import itertools
import time
from collections import Counter

import asyncpg

from perdure.adapters.inspection import timeline
from perdure.storage import open_store
from tests.chaos.errands import DELIVERED, DONE, calls_in, last_text

SCHEMA = "CREATE TABLE written (turn text, call text)"
CHILDREN = ("worker/child", "idler/child")
WRITERS = ("write", "write_if_approved")
ALL = 1_000_000


async def audit_errands(url, node, expected, patience):
    """(failures, counts), once every conversation is idle or `patience` is over."""
    async with open_store(url, observer=True) as store:
        deadline = time.monotonic() + patience
        parents, children = await _family(store)
        while _busy(parents + children) and time.monotonic() < deadline:
            await asyncio.sleep(0.2)
            parents, children = await _family(store)
        logs = [await store.read_kept((one.agent, one.name)) for one in parents + children]
    events = [event for log in logs for event in timeline(log)]
    histories = [node.messages("errands", one.name) for one in parents]
    asked = [last_text(message) for history in histories for message in history if message["role"] == "user"]
    writes = [event for event in events if event.get("tool") in WRITERS]
    settled = [event for event in writes if event["event"] == "tool settled"]
    starts = [event for event in writes if event["event"] == "tool started"]
    calls = {(event["turn"], event["call"]) for event in starts}
    rows = await _rows(url)
    started = {(event["agent"], event["conversation"]) for event in events if event["event"] == "child started"}
    failures = {
        "parents that are stuck": _busy(parents),
        "children still running": _busy(children),
        "children that no call started": len({(one.agent, one.name) for one in children} - started),
        "errand messages missing or repeated": count_differences(expected, asked),
        "errands with a wrong result": sum(map(count_wrong_results, histories)),
        "exactly-once calls without exactly one row": count_differences(calls, rows),
        "exactly-once calls that were unknown or failed": sum(event["result"] != "ok" for event in settled),
    }
    totals = {
        "children": len(children),
        "exactly-once rows": len(rows),
        "reruns of exactly-once calls": len(starts) - len(calls),
        "interruptions": sum(event["event"] == "interrupted" for event in events),
    }
    kinds = Counter(text.split("/")[0] for text in asked if text.count("/") == 1)
    return failures, {"errands": kinds, "errand totals": Counter(totals)}


def count_differences(expected, found):
    difference = Counter(expected)
    difference.subtract(found)
    return sum(map(abs, difference.values()))


def count_wrong_results(history):
    exchanges = [(asked, reply) for asked, reply in itertools.pairwise(history) if reply["role"] == "assistant"]
    return sum(not _is_right(last_text(asked).split("/")[0], calls_in(reply)) for asked, reply in exchanges)


def _is_right(kind, calls):
    outputs = [call.get("output") for call in calls]
    match kind:
        case "children":
            return [_has_the_childs_answer(call) for call in calls] == [True, True, True, False]
        case "webhook":
            return outputs == [DELIVERED, "written"]
        case "expiry":
            return outputs == [None, "written"]
    return True


def _has_the_childs_answer(call):
    """If a fault cut the child's charge, the call is unknown, and its error carries the answer."""
    _, _, carried = call.get("errorText", "").partition("The sub-agent answered: ")
    return str(call.get("output")).endswith(DONE) or DONE in carried


async def _family(store):
    parents = await store.conversations("errands", limit=ALL)
    return parents, [one for agent in CHILDREN for one in await store.conversations(agent, limit=ALL)]


def _busy(overviews):
    return sum(one.status != "idle" for one in overviews)


async def _rows(url):
    connection = await asyncpg.connect(url)
    try:
        return [tuple(row) for row in await connection.fetch("SELECT turn, call FROM written")]
    finally:
        await connection.close()
