"""An agent's settings, as far as the core's decisions depend on them."""

from typing import Any, Literal, TypeAlias, get_args

from attrs import Attribute, Factory, field, frozen
from attrs.validators import optional

from perdure.core.codecs import Codec, codec_for
from perdure.core.model import Strategy

Overlap: TypeAlias = Literal["queue", "latest", "drop", "steer"]
OnToolError: TypeAlias = Literal["stop", "continue"]

MAX_MESSAGE_BYTES = 32 * 2**20
MAX_NESTING = 64
MAX_ID_LENGTH = 256


def check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a whole number of 1 or more, not {value!r}")


def check_seconds(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise ValueError(f"{name} must be a number of seconds above 0, not {value!r}")


def check_choice(name: str, value: object, literal: object) -> None:
    choices = get_args(literal)
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def _count(_: object, attribute: "Attribute[Any]", value: object) -> None:
    check_count(attribute.name, value)


def _seconds(_: object, attribute: "Attribute[Any]", value: object) -> None:
    check_seconds(attribute.name, value)


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def _flag(_: object, attribute: "Attribute[Any]", value: object) -> None:
    check_flag(attribute.name, value)


def _choice(_: object, attribute: "Attribute[Any]", value: object) -> None:
    check_choice(attribute.name, value, attribute.type)


@frozen(kw_only=True)
class Budget:
    """How often one turn may be interrupted. A handover and a wait for a person are free."""

    interruptions: int = field(default=50, validator=_count)
    """In all, whatever progress it makes."""
    crashes: int = field(default=20, validator=_count)
    """Deaths of the process in a row, with no progress between them."""
    errors: int = field(default=6, validator=_count)
    """Provider errors and stalls in a row, with no progress between them."""
    backoff: float = field(default=0.5, validator=_seconds)
    """The wait after a first error, in seconds. It doubles with each further one."""


@frozen(kw_only=True)
class Policy:
    codec: Codec = field(default=codec_for("ai-sdk"), converter=codec_for)
    source: Literal["model", "producer"] = field(default="producer", validator=_choice)
    """Whether attempts yield model events, for the built-in tool loop, or the vocabulary's own chunks."""
    continuation: Strategy = field(default="restart", validator=_choice)
    overlap: Overlap = field(default="queue", validator=_choice)
    persist: bool = field(default=True, validator=_flag)
    asks_on_recovery: bool = False
    """Whether `AskRecovery` comes before each recovery."""
    reports_prepared: bool = False
    """Whether `Prepared` comes before every model request, so that an attempt without it is known to have sent none."""
    delivers_turn_ends: bool = False
    """Whether each turn's end is owed to someone, and so given as `Deliver`."""
    delivers_erasures: bool = False
    """Whether the agent keeps something outside the log, so that a clearing is followed by `Erase`."""
    reads_history: bool = True
    """Whether `StartAttempt.history` is given. If not, only what the view shows is recalled for a turn."""
    wait_timeout: float | None = field(default=None, validator=optional(_seconds))
    """For a wait whose call has no limit of its own."""
    model: str = ""
    """The name under which the requests of the agent's own model are recorded."""
    summarises: bool = False
    """Whether `Summarise` is answered. If not, turns that do not fit are left out."""
    summary_model: str = ""
    context_window: int | None = field(default=None, validator=optional(_count))
    """In tokens. If it is known, a request is made smaller before a provider has to refuse it."""
    max_turn_tokens: int | None = field(default=None, validator=optional(_count))
    on_tool_error: OnToolError = field(default="stop", validator=_choice)
    budget: Budget = Factory(Budget)
    stall_timeout: float = field(default=120.0, validator=_seconds)
    max_steps: int = field(default=20, validator=_count)
    max_queued: int = field(default=16, validator=_count)
    max_reply_bytes: int = field(default=2**26, validator=_count)
    """As `Reply.size` counts them."""
    checkpoint_turns: int = field(default=32, validator=_count)
    checkpoint_bytes: int = field(default=2**18, validator=_count)
    """A checkpoint is written after this many turns, or this many bytes of kept rows."""
