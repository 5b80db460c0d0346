"""Rewrites one reply's chunks in another vocabulary.

A turn ends in the vocabulary that it was asked in, even if a deploy has changed the agent's since. For that one turn,
what the new producer yields and what the new clients read must be translated. Text, reasoning, calls, steps,
metadata, sources, files and data parts carry over. What only one vocabulary has, such as AG-UI's state, does not.
"""

from collections.abc import Iterable

from perdure.core.codecs.codec import Chunk, Codec, Role
from perdure.core.codecs.draft import Draft, Lane, is_settled, tool_name
from perdure.core.text import Json, dumps


class Translator:
    """`stem` names the parts that it writes, so it must be unique in the reply."""

    def __init__(self, source: Codec, target: Codec, stem: str) -> None:
        self._source = source
        self._target = target
        self._stem = stem
        self._draft = Draft()
        self._lanes: dict[Lane, Lane] = {}
        """For each open lane of text or reasoning, its name in the target."""
        self._lanes_named = 0
        self._parent = stem
        self._streaming: dict[str, bool] = {}
        """The calls whose input is not yet whole, and whether each has had a delta."""
        self._whole: set[str] = set()
        self._metadata: Json | None = None

    def translate(self, chunks: Iterable[Chunk]) -> list[Chunk]:
        return [translated for chunk in chunks for translated in self._translate(chunk)]

    def _translate(self, chunk: Chunk) -> list[Chunk]:
        role, lane, text = self._source.sense(chunk)
        kind, id = lane
        self._source.fold(self._draft, [chunk])
        if kind in ("text", "reasoning"):
            return self._prose(role, lane, text)
        if kind == "tool":
            return self._call(role, id, text)
        if role is Role.STEP_START:
            return self._target.step_start()
        if role is Role.STEP_END:
            return self._target.step_end()
        part = self._source.part_after(self._draft, chunk)
        return self._target.part(_without_marks(part)) if part else self._new_metadata()

    def _prose(self, role: Role, lane: Lane, text: str) -> list[Chunk]:
        kind, _ = lane
        chunks: list[Chunk] = []
        if role is Role.CLOSE:
            return self._target.close(self._lanes.pop(lane), self._provider_data(kind)) if lane in self._lanes else []
        if lane not in self._lanes:
            self._lanes[lane] = self._target.lane(kind, self._stem, self._lanes_named)
            self._lanes_named += 1
            chunks += self._target.open(self._lanes[lane])
            if kind == "text":
                self._parent = self._lanes[lane][1]
        if text:
            chunks.append(self._target.delta(self._lanes[lane], text))
        return chunks

    def _provider_data(self, kind: str) -> Json | None:
        parts = [part for part in self._draft.partial().parts if part["type"] == kind]
        return parts[-1].get("providerMetadata") if parts else None

    def _call(self, role: Role, id: str, text: str) -> list[Chunk]:
        part = self._draft.call(id)
        if part is None:
            return []
        chunks: list[Chunk] = []
        if id not in self._streaming and id not in self._whole:
            self._streaming[id] = False
            chunks += self._target.call_start(id, tool_name(part), self._parent)
        if text and id in self._streaming:
            self._streaming[id] = True
            chunks.append(self._target.delta(("tool", id), text))
        if id in self._streaming and part["state"] != "input-streaming":
            chunks += self._end_input(id, part)
        if role in (Role.TOOL, Role.RESULT):
            chunks += news_of_call(self._target, id, part)
        return chunks

    def _end_input(self, id: str, part: Json) -> list[Chunk]:
        input = part.get("input")
        had_deltas = self._streaming.pop(id)
        self._whole.add(id)
        arguments = [] if had_deltas else [self._target.delta(("tool", id), dumps(input).decode())]
        data = part.get("callProviderMetadata")
        by_provider = bool(part.get("providerExecuted"))
        return arguments + self._target.call_end(id, tool_name(part), input, data, provider_executed=by_provider)

    def _new_metadata(self) -> list[Chunk]:
        metadata = self._draft.metadata
        if not isinstance(metadata, dict) or metadata == self._metadata:
            return []
        self._metadata = metadata
        return self._target.metadata(metadata)


def _without_marks(part: Json) -> Json:
    return {name: value for name, value in part.items() if name != "agUi"}


def news_of_call(codec: Codec, id: str, part: Json) -> list[Chunk]:
    """The chunks that move the call `id` into the state that `part` is in."""
    name = tool_name(part)
    approval = part.get("approval", {})
    match part["state"]:
        case "approval-requested":
            return codec.approval_request(id, approval["id"])
        case "approval-responded":
            return codec.approval_response(id, approval["id"], approval["approved"], approval.get("reason"))
        case "output-available":
            return codec.output(id, name, part.get("output"), preliminary=not is_settled(part))
        case "output-error":
            return codec.output_error(id, name, part.get("errorText", ""))
        case "output-denied":
            return codec.output_denied(id, name)
    return []
