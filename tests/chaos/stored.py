"""What the store holds at the end of a run."""

import itertools
import json
from collections import Counter

from attrs import Factory, define

from perdure.adapters.inspection import timeline
from perdure.core.codecs import codec_for
from perdure.core.state import records as r
from perdure.core.state.fold import State
from perdure.storage import open_store
from tests.chaos.audit import Token, Withdrawal, describe, tokens_in

TALLIES = {
    "turns": ("ended", "outcome"),
    "interruptions": ("interrupted", "cause"),
    "tool results": ("tool settled", "result"),
}
"""Each counts the values of one member, in one kind of the timeline's events."""
CHECKPOINT_SLACK = 3
"""Turns by which a checkpoint may be late. A handover can put it off, and loads use it only from the next turn on."""


@define
class Stored:
    replies: dict[str, list[Token]] = Factory(dict)
    """By the user's message, as a client gets them."""
    withdrawals: dict[str, list[Withdrawal]] = Factory(dict)
    timelines: dict[str, list[str]] = Factory(dict)
    """Both by the user's message. A timeline has a line for each of the turn's rows."""
    questions: list[str] = Factory(list)
    """The users' messages, conversation by conversation."""
    ended: list[str] = Factory(list)
    """The id of each turn that has ended."""
    unfinished: set[str] = Factory(set)
    """The conversations that are not idle."""
    checkpointed: set[str] = Factory(set)
    """The conversations whose load leaves out their first row."""
    lacking_a_checkpoint: set[str] = Factory(set)
    counts: dict[str, Counter] = Factory(lambda: {name: Counter() for name in TALLIES})

    def add_messages(self, messages):
        self.questions += [_text(message) for message in messages if message["role"] == "user"]
        for asked, reply in itertools.pairwise(messages):
            if reply["role"] == "assistant":
                self.replies[_text(asked)] = tokens_in(reply)

    def add_turns(self, rows):
        """From every row, so that each withdrawal finds the chunks that it takes back."""
        state = State(codec_for("ai-sdk"))
        for row in rows:
            record, lines = r.parse_row(row.body)
            if state.active:
                self._add_row(state.active, row, record, lines)
            state.fold(row, record, lines)

    def _add_row(self, turn, row, record, lines):
        order = _text(turn.submitted.message)
        line = f"{row.seq} {row.body[:300].decode()}"
        if isinstance(record, r.Output):
            chunks = map(json.loads, lines.splitlines())
            line = f"{row.seq} at {record.offset}: {' '.join(chunk.get('delta', chunk['type']) for chunk in chunks)}"
        elif isinstance(record, r.Withdrawn):
            draft = tokens_in(turn.message())
            in_a_call = any(chunk["type"] == "tool-input-start" for chunk in turn.reply.chunks(record.offset))
            self.withdrawals.setdefault(order, []).append(Withdrawal(draft, in_a_call))
            line += f" from {describe(draft)}"
        self.timelines.setdefault(order, []).append(line)

    def add_log(self, name, kept, loaded, checkpoint_turns):
        events = list(timeline(kept))
        for tally, (kind, member) in TALLIES.items():
            self.counts[tally].update(event[member] for event in events if event["event"] == kind)
        ended = [event["turn"] for event in events if event["event"] == "ended"]
        self.ended += ended
        if loaded[0].seq > kept[0].seq:
            self.checkpointed.add(name)
        elif len(ended) > checkpoint_turns + CHECKPOINT_SLACK:
            self.lacking_a_checkpoint.add(name)


async def read_stored(url, node, names, checkpoint_turns):
    """Messages come through a node, which has to fetch those before a checkpoint."""
    stored = Stored()
    async with open_store(url, observer=True) as store:
        overviews = await store.conversations("chaos", limit=len(names))
        stored.unfinished = set(names) - {overview.name for overview in overviews if overview.status == "idle"}
        for overview in overviews:
            key = (overview.agent, overview.name)
            loads = await store.read({key: 0})
            kept = await store.read_kept(key)
            later = await store.read({key: kept[0].seq})
            stored.add_log(overview.name, kept, loads[key], checkpoint_turns)
            stored.add_turns([kept[0], *later.get(key, [])])
    for name in names:
        stored.add_messages(node.messages("chaos", name))
    return stored


def _text(message):
    return message["parts"][0]["text"]
