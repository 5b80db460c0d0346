"""What the store holds at the end of a run."""

import itertools
from collections import Counter

from attrs import Factory, define

from perdure.adapters.inspection import timeline
from perdure.storage import open_store
from tests.chaos.audit import Token, tokens_in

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
        summaries = await store.conversations("chaos", limit=len(names))
        stored.unfinished = set(names) - {summary.name for summary in summaries if summary.status == "idle"}
        for summary in summaries:
            key = (summary.agent, summary.name)
            loads = await store.read({key: 0})
            stored.add_log(summary.name, await store.read_kept(key), loads[key], checkpoint_turns)
    for name in names:
        stored.add_messages(node.messages("chaos", name))
    return stored


def _text(message):
    return message["parts"][0]["text"]
