"""An AI SDK producer's chunks, as they are logged.

Most chunks are checked and pass as they are. The others:

| The producer yields | The log gets |
|---|---|
| `start`, `finish` | their metadata, if they have any |
| `abort`, or a `finish` whose reason is "error" | an `error`, which fails the attempt |
| `reset-step` | first, an end for each open text and reasoning lane |
| `tool-approval-response` | the same with the call's id, which gives it a lane |
"""

from collections.abc import Sequence

from perdure.core.codecs.ai_sdk.shapes import AI_SDK
from perdure.core.codecs.codec import Chunk, Codec
from perdure.core.codecs.draft import Lane
from perdure.core.codecs.vetting import vetted


class AISDKAdopter:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._call_of_approval: dict[str, str] = {}
        self._open_prose: dict[Lane, None] = {}
        """The open text and reasoning lanes, in the order in which they opened."""

    def adopt(self, chunk: Chunk) -> Sequence[Chunk]:
        chunk = vetted(chunk, AI_SDK)
        match chunk["type"]:
            case "finish" if chunk.get("finishReason") == "error":
                return [{"type": "error", "errorText": "The producer finished with an error."}]
            case "start" | "finish":
                return self._codec.metadata(chunk["messageMetadata"]) if "messageMetadata" in chunk else []
            case "done":  # Pydantic AI's name for the `[DONE]` that ends an HTTP body
                return []
            case "abort":
                return [{"type": "error", "errorText": chunk.get("reason") or "The producer aborted."}]
            case "text-start" | "reasoning-start":
                self._open_prose[self._lane(chunk)] = None
            case "text-end" | "reasoning-end":
                self._open_prose.pop(self._lane(chunk), None)
            case "reset-step":  # the client forgets open lanes here, and would refuse to close them later
                return [*self._close_prose(), chunk]
            case "tool-approval-request":
                self._call_of_approval[chunk["approvalId"]] = chunk["toolCallId"]
            case "tool-approval-response" if chunk["approvalId"] in self._call_of_approval:
                return [{**chunk, "toolCallId": self._call_of_approval[chunk["approvalId"]]}]
        return [chunk]

    def _lane(self, chunk: Chunk) -> Lane:
        _, lane, _ = self._codec.sense(chunk)
        return lane

    def _close_prose(self) -> list[Chunk]:
        ends = [end for lane in self._open_prose for end in self._codec.close(lane)]
        self._open_prose.clear()
        return ends
