"""A reply as a message in the making.

Every codec folds its chunks into a `Draft`, which holds the parts of one AI SDK UI message. The codec knows what a
chunk means, and the draft knows the rules that all vocabularies share:

- **Lanes.** Text, reasoning and a call's input arrive in pieces. An open lane collects the pieces, and they are joined
  only when the lane closes or someone reads its part.
- **Calls.** A call moves through the states in `_RANKS` and never moves back. A preliminary output ranks just below a
  final one.
- **Steps.** A `step-start` part begins each model response. A later step may use a call's id again, and the new call
  then hides the old one.

A chunk that is malformed or out of place makes its folder raise one of `MALFORMED`, and `fold_with` passes over it.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeAlias, TypeGuard

import msgspec
from attrs import frozen

from perdure.core.text import Json, dumps, loads

Lane: TypeAlias = tuple[str, str]
"""Something that opens, streams and closes: its kind (`text`, `reasoning`, `tool`, or the codec's own) and its id.

A tool lane's id is the call's id.
"""

MALFORMED = (LookupError, TypeError, AttributeError, RecursionError)
"""What reading a chunk raises if a field is missing, of the wrong type, or nested too deeply."""

Folder: TypeAlias = Callable[["Draft", Json], object]
"""Applies one type of chunk to a draft."""

_Stream: TypeAlias = tuple[Json, str, list[str]]
"""An open lane: its part, the field that grows, and the pieces that are not yet joined to that field."""

_decode = msgspec.json.Decoder().decode

_SETTLED = 5
_RANKS = {
    "input-streaming": 0,
    "input-available": 1,
    "approval-requested": 2,
    "approval-responded": 3,
    "output-available": _SETTLED,
    "output-error": _SETTLED,
    "output-denied": _SETTLED,
}
_PROTOTYPE_KEYS = ("__proto__", "constructor", "prototype")
"""The AI SDK leaves these out when it merges metadata, since they could pollute a JavaScript prototype."""


@frozen
class Partial:
    """What survived of a reply."""

    text: str
    parts: list[Json]
    has_settled_tool_results: bool


def is_call(part: Json) -> bool:
    """Whether a part is a tool call. In an imported history, such a part may still lack its `toolCallId`."""
    kind: str = part["type"]
    return kind.startswith("tool-") or kind == "dynamic-tool"


def stands_alone(part: object) -> TypeGuard[Json]:
    """Whether this is a source, a file or a data part, each of which arrives in one chunk."""
    kind = part.get("type") if isinstance(part, dict) else None
    return isinstance(kind, str) and (kind in ("source-url", "source-document", "file") or kind.startswith("data-"))


def is_settled(part: Json) -> bool:
    """Whether a part is a tool call with a final output, an error or a denial."""
    return part.get("state") in ("output-available", "output-error", "output-denied") and not part.get("preliminary")


def tool_name(part: Json) -> str:
    return str(part.get("toolName") or part["type"].removeprefix("tool-"))


def parsed(text: str) -> Any:
    """The value of JSON text, or the text itself if it does not parse."""
    try:
        return _decode(text)  # `loads` costs twice as much, and is needed only to mend surrogates
    except (ValueError, RecursionError):
        pass
    try:
        return loads(text)
    except msgspec.DecodeError:
        return text


class Draft:
    """Builds one UI message in time linear in its chunks.

    Codecs may set a part's fields, but never change a field's value in place: copies of the parts share those values.
    """

    def __init__(self) -> None:
        self.step_has_result = False
        self._parts: list[Json] = []
        self.metadata: Any = None
        self._streams: dict[Lane, _Stream] = {}
        self._calls: dict[str, Json] = {}
        """The latest call with each id."""
        self._named: dict[Hashable, Json] = {}
        self._step = 0
        """The index at which the current step's parts begin."""
        self._step_of: dict[str, int] = {}
        """The same index for the step of each call."""
        self._step_calls: dict[str, Json | None] = {}
        """For each call of the current step, the earlier call that it hides, if any."""
        self._index: set[bytes] = set()
        self._indexed = 0
        """How many parts `has_whole` has put in its index."""

    # Reading

    def partial(self) -> Partial:
        """The reply so far. Later chunks do not change what this returned."""
        parts = self._copy()
        text = "".join([part["text"] for part in parts if part["type"] == "text"])
        has_result = any(is_settled(part) and is_call(part) for part in parts)
        return Partial(text, parts, has_result)

    def message(self, id: str) -> Json:
        """The reply so far as an assistant UI message: `id`, `role`, `parts`, and `metadata` if there is any."""
        message: Json = {"id": id, "role": "assistant", "parts": self._copy()}
        if self.metadata is not None:
            message["metadata"] = self.metadata
        return message

    def call(self, id: str) -> Json | None:
        """The latest tool part with this call id, in constant time. Input still streaming is its raw text."""
        stream = self._streams.get(("tool", id))
        if stream:
            _join(*stream)
        return self._calls.get(id)

    def has_whole(self, part: Json) -> bool:
        """Whether the message has this very source, file or data part, in constant time."""
        if isinstance(part.get("id"), str):
            return self.recall((part["type"], part["id"])) == part
        for new in self._parts[self._indexed :]:
            if stands_alone(new) and new.get("id") is None:
                self._index.add(_canonical(new))
        self._indexed = len(self._parts)
        return _canonical(part) in self._index

    def lanes(self) -> list[Lane]:
        """The text, reasoning and tool lanes that are open."""
        return list(self._streams)

    def _copy(self) -> list[Json]:
        for stream in self._streams.values():
            _join(*stream)
        return list(map(dict.copy, self._parts))

    # Parts and steps

    def add(self, part: Json) -> None:
        self._parts.append(part)

    def add_whole(self, part: Json) -> None:
        """Add a copy of a source, file or data part. A data part replaces the one that has its type and id."""
        if not stands_alone(part):
            raise TypeError(f"a {part['type']} part cannot be added whole")
        if part.get("transient"):
            return
        name = (part["type"], part.get("id"))
        earlier = None if part.get("id") is None else self.recall(name)
        if earlier:
            earlier["data"] = part["data"]
            return
        part = dict(part)
        part.pop("toolCallId", None)  # clients take any part with that field for a call
        self.remember(name, part)
        self.add(part)

    def remember(self, name: Hashable, part: Json) -> None:
        """Let `recall` find a part for as long as it is in the message."""
        self._named[name] = part

    def recall(self, name: Hashable) -> Json | None:
        return self._named.get(name) or None

    def add_metadata(self, metadata: Any) -> None:
        if metadata is not None:
            self.metadata = _merged(self.metadata, metadata)

    def start_step(self) -> None:
        self._parts.append({"type": "step-start"})
        self._step = len(self._parts)
        self._step_calls = {}
        self.step_has_result = False

    def step_part(self, call: str | None = None) -> Json | None:
        """The `step-start` part of the current step, or of the step that last began a call with this id."""
        step = self._step if call is None else self._step_of.get(call, 0)
        return self._parts[step - 1] if step else None

    def reset_step(self) -> None:
        """Remove the current step's parts, and close every lane where it stands."""
        for stream in self._streams.values():
            _join(*stream)
        self._streams.clear()
        for id, hidden in self._step_calls.items():
            if hidden is None:
                del self._calls[id]
            else:
                self._calls[id] = hidden
        for part in self._parts[self._step :]:
            part.clear()  # `recall` takes an empty part for a removed one
        del self._parts[self._step :]
        self._index = set()
        self._indexed = 0
        self._step_calls = {}
        self.step_has_result = False

    # Lanes

    def open(self, lane: Lane, part: Json, field: str = "text") -> None:
        """Send a lane's deltas to a field of a part."""
        if lane in self._streams:
            self.close(lane)
        self._streams[lane] = (part, field, [])

    def append(self, lane: Lane, text: str) -> Json:
        """Add to an open lane and give its part. Raises `KeyError` if it is not open."""
        part, _, pieces = self._streams[lane]
        if not isinstance(text, str):
            raise TypeError(f"a delta must be a string, not {text!r}")
        pieces.append(text)
        return part

    def close(self, lane: Lane) -> Json:
        """Close a lane and give its part. Raises `KeyError` if it is not open."""
        part, field, pieces = self._streams.pop(lane)
        part[field] += "".join(pieces)
        return part

    # Calls

    def step_call(self, id: str) -> Json | None:
        """The current step's tool part with this call id."""
        return self._calls[id] if id in self._step_calls else None

    def add_call(self, id: str, name: str, *, dynamic: bool = False) -> Json:
        """Begin a tool part, with its lane open. It hides any earlier call with this id."""
        part = {"type": "tool-" + name, "toolCallId": id, "state": "input-streaming", "input": ""}
        if dynamic:
            part["type"] = "dynamic-tool"
            part["toolName"] = name
        self._step_calls.setdefault(id, self._calls.get(id))
        self._calls[id] = part
        self._step_of[id] = self._step
        self._parts.append(part)
        self.open(("tool", id), part, "input")
        return part

    def complete_input(self, id: str) -> tuple[Json, bool]:
        """End a call's input. Returns its part, and whether the input was streaming until now.

        If it was, the part's `input` is the raw text. Raises `KeyError` for an unknown call.
        """
        part = self._calls[id]
        if part["state"] != "input-streaming":
            return part, False
        if ("tool", id) in self._streams:
            self.close(("tool", id))
        part["state"] = "input-available"
        return part, True

    def advance(self, part: Json, state: str, *, preliminary: bool = False) -> bool:
        """Move a call to a state. Returns False, and changes nothing, if that would be a step back.

        If the call's lane is open, it closes, and `input` is the raw text. An earlier output or error is removed, and
        the caller sets the new one.
        """
        rank = _RANKS[state] - preliminary
        old_rank = _RANKS[part["state"]]
        if old_rank == _SETTLED:
            if part.get("preliminary"):
                old_rank -= 1
            if rank < old_rank:
                return False
            for field in ("output", "errorText", "preliminary"):
                part.pop(field, None)
        elif rank < old_rank:
            return False
        elif state != "input-streaming":
            lane = ("tool", part["toolCallId"])
            if lane in self._streams:
                self.close(lane)
        part["state"] = state
        if preliminary:
            part["preliminary"] = True
        elif rank == _SETTLED:
            self.step_has_result = True
        return True

    def ask(self, id: str, approval: Json) -> None:
        """Hold a call for an approval."""
        part = self._calls[id]
        if self.advance(part, "approval-requested"):
            part["approval"] = approval
            self.remember(("approval", approval["id"]), part)

    def decide(self, approval: str, approved: bool, reason: str | None) -> Json | None:
        """Answer an approval, and give the call's part if the answer came in time."""
        part = self.recall(("approval", approval))
        if part is None or not self.advance(part, "approval-responded"):
            return None
        part["approval"] = {**part["approval"], "approved": approved}
        if reason is not None:
            part["approval"]["reason"] = reason
        return part


def fold_with(folders: Mapping[str, Folder], other: Folder, draft: Draft, chunks: Iterable[Json]) -> None:
    """Hand each chunk to the folder for its type, and pass over those that are malformed or out of place."""
    find = folders.get
    for chunk in chunks:
        try:
            find(chunk["type"], other)(draft, chunk)
        except MALFORMED:
            continue


def ignore(draft: Draft, chunk: Json) -> None:
    """The folder for chunks that leave the message as it is."""


def _canonical(part: Json) -> bytes:
    return msgspec.json.encode(loads(dumps(part)), order="sorted")  # `dumps` mends what cannot be encoded


def _join(part: Json, field: str, pieces: list[str]) -> None:
    # With the part's reference gone, CPython grows the string in place, so reading after every delta stays linear.
    text = part[field]
    part[field] = ""
    text += "".join(pieces)
    part[field] = text
    pieces.clear()


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items() if key not in _PROTOTYPE_KEYS}
