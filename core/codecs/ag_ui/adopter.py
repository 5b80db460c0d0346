"""An AG-UI producer's events, as they are logged.

Each event goes through four stages:

1. Its fields are checked.
2. Shorthand is spelled out, so the log opens and closes every lane explicitly.
3. What concerns only the producer's own run is dropped: its start, its finish and its snapshots of the history. The
   run's metadata and the approvals that it asks for are kept.
4. Each call is made to end once, and before its result. `HttpAgent` lets no run finish with a call open.
"""

from collections.abc import Sequence

from perdure.core.codecs.ag_ui.fold import CALL_NEWS
from perdure.core.codecs.ag_ui.shapes import AG_UI
from perdure.core.codecs.ag_ui.shorthand import Shorthand
from perdure.core.codecs.codec import Chunk, Codec
from perdure.core.codecs.vetting import vetted


class AGUIAdopter:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._shorthand = Shorthand()
        self._open_calls: set[str] = set()

    def adopt(self, event: Chunk) -> Sequence[Chunk]:
        event = vetted(event, AG_UI)
        events = self._shorthand.expand(event)  # unless it is shorthand, `event` is the last of these
        match event["type"]:
            case "RUN_STARTED" | "RUN_FINISHED":
                events[-1:] = self._news_of_run(event)
            case "MESSAGES_SNAPSHOT":
                del events[-1]
            case "REASONING_MESSAGE_START":
                events[-1] = {**event, "role": "reasoning"}
            case "CUSTOM" if event["name"] in CALL_NEWS:
                _check_names_a_call(event)
        return self._with_calls_ended_once(events)

    def _news_of_run(self, event: Chunk) -> list[Chunk]:
        """What outlasts a producer's own start or finish: its metadata, and the calls it wants approved."""
        events = self._codec.metadata(event["metadata"]) if event.get("metadata") else []
        match event.get("outcome"):
            case {"type": "interrupt", "interrupts": list(interrupts)}:
                for interrupt in interrupts:
                    events += self._approval_request(interrupt)
        return events

    def _approval_request(self, interrupt: object) -> list[Chunk]:
        match interrupt:
            case {"id": str(approval), "toolCallId": str(id)}:
                return self._codec.approval_request(id, approval)
        raise ValueError("an interrupt needs an `id` and a `toolCallId`: only calls can wait")

    def _with_calls_ended_once(self, events: list[Chunk]) -> list[Chunk]:
        kept: list[Chunk] = []
        for event in events:
            match event["type"]:
                case "TOOL_CALL_START":
                    self._open_calls.add(event["toolCallId"])
                case "TOOL_CALL_END":
                    if event["toolCallId"] not in self._open_calls:
                        continue
                    self._open_calls.remove(event["toolCallId"])
                case "TOOL_CALL_RESULT" if event["toolCallId"] in self._open_calls:
                    self._open_calls.remove(event["toolCallId"])
                    kept.append({"type": "TOOL_CALL_END", "toolCallId": event["toolCallId"]})
            kept.append(event)
        return kept


def _check_names_a_call(event: Chunk) -> None:
    value = event["value"]
    if not (isinstance(value, dict) and isinstance(value.get("toolCallId"), str)):
        raise ValueError(f"the `value` of the CUSTOM event {event['name']!r} needs a `toolCallId`")
