"""The messages that a graph is given."""

from collections.abc import Container, Mapping, Sequence

from langchain_core.messages import BaseMessage, ToolMessage
from langgraph.types import StateSnapshot

from perdure.adapters.frameworks.history import history, refuse_prefill
from perdure.adapters.frameworks.langgraph.messages import langchain_messages, output_of, recorded_result
from perdure.adapters.frameworks.langgraph.saver import TURN
from perdure.adapters.hooks import Turn
from perdure.core.request import framework_messages
from perdure.core.text import Json


class GraphHistory:
    """The stored history, unless the graph's own messages from the last turn stand for it.

    Those are kept where they can be, since the graph may have summarised them at some cost.
    """

    def __init__(self, turn: Turn, last: StateSnapshot | None) -> None:
        refuse_prefill(turn)
        self._turn = turn
        shown = turn.model_messages
        replies = [at for at, message in enumerate(shown) if message["role"] == "assistant"]
        self._carried: list[BaseMessage] = []
        self._rest = shown
        if last and replies and _stands_for(last, shown[replies[-1]]) and turn.is_shown_whole:
            self._carried = last.values["messages"]
            self._rest = shown[replies[-1] + 1 :]

    def before_reply(self) -> list[BaseMessage]:
        return self._carried + langchain_messages(framework_messages(self._rest, self._turn.reply | {"parts": []}, ""))

    def with_reply(self, unanswered: Container[str]) -> list[BaseMessage]:
        return self._carried + langchain_messages(history(self._turn, unanswered, self._rest))

    def cut_text(self) -> list[BaseMessage]:
        """Under `anchor`, the text to go on from and the note that asks for it."""
        turn = self._turn
        if not turn.anchor:
            return []
        cut = {"id": f"{turn.id}-cut{turn.attempt}", "role": "assistant", "parts": [_text(turn.prefix)]}
        return langchain_messages(framework_messages([], cut, turn.anchor))

    def leaner(self, framework_ids: Mapping[str, str], message: BaseMessage) -> BaseMessage:
        """A result of this turn as the model is to be sent it, which after a refusal may be shortened."""
        if not isinstance(message, ToolMessage) or self._turn.model_reply == self._turn.reply:
            return message
        sent = _calls(self._turn.model_reply["parts"])
        for id, stored in _calls(self._turn.reply["parts"]).items():
            is_its_call = framework_ids.get(id) == message.tool_call_id and stored.get("output") == output_of(message)
            if is_its_call and sent.get(id, stored) != stored:
                return message.model_copy(update={"content": recorded_result(sent[id], message.tool_call_id).content})
        return message


def _stands_for(last: StateSnapshot, reply: Json) -> bool:
    """Whether the graph's state is what it was when it had written all of this reply, in one piece."""
    messages = last.values.get("messages")
    if last.tasks or dict(last.metadata or {}).get(TURN) != reply["id"] or "outcome" in reply.get("metadata", {}):
        return False
    if not isinstance(messages, list) or not all(isinstance(message, BaseMessage) for message in messages):
        return False
    return not any(str(message.id).endswith("-note") for message in messages)


def _calls(parts: Sequence[Json]) -> dict[str, Json]:
    return {part["toolCallId"]: part for part in parts if "toolCallId" in part}


def _text(text: str) -> Json:
    return {"type": "text", "text": text}
