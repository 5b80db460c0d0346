"""A graph's messages as steps of the reply. Those of parallel nodes are shown one after another."""

from collections.abc import Mapping
from typing import Any

from attrs import frozen
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, ToolMessage, convert_to_messages
from langchain_core.messages.ai import add_ai_message_chunks

from perdure.adapters.frameworks.langgraph.messages import FAILED, events_of, output_of, was_cut, whole_calls
from perdure.adapters.frameworks.langgraph.watch import PLACE, Watch
from perdure.adapters.frameworks.relay import NO_FINISH_REASON, Relay
from perdure.adapters.models.calls import PendingCall, PendingCalls
from perdure.adapters.models.model import ModelError


@frozen
class _Response:
    origin: object
    """The stream's metadata, one object for each model call. A message's id may change from chunk to chunk."""
    pieces: list[AIMessage]

    @property
    def ended(self) -> bool:
        last = self.pieces[-1]
        return not isinstance(last, AIMessageChunk) or last.chunk_position == "last"


class Responses:
    def __init__(self, relay: Relay, watch: Watch) -> None:
        self._relay = relay
        self._watch = watch
        self._responses: list[_Response] = []
        """Those under way. The first is relayed, and the others wait for it to end."""
        self._calls = PendingCalls()
        self._streamed: dict[int, PendingCall] = {}
        self._shorthand: list[tuple[str, AIMessage]] = []
        """What a subgraph's nodes wrote in shorthand. It comes again, as a message, from the node around them."""
        self.known_ids: set[str | None] = set()
        """Of messages that clients have from earlier attempts and turns."""
        self.speakers: set[str] = set()
        """The places of the tasks that have said something and not finished."""

    def take(self, message: BaseMessage, origin: Mapping[str, Any]) -> bool:
        """Returns whether the graph must be held up."""
        if "lc_tool_call_id" in origin:  # a tool's own model
            return False
        if isinstance(message, ToolMessage):
            self._show_result(message)
        if not isinstance(message, AIMessage) or self._was_shown(message, origin.get(PLACE, "")):
            return False
        self.speakers.add(origin.get(PLACE, ""))
        response = next((r for r in self._responses if r.origin is origin and not r.ended), None)
        if response is None:
            self.refuse_splice()
            response = _Response(origin, [])
            self._responses.append(response)
        response.pieces.append(message)
        if response is not self._responses[0]:
            return False
        full = self._write(message)
        while self._responses and self._responses[0].ended:
            self._end_response()
        return full

    def take_shorthand(self, task: str) -> None:
        """The stream leaves out a message that a node gives as a tuple or a dict."""
        place, items = self._watch.shorthand.pop(task, ("", []))
        namespace = place.rpartition("|")[0]
        for item in items:
            try:
                (message,) = convert_to_messages([item])
            except (ValueError, NotImplementedError):  # the graph's own reducer decides what to make of it
                continue
            self.take(message, {PLACE: place})
            if namespace and isinstance(message, AIMessage):
                self._shorthand.append((namespace, message))

    def refuse_splice(self) -> None:
        """The graph's own retry would write a second answer after half of the first. A new attempt replaces it."""
        failed = self._watch.model_failed
        self._watch.model_failed = False
        if failed and self._responses:
            raise ModelError("the model failed mid-response.", transient=True)

    def end(self) -> None:
        self.refuse_splice()
        while self._responses:
            self._end_response()

    def _was_shown(self, message: AIMessage, place: str) -> bool:
        if isinstance(message, AIMessageChunk):
            return False
        for at, (namespace, said) in enumerate(self._shorthand):
            if namespace.startswith(place) and (said.content, said.tool_calls) == (message.content, message.tool_calls):
                del self._shorthand[at]
                return True
        return message.id is not None and message.id in self.known_ids

    def _show_result(self, message: ToolMessage) -> None:
        """For a call that a middleware answered, and no tool."""
        call = None if message.id in self.known_ids else self._relay.claim(message.tool_call_id)
        if call and message.status == "error":
            self._relay.fail(call, FAILED)
        elif call:
            self._relay.succeed(call, output_of(message))

    def _write(self, message: AIMessage) -> bool:
        full = False
        for event in events_of(message):
            full = self._relay.add(event)
        for piece in message.tool_call_chunks if isinstance(message, AIMessageChunk) else ():
            index = piece["index"] or 0
            id = piece["id"]
            call = self._streamed.get(index)
            if call is None or piece["index"] is None or (id and call.id and id != call.id):
                call = self._calls.open(id or "", piece["name"] or "")
                self._streamed[index] = call
            full = self._relay.add(call.add(piece["args"] or ""))
        return full

    def _end_response(self) -> None:
        pieces = self._responses.pop(0).pieces
        whole = pieces[0]
        if isinstance(whole, AIMessageChunk) and was_cut(pieces):
            raise ModelError(NO_FINISH_REASON, transient=True)
        if self._calls.all and isinstance(whole, AIMessageChunk):
            whole = add_ai_message_chunks(whole, *(chunk for chunk in pieces[1:] if isinstance(chunk, AIMessageChunk)))
        self._relay.end_response(whole_calls(whole, self._calls))
        self._calls = PendingCalls()
        self._streamed = {}
        for held in self._responses[0].pieces if self._responses else ():
            self._write(held)
