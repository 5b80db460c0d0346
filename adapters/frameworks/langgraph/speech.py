"""What a graph has said that a recovery would still withdraw.

A recovery cuts the reply at one place, so with a cut node's text it withdraws that of a finished node beside it. The
finished node must not run again. So what it said is saved with its writes, and the next attempt says that again.
"""

from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from typing import Any

from attrs import Factory, define
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.messages.ai import add_ai_message_chunks

from perdure.core.text import Json


@define(eq=False)
class Response:
    """One call of a model, or one message that a node returned."""

    origin: Mapping[str, Any]
    """The stream's metadata, one object for each model call. A message's id may change from chunk to chunk."""
    place: str
    pieces: list[AIMessage] = Factory(list)
    ended: bool = False

    def whole(self) -> AIMessage:
        first, *rest = self.pieces
        if not isinstance(first, AIMessageChunk):
            return first
        return add_ai_message_chunks(first, *(piece for piece in rest if isinstance(piece, AIMessageChunk)))


@define(eq=False)
class _Said:
    content: Response | Json
    packed: Any = None


class Speech:
    def __init__(self) -> None:
        self.speakers: set[str] = set()
        """The places of the tasks that have said something and not finished."""
        self._said: dict[Hashable, _Said] = {}

    def add_response(self, response: Response) -> None:
        self._said[response] = _Said(response)

    def add_data(self, part: Json) -> None:
        """The stream does not say which task wrote a data part, so it counts as a finished one's."""
        if not part["transient"]:
            name = object() if part["id"] is None else (part["name"], part["id"])
            self._said[name] = _Said(part)

    def stand(self, unshown: Iterable[Response]) -> None:
        """No recovery will withdraw what the reply has now."""
        self._said = {response: self._said[response] for response in unshown if response in self._said}

    def pack_finished(self, pack: Callable[[Any], Any]) -> None:
        for said in self._said.values():
            content = said.content
            if said.packed is None and not _is_by(content, self.speakers):
                said.packed = pack(content.whole() if isinstance(content, Response) else content)

    @property
    def packed(self) -> list[Any]:
        return [said.packed for said in self._said.values() if said.packed is not None]


def _is_by(content: Response | Json, speakers: Container[str]) -> bool:
    return isinstance(content, Response) and content.place in speakers
