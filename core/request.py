"""From the stored history to what a model or a framework is sent. This is pure, and the history never changes."""

from collections.abc import Container, Iterable, Sequence

from attrs import frozen

from perdure.core.commands import StartAttempt
from perdure.core.model import Strategy
from perdure.core.prompt import is_our_call, repair, steps, text_of
from perdure.core.text import Json
from perdure.core.wire.checks import text_message

NOTE = "Continue. Start your message with exactly this text:"


@frozen
class ToolSchema:
    name: str
    description: str
    parameters: Json


@frozen
class ModelRequest:
    messages: Sequence[Json]
    """AI SDK UI messages, ready to send: every call has one result, and no cut reasoning or empty message is left.

    The reply so far is the last assistant message. Under `prefill` it comes last and ends in `prefix`. Under `anchor`
    it stops where `anchor` begins, and is left out if that leaves nothing. A user message with the note comes last.
    """
    instructions: str | None = None
    tools: Sequence[ToolSchema] = ()
    continuation: Strategy | None = None
    """How this request continues a cut step. None for a step that starts from its beginning."""
    prefix: str = ""
    """The cut step's text, without trailing whitespace."""
    anchor: str = ""
    """The end of `prefix` that the note asks the model to repeat."""
    cursor: Json | None = None
    """Under `reattach`, the last stored checkpoint."""

    @property
    def user_text(self) -> str:
        """The text of the last message that the user wrote, which an anchor note is not."""
        asked, _ = self._exchange()
        return text_of(asked) if asked else ""

    @property
    def reply(self) -> Sequence[Json]:
        """The messages that answer it so far."""
        return self._exchange()[1]

    def _exchange(self) -> tuple[Json | None, Sequence[Json]]:
        end = len(self.messages) - (self.continuation == "anchor")
        for at in reversed(range(end)):
            if self.messages[at]["role"] == "user":
                return self.messages[at], self.messages[at + 1 : end]
        return None, self.messages[:end]


def model_request(
    attempt: StartAttempt, history: Sequence[Json], instructions: str | None, tools: Iterable[ToolSchema]
) -> ModelRequest:
    """`history` is the attempt's, parsed. `tools` are the server's, which hide a client's tool of the same name."""
    reply = _up_to(attempt.anchor, attempt.reply) if attempt.prefix else attempt.reply
    messages = repair([*history, reply])
    if attempt.anchor:
        messages.append(_note(attempt.attempt, attempt.anchor))
    schemas = list(tools)
    own_names = {schema.name for schema in schemas}
    schemas += [ToolSchema(**given) for given in attempt.turn.client_tools if given["name"] not in own_names]
    return ModelRequest(
        messages=messages,
        instructions=instructions,
        tools=schemas,
        continuation=attempt.strategy,
        prefix=attempt.prefix.rstrip(),
        anchor=attempt.anchor,
        cursor=attempt.cursor,
    )


def framework_messages(
    history: Sequence[Json], reply: Json, anchor: str, unanswered: Container[str] = ()
) -> list[Json]:
    """UI messages that end in the user's words or in tool results, with one message for each model response.

    Every call has a result but those in `unanswered`. A framework would run any other again, or send it on as it is.
    With an `anchor`, the reply stops where that begins, and the note comes last.
    """
    if anchor:
        reply = _up_to(anchor, reply)
    messages: list[Json] = []
    for message in repair([*history, reply]):
        if message["role"] == "assistant":
            messages += _responses(message, unanswered)
        else:
            messages.append(message)
    if anchor:
        return [*messages, _note(reply["id"], anchor)]
    while messages and _ends_in_prose(messages[-1]):
        messages.pop()  # Pydantic AI would take it for the answer, and LangGraph would send it as a prefill
    return messages


def _responses(message: Json, unanswered: Container[str]) -> list[Json]:
    responses = []
    for index, step in enumerate(steps(message)):
        calls = [_reopened(part) if part["toolCallId"] in unanswered else part for part in step if is_our_call(part)]
        # A provider needs reasoning back only where it led to a call, and may refuse it elsewhere.
        wanted = ("text", "reasoning") if calls else ("text",)
        prose = [part for part in step if part["type"] in wanted]
        if prose or calls:
            responses.append({"id": f"{message['id']}-{index}", "role": "assistant", "parts": prose + calls})
    return responses


def _reopened(call: Json) -> Json:
    return {name: value for name, value in call.items() if name != "errorText"} | {"state": "input-available"}


def _ends_in_prose(message: Json) -> bool:
    return message["role"] == "assistant" and not is_our_call(message["parts"][-1])


def _up_to(anchor: str, reply: Json) -> Json:
    """The reply without the anchor that it ends in: a model that sees a broken sentence tends to start a new one.

    Trailing whitespace goes too. Strict providers refuse it, and the seam swallows it when it comes again.
    """
    parts = list(reply["parts"])
    text = text_of(reply)
    if not text.strip() or not text.rstrip().endswith(anchor):
        return reply  # it was shortened to fit the model's context
    unwanted = len(text) - len(text.rstrip()) + len(anchor)
    while parts:
        part = parts.pop()
        text = part["text"] if part["type"] == "text" else ""
        if text.strip() and len(text) >= unwanted:
            parts.append(part | {"text": text[: len(text) - unwanted].rstrip()})
            break
        unwanted -= len(text)
    return reply | {"parts": parts}


def anchor_note(anchor: str) -> str:
    """The temporary user message that asks for a continuation. It is never stored or shown."""
    return f"{NOTE}\n{anchor}"


def _note(stem: str, anchor: str) -> Json:
    return text_message(f"{stem}-note", anchor_note(anchor))
