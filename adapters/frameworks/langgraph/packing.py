"""A graph's values as JSON for the turn's log.

Every checkpoint holds the whole state, which mostly is the history. So the history is only named, and any other
message or value is stored once. A later attempt puts its own view of the history in that place, which is how a
summary or a leaner request reaches a graph that resumes.
"""

from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Sequence
from hashlib import blake2b
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Overwrite

from perdure.core.text import Json


class Packer:
    def __init__(
        self, serde: SerializerProtocol, history: Sequence[BaseMessage], revise: Callable[[BaseMessage], BaseMessage]
    ) -> None:
        """`revise` is applied to each of the turn's own messages that is unpacked."""
        self._serde = serde
        self._history = list(history)
        self._by_id = {message.id: message for message in history}
        self._revise = revise
        self._blobs: Json = {}
        self._new_blobs: list[str] = []
        self.message_ids = {message.id for message in history}
        """Of the history, and of all that has been unpacked."""

    def restore(self, blobs: Json) -> None:
        self._blobs |= blobs

    def take_new_blobs(self) -> Json:
        keys = self._new_blobs
        self._new_blobs = []
        return {key: self._blobs[key] for key in keys}

    def pack(self, value: Any) -> Any:
        if isinstance(value, Overwrite):
            return {"overwrite": self.pack(value.value)}
        if type(value) is dict and "messages" in value and all(type(key) is str for key in value):
            return {"fields": self.pack_each(value)}
        if type(value) is list and any(isinstance(item, BaseMessage) for item in value):
            has_history = bool(self._history) and value[: len(self._history)] == self._history
            rest = value[len(self._history) :] if has_history else value
            return {"history": has_history, "items": [self._pack_item(item) for item in rest]}
        return self._blob(value)

    def pack_each(self, values: Json) -> Json:
        return {name: self.pack(value) for name, value in values.items()}

    def unpack(self, packed: Any) -> Any:
        if isinstance(packed, str):
            kind, encoded = self._blobs[packed]
            value = self._serde.loads_typed((kind, b64decode(encoded)))
            if not isinstance(value, BaseMessage):
                return value
            self.message_ids.add(value.id)
            return self._revise(value)
        if "overwrite" in packed:
            return Overwrite(self.unpack(packed["overwrite"]))
        if "fields" in packed:
            return self.unpack_each(packed["fields"])
        return [*(self._history if packed["history"] else ()), *self._unpack_items(packed["items"])]

    def unpack_each(self, packed: Json) -> Json:
        return {name: self.unpack(value) for name, value in packed.items()}

    def _pack_item(self, item: Any) -> Any:
        is_from_history = isinstance(item, BaseMessage) and self._by_id.get(item.id) == item
        return {"id": item.id} if is_from_history else self._blob(item)

    def _unpack_items(self, items: Iterable[Any]) -> Iterable[Any]:
        for item in items:
            if isinstance(item, str):
                yield self.unpack(item)
            elif item["id"] in self._by_id:  # else the model is no longer sent it
                yield self._by_id[item["id"]]

    def _blob(self, value: Any) -> str:
        kind, data = self._serde.dumps_typed(value)
        key = blake2b(kind.encode() + data, digest_size=12).hexdigest()
        if key not in self._blobs:
            self._blobs[key] = [kind, b64encode(data).decode()]
            self._new_blobs.append(key)
        return key
