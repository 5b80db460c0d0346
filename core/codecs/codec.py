"""What the engine asks of a vocabulary of chunks.

A reply's log holds chunks of one vocabulary, and they come from two places. For a model, the codec *writes* them. A
producer yields its own, and the codec *adopts* them: it checks each one and brings it into the form that it would have
written. Everything else reads only such chunks. `sense` says what a chunk does to the shape of a reply, and `fold`
builds the message.

Every codec folds into the same message shape, the AI SDK's UI message, so transcripts, model requests and hooks are
written once. The log holds content only: the chunks that begin and end a run are written for each viewer.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from enum import Enum, auto
from typing import Any, Literal, TypeAlias

import msgspec
from attrs import frozen

from perdure.core.codecs.draft import MALFORMED, Draft
from perdure.core.codecs.draft import Lane as Lane
from perdure.core.codecs.lines import LineReader
from perdure.core.text import Json

Chunk: TypeAlias = Json
Outcome: TypeAlias = Literal["completed", "stopped", "failed", "skipped", "waiting"]


class Role(Enum):
    """What a chunk does to the shape of a reply."""

    DELTA = auto()
    """Adds text to a lane and nothing else that matters, so `Codec.delta` can write it again, merged or split."""
    RICH_DELTA = auto()
    """Adds text to a lane, with data that merging would lose."""
    OPEN = auto()
    CLOSE = auto()
    """Closes a lane. For a tool: its input is whole. That may come with no `OPEN` before it."""
    TOOL = auto()
    """Other news of the lane's call: an approval request or decision, or a preliminary output."""
    RESULT = auto()
    """Settles the lane's call with a final output, an error or a denial."""
    STEP_START = auto()
    STEP_END = auto()
    ERROR = auto()
    """The producer reports that it failed. The text is its message."""
    OTHER = auto()


# Looking a member up on its enum is dear, so code that runs for every chunk uses these.
DELTA = Role.DELTA
RICH_DELTA = Role.RICH_DELTA
OPEN = Role.OPEN
CLOSE = Role.CLOSE
TOOL = Role.TOOL
RESULT = Role.RESULT
STEP_START = Role.STEP_START
OTHER = Role.OTHER
DELTAS = (DELTA, RICH_DELTA)

Sense: TypeAlias = tuple[Role, Lane, str]
"""A chunk's role, its lane (`NO_LANE` if it has none) and its text."""

NO_LANE: Lane = ("", "")
NO_SENSE: Sense = (Role.OTHER, NO_LANE, "")

_DOCUMENT_TYPES = {"pdf": "application/pdf", "txt": "text/plain", "md": "text/markdown", "csv": "text/csv"}

_encode = msgspec.json.Encoder().encode


def given(**fields: Any) -> Json:
    """The fields that are not None: clients refuse a null in an optional field."""
    return {name: value for name, value in fields.items() if value is not None}


@frozen
class RunIds:
    """The ids that name a run to a client. A run is one request's share of a reply: a reply that waits for a
    person goes on in a new run."""

    conversation: str
    request: str
    message: str


@frozen
class Ending:
    outcome: Outcome
    reason: str = ""
    """The error of a failed run, or the model's finish reason."""
    approvals: Sequence[Json] = ()
    """For `waiting`: the tool parts that await a decision. An approval's id is in `part["approval"]["id"]`."""
    client_calls: Sequence[Json] = ()
    """For `waiting`: the tool parts that await the client's output."""
    runs_elsewhere: bool = False
    """For `waiting`: whether there are more such calls, which another tab has been given."""


