"""Model clients: a tab on the WebSocket protocol, and a reader of one run's event stream."""

from msgspec.json import decode

from perdure.core.codecs.codec import Codec
from perdure.core.text import Json
from tests.simulation.oracles.audit import Audit
from tests.simulation.oracles.tape import Shown, Tape, Violation, play

_BEGINS = ("start", "RUN_STARTED", "agent_start")
_OUTCOMES = {"aborted": "stopped", "error": "failed"}


class Tab:
    def __init__(self) -> None:
        self.offer: str | None = None
        self.probing = False
        self.acked = False
        """Whether it has taken an offer since it last probed."""
        self.own: list[str] = []
        """Its requests that have had no end."""
        self.tapes: dict[str, Tape] = {}
        self.messages: list[tuple[str, Shown | None]] = []

    def take_offer(self) -> str | None:
        request = self.offer
        self.offer = None
        self.acked = True
        return request

    def receive(self, frames: list[bytes], codec: Codec, audit: Audit) -> None:
        for frame in map(decode, frames):
            match frame["type"].removeprefix("cf_agent_"):
                case "use_chat_response":
                    self._response(frame, codec, audit)
                case "stream_resuming":
                    audit.turn_of(frame["id"])
                    self.tapes.pop(frame["id"], None)  # the replay takes its place
                    self.offer, self.probing = frame["id"], False
                case "stream_pending" if not self.acked:  # by probing, it gave up what it was only watching
                    self.tapes = {request: tape for request, tape in self.tapes.items() if request in self.own}
                case "stream_resume_none":
                    self.probing = False
                case "chat_messages":
                    self.messages = audit.check_listed(frame["messages"])
                case "message_updated":
                    [new] = audit.check_listed([frame["message"]])
                    self.messages = [new if old[0] == new[0] else old for old in self.messages]
                case "chat_clear":
                    self.messages = []
        for request, tape in self.tapes.items():
            audit.check_read(request, tape)

    def check_at_rest(self, name: str, audit: Audit) -> None:
        if self.own or self.tapes or self.probing:
            raise Violation(3, f"{name} still waits: for {self.own}, {[*self.tapes]} or its probe")
        if self.messages != audit.listing():
            raise Violation(2, f"{name} ends with {self.messages}, the store with {audit.listing()}")

    def _response(self, frame: Json, codec: Codec, audit: Audit) -> None:
        request = frame["id"]
        if frame["done"]:
            tape = self.tapes.pop(request, None)
            if frame["outcome"] != "recovering":
                self.own = [other for other in self.own if other != request]
                if request in audit.runs and (tape is not None or frame["outcome"] != "skipped"):
                    if audit.turn_of(request).expired:
                        tape = None  # its node may have missed chunks for good. The list that follows makes up for it.
                    outcome = _OUTCOMES.get(frame["outcome"], frame["outcome"])
                    audit.check_end(request, outcome, tape, codec.has_snapshots)
        elif frame["body"]:
            chunk, turn = decode(frame["body"]), audit.turn_of(request)
            id, start, _ = audit.runs[request]
            if chunk["type"] in _BEGINS:  # a continuation builds on the message that the tab holds
                self.tapes[request] = turn.tape[:start] if frame.get("continuation") else []
            elif request not in self.tapes:
                raise Violation(2, f"a tab got {chunk} of {request} with no start")
            else:
                play(self.tapes[request], codec, chunk, id)


class Reader:
    """Follows one run. After a broken link it goes on from its cursor if it has one, and else starts again."""

    def __init__(self, request: str) -> None:
        self.request = request
        self.tape: Tape = []
        self.cursor: str | None = None
        self.gave_up = False
        """It was told that the run cannot be replayed."""
        self._has_snapshots = False
        self._known: list[str] | None = None
        """While it waits to learn which turn it is given: the requests that were stored when it asked."""

    def start_at_its_run(self, audit: Audit) -> None:
        """It has what came before a wait for a person, and is given the rest."""
        self.tape = audit.turn_of(self.request).tape[: audit.runs[self.request][1]]
        self.cursor = None
        self._known = None

    def take_any_run(self, audit: Audit) -> None:
        """The AI SDK's resume names no run, and is given a turn from its start."""
        self.tape = []
        self.cursor = None
        self._known = [*audit.runs]

    def receive(self, chunk: Json, codec: Codec, audit: Audit) -> None:
        if self._known is not None and chunk["type"] == "start":
            runs = [request for request, run in audit.runs.items() if run[0] == chunk["messageId"]]
            if not runs:
                raise Violation(1, f"a client heard of the turn {chunk['messageId']} before it was stored")
            self.request = ([runs[0]] + [request for request in runs if request in self._known])[-1]
            self._known = None
        self._has_snapshots = codec.has_snapshots
        self.gave_up |= "can no longer be replayed" in str(chunk)
        play(self.tape, codec, chunk, audit.runs[self.request][0])
        audit.check_read(self.request, self.tape)

    def finish(self, audit: Audit) -> None:
        if not self.gave_up and self._known is None:
            audit.check_end(self.request, None, self.tape, self._has_snapshots)
