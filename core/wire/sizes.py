"""How large a request may be.

Stock clients resend the whole history, which can outgrow any limit on one message. So a request has a wide limit, and
the narrow one applies to what is kept of it.
"""

from typing import TypeVar

from msgspec.structs import replace

from perdure.core.inputs import Answer, Respond, Submit
from perdure.core.policy import MAX_MESSAGE_BYTES
from perdure.core.text import dumps
from perdure.core.wire.checks import BadRequest

T = TypeVar("T")

MAX_REQUEST_BYTES = 4 * MAX_MESSAGE_BYTES
TOO_LARGE = f"A request is limited to {MAX_REQUEST_BYTES} bytes. Send only the new message, not the history."
"""Short enough to be a WebSocket's reason for closing."""

_NO_ROOM = f"The output is over the limit of {MAX_MESSAGE_BYTES} bytes."


def fitted(input: T, request_size: int) -> T:
    """What a request asks, if that is within the limit on a message."""
    if request_size <= MAX_MESSAGE_BYTES:
        return input
    room = MAX_MESSAGE_BYTES
    if isinstance(input, Submit | Respond):
        room -= len(dumps(replace(input, answers=[])))
        input.answers = _within(room, input.answers)
    else:
        room -= len(dumps(input))
    if room < 0:
        raise BadRequest(f"Apart from the history, a request is limited to {MAX_MESSAGE_BYTES} bytes.")
    return input


def _within(room: int, answers: list[Answer]) -> list[Answer]:
    """The outputs of server tools come back among the answers, and count for nothing.

    Only the state can tell them from a client's own. So the smallest are kept, and the others become errors.
    """
    sizes = [len(dumps(answer)) for answer in answers]
    kept = list(answers)
    for index in sorted(range(len(answers)), key=sizes.__getitem__):
        room -= sizes[index]
        if room < 0:
            kept[index] = Answer(answers[index].to, error=_NO_ROOM)
    return kept
