"""A graph's messages as steps of the reply. Those of parallel nodes are shown one after another."""

from collections.abc import Iterable, Mapping
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, ToolMessage, convert_to_messages

from perdure.adapters.frameworks.langgraph.callbacks import PLACE, Callbacks
from perdure.adapters.frameworks.langgraph.messages import FAILED, events_of, output_of, was_cut, whole_calls
from perdure.adapters.frameworks.langgraph.speech import Response, Speech
from perdure.adapters.frameworks.recorder import Recorder
from perdure.adapters.models.calls import PendingCall, PendingCalls
from perdure.adapters.models.model import ModelError, no_finish_reason
from perdure.adapters.runtime.invocation import as_json
from perdure.core.text import Json


class Responses:
    def __init__(self, recorder: Recorder, callbacks: Callbacks) -> None:
        self._recorder = recorder
        self._callbacks = callbacks
        self._responses: list[Response] = []
        """Those under way. The first goes to the recorder, and the others wait for it to end."""
        self._calls = PendingCalls()
        self._streamed: dict[int, PendingCall] = {}
        self._shorthand: list[tuple[str, AIMessage]] = []
        """What a subgraph's nodes wrote in shorthand. It comes again, as a message, from the node around them."""
        self.known_ids: set[str | None] = set()
        """Of messages that clients have from earlier attempts and turns."""
        self.speech = Speech()

    def take(self, message: BaseMessage, origin: Mapping[str, Any]) -> bool:
        """Returns whether the graph must be held up."""
        if type(message) is AIMessageChunk:  # nearly always, and `isinstance` is slow on LangChain's classes
            for response in self._responses:
                if response.origin is origin and not response.ended:
                    return self._add_piece(response, message, is_last=message.chunk_position == "last")
        if "lc_tool_call_id" in origin:  # a tool's own model
            return False
        if isinstance(message, ToolMessage):
            self._show_result(message)
        place = origin.get(PLACE, "")
        if not isinstance(message, AIMessage) or self._was_shown(message, place):
            return False
        self.speech.speakers.add(place)
        under_way = (response for response in self._responses if response.origin is origin and not response.ended)
        is_last = not isinstance(message, AIMessageChunk) or message.chunk_position == "last"
        return self._add_piece(next(under_way, None) or self._begin(origin, place), message, is_last=is_last)

    def take_custom(self, value: Any) -> None:
        """What a node gave its stream writer."""
        kind = value.get("type") if isinstance(value, dict) else None
        if not (isinstance(kind, str) and kind.startswith("data-") and "data" in value):
            kind = "data-custom"
            value = {"data": value}
        part = {
            "name": kind.removeprefix("data-"),
            "value": as_json(value["data"]),
            "id": None if value.get("id") is None else str(value["id"]),
            "transient": bool(value.get("transient")),
        }
        self._show_data(part)

    def say_again(self, said: Iterable[AIMessage | Json]) -> None:
        """Show what finished tasks had said, and a recovery has withdrawn."""
        for each in said:
            if isinstance(each, dict):
                self._show_data(each)
            else:
                self._add_piece(self._begin({}, ""), each, is_last=True)

    def stand(self) -> None:
        """No recovery will withdraw what has been shown."""
        streaming = [response for response in self._responses[:1] if response.place in self.speech.speakers]
        self.speech.stand(unshown=[*streaming, *self._responses[1:]])

    def take_shorthand(self, task: str) -> None:
        """The stream leaves out a message that a node gives as a tuple or a dict."""
        place, items = self._callbacks.shorthand.pop(task, ("", []))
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
        failed = self._callbacks.model_failed
        self._callbacks.model_failed = False
        if failed and self._responses:
            raise ModelError("the model failed mid-response.", transient=True)

    def end(self) -> None:
        self.refuse_splice()
        while self._responses:
            self._end_response()

    def _begin(self, origin: Mapping[str, Any], place: str) -> Response:
        self.refuse_splice()
        response = Response(origin, place)
        self._responses.append(response)
        self.speech.add_response(response)
        return response

    def _add_piece(self, response: Response, message: AIMessage, *, is_last: bool) -> bool:
        response.pieces.append(message)
        response.ended = is_last
        if response is not self._responses[0]:
            return False
        full = self._write(message)
        while is_last and self._responses and self._responses[0].ended:
            self._end_response()
        return full

    def _show_data(self, part: Json) -> None:
        self._recorder.add_data(**part)
        self.speech.add_data(part)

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
        call = None if message.id in self.known_ids else self._recorder.claim(message.tool_call_id)
        if call and message.status == "error":
            self._recorder.fail(call, FAILED)
        elif call:
            self._recorder.succeed(call, output_of(message))

    def _write(self, message: AIMessage) -> bool:
        full = False
        for event in events_of(message):
            full = self._recorder.add(event)
        for piece in getattr(message, "tool_call_chunks", ()):
            index = piece["index"] or 0
            id = piece["id"]
            call = self._streamed.get(index)
            if call is None or piece["index"] is None or (id and call.id and id != call.id):
                call = self._calls.open(id or "", piece["name"] or "")
                self._streamed[index] = call
            full = self._recorder.add(call.add(piece["args"] or ""))
        return full

    def _end_response(self) -> None:
        response = self._responses.pop(0)
        first = response.pieces[0]
        if isinstance(first, AIMessageChunk) and was_cut(response.pieces):
            raise no_finish_reason()
        whole = response.whole() if self._calls.all else first  # joining the pieces is dear, and only calls need it
        self._recorder.end_response(whole_calls(whole, self._calls))
        self._calls = PendingCalls()
        self._streamed = {}
        for held in self._responses[0].pieces if self._responses else ():
            self._write(held)