class Codec(ABC):
    name: str
    watchers_retract: bool
    """Whether a socket that only watches a stream obeys `retract`. If not, it is made to attach again."""
    clients_run_whole_calls = False
    """Whether clients run a call as soon as it is whole. If not, they wait for the run's end to name it."""
    reader = LineReader()
    """Works for any vocabulary. One that is told what the deltas look like is several times faster."""

    @property
    def has_snapshots(self) -> bool:
        """Whether clients learn the history from chunks."""
        return self.snapshot([]) is not None

    # Reading

    def encode(self, chunk: Chunk) -> bytes:
        """A producer's chunk as one line of JSON, without what it repeats. A split surrogate pair raises
        `UnicodeEncodeError`."""
        return _encode(chunk)

    def read(self, lines: bytes) -> list[Chunk]:
        """Parse chunks, one a line, up to the first that is torn. Adjacent deltas may come back merged."""
        return self.reader.read(lines)

    def is_milestone(self, chunk: Chunk) -> bool:
        """Whether the chunk opens text or reasoning, completes a call or settles one."""
        role, (kind, _), _ = self._sense_any(chunk)
        if kind == "tool":
            return role in (Role.CLOSE, Role.RESULT)
        return role is Role.OPEN and kind in ("text", "reasoning")

    def is_content(self, chunk: Chunk) -> bool:
        """Whether the chunk is streaming text, reasoning or tool input."""
        return self._sense_any(chunk)[0] in DELTAS

    def finish_reason(self, chunk: Chunk) -> str | None:
        """Why a producer's response ended, if this chunk of its own says so."""
        return None

    def usage(self, chunk: Chunk) -> dict[str, int] | None:
        """The tokens that one response of a producer used, if this chunk of its own says so. See `Finish.usage`."""
        return None

    def part_in(self, chunk: Chunk) -> Json | None:
        """The source, file or data part that the chunk brings whole, as `part` would take it."""
        return None

    def part_after(self, draft: Draft, chunk: Chunk) -> Json | None:
        """`part_in`, also for a chunk that changes a part in some other way. It has just been folded into `draft`."""
        return self.part_in(chunk)

    def version_of(self, chunk: Chunk) -> Hashable | None:
        """A name for what the chunk gives whole, if the next chunk with that name leaves no trace of this one.

        For a call's output so far, the name is the call's lane. What has no name is stored and replayed every time.
        """
        part = self.part_in(chunk)
        if part is None or part.get("transient") or not part["type"].startswith("data-"):
            return None
        id = part.get("id")
        return (part["type"], id) if isinstance(id, str) else None

    def needs_earlier_versions(self, chunk: Chunk) -> bool:
        """Whether what the chunk does depends on which versions came before it, as a patch does."""
        return False

    def _sense_any(self, chunk: Chunk) -> Sense:
        """`sense` for a chunk that may be malformed."""
        try:
            return self.sense(chunk)
        except MALFORMED:
            return NO_SENSE

    @abstractmethod
    def sense(self, chunk: Chunk) -> Sense:
        """Classify a chunk that was adopted or written here. Unknown types are `OTHER`. This is on the hot path."""

    @abstractmethod
    def fold(self, draft: Draft, chunks: Iterable[Chunk]) -> None:
        """Apply adopted or written chunks as the vocabulary's client would. Malformed ones are passed over."""

    @abstractmethod
    def adopter(self) -> Callable[[Chunk], Sequence[Chunk]]:
        """A filter for one attempt of a producer, from each chunk it yields to those that are logged.

        It drops the run's own start and finish (keeping their metadata), what restates the history, and null optional
        fields, and expands shorthand. It raises `ValueError`, naming the fault, for a chunk that a client would refuse
        or that belongs to another vocabulary. Chunks of unknown type pass untouched.
        """

    # Writing content. Each result folds to the matching part.

    @abstractmethod
    def lane(self, kind: str, stem: str, index: int) -> Lane:
        """Name the `index`th text or reasoning part of a step. `stem` is unique to the attempt."""

    @abstractmethod
    def step_start(self) -> list[Chunk]: ...

    @abstractmethod
    def step_end(self) -> list[Chunk]: ...

    @abstractmethod
    def open(self, lane: Lane) -> list[Chunk]:
        """Open a text or reasoning lane."""

    @abstractmethod
    def delta(self, lane: Lane, text: str) -> Chunk:
        """More of a text, reasoning or tool lane."""

    @abstractmethod
    def close(self, lane: Lane, data: Json | None = None) -> list[Chunk]:
        """Close any lane but a tool's. `data` becomes the part's `providerMetadata`."""

    @abstractmethod
    def call_start(self, id: str, name: str, parent: str) -> list[Chunk]:
        """Open a tool lane. `parent` is the id of the step's text lane, or else the attempt's stem."""

    @abstractmethod
    def call_end(
        self, id: str, name: str, input: Any, data: Json | None = None, *, provider_executed: bool = False
    ) -> list[Chunk]:
        """Close an open tool lane whose deltas gave all of the arguments. `input` is their value, or their raw text
        if they do not parse. `data` becomes the part's `callProviderMetadata`."""

    def call_rejected(self, id: str, name: str, input: Any, error: str, data: Json | None = None) -> list[Chunk]:
        """`call_end` for a call that no client may run.

        Its `output_error` follows before the run ends. Override this if clients run a call as soon as it is whole.
        """
        return self.call_end(id, name, input, data)

    @abstractmethod
    def approval_request(self, id: str, approval: str) -> list[Chunk]: ...

    @abstractmethod
    def approval_response(self, id: str, approval: str, approved: bool, reason: str | None) -> list[Chunk]: ...

    @abstractmethod
    def output(self, id: str, name: str, output: Any, *, preliminary: bool = False) -> list[Chunk]: ...

    @abstractmethod
    def output_error(self, id: str, name: str, error: str) -> list[Chunk]: ...

    @abstractmethod
    def output_denied(self, id: str, name: str) -> list[Chunk]: ...

    @abstractmethod
    def metadata(self, metadata: Json) -> list[Chunk]:
        """Add to the message's metadata."""

    def part(self, part: Json) -> list[Chunk]:
        """Add a source, file or data part, given as the message holds it. By default these are left out."""
        return []

    def source(
        self,
        id: str,
        *,
        url: str | None = None,
        title: str | None = None,
        filename: str | None = None,
        data: Json | None = None,
    ) -> list[Chunk]:
        """Cite a web page, or with no `url` a document. `data` becomes the part's `providerMetadata`."""
        if url:
            return self.part(given(type="source-url", sourceId=id, url=url, title=title, providerMetadata=data or None))
        extension = (filename or "").rpartition(".")[2].lower()
        document = given(
            type="source-document",
            sourceId=id,
            mediaType=_DOCUMENT_TYPES.get(extension, "application/octet-stream"),
            title=title or filename or "Document",
            filename=filename,
            providerMetadata=data or None,
        )
        return self.part(document)

    def file(self, url: str, media_type: str, data: Json | None = None) -> list[Chunk]:
        return self.part(given(type="file", mediaType=media_type, url=url, providerMetadata=data or None))

    def data(self, name: str, value: Any, id: str | None = None, *, transient: bool = False) -> list[Chunk]:
        """A `data-{name}` part, which replaces an earlier one with its `id`. A transient one is not in the message."""
        return self.part({"type": f"data-{name}", **given(id=id), "data": value, **given(transient=transient or None)})

    # Writing for one viewer. None of this is logged.

    @abstractmethod
    def begin(self, run: RunIds) -> list[Chunk]: ...

    def unfinished(self, call_end: Chunk) -> list[Chunk]:
        """With `clients_run_whole_calls`: what shows a call and its input, in place of the chunk that has it run."""
        return []

    @abstractmethod
    def end(self, run: RunIds, ending: Ending) -> list[Chunk]: ...

    @abstractmethod
    def snapshot(self, messages: Sequence[Json], shown: Iterable[Chunk] = ()) -> list[Chunk] | None:
        """Chunks that set the whole history of a client that may have applied `shown`. None if there are none."""

    @abstractmethod
    def retract(
        self,
        kept: Sequence[Chunk],
        withdrawn: Sequence[Chunk],
        messages: Callable[[], Sequence[Json]],
    ) -> list[Chunk] | None:
        """Chunks that undo `withdrawn` for a client that has applied `kept + withdrawn`, open lanes included.

        None if the vocabulary has no way to say that. `messages()` is the history, with what is kept of the reply.
        """
