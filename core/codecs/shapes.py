"""The fields that each vocabulary's clients demand of a chunk, so that a producer's mistake is refused before it is
stored. Once in a log, it would break every viewer on every replay."""

from collections.abc import Callable
from typing import Any, TypeAlias

from perdure.core.text import Json

_Kind: TypeAlias = tuple[str, Callable[[Any], bool]]


def _of(description: str, *types: type) -> _Kind:
    return description, lambda value: isinstance(value, types)


def _one_of(*choices: str) -> _Kind:
    return " or ".join(map(repr, choices)), lambda value: value in choices


_STRING, _OBJECT, _LIST = _of("a string", str), _of("an object", dict), _of("a list", list)
_FLAG, _ANY = _of("true or false", bool), _of("any value", object)
_INTEGER: _Kind = ("an integer", lambda value: type(value) is int)
_BY_PROVIDER: _Kind = (
    "an object that holds an object for each provider",
    lambda value: isinstance(value, dict) and all(isinstance(item, dict) for item in value.values()),
)


class Shapes:
    """Chunk types, each with its fields: `?` marks an optional one. A field is a string unless `kinds` names it."""

    def __init__(self, name: str, types: dict[str, str], kinds: dict[str, _Kind], everywhere: str = "") -> None:
        self.name = name
        self.types = {
            type: {
                field.rstrip("?"): (field[-1] != "?", *kinds.get(field.rstrip("?"), _STRING))
                for field in f"{everywhere} {fields}".split()
            }
            for type, fields in types.items()
        }

    def checked(self, chunk: Json) -> Json:
        """The chunk without null optional fields. Raises `ValueError` if a client would refuse it."""
        type = chunk.get("type") if isinstance(chunk, dict) else None
        if not isinstance(type, str):
            raise ValueError(f"a chunk of {self.name} must be an object with a string `type`, not {_brief(chunk)}")
        fields = self._fields(type)
        if fields is None:
            for other in (AI_SDK, AG_UI, PI):
                if other._fields(type) is not None:
                    raise ValueError(
                        f"{type!r} belongs to the {other.name} vocabulary, but this agent speaks {self.name}: "
                        f"set vocabulary={other.name!r}"
                    )
            return chunk
        for field, (required, description, fits) in fields.items():
            value = chunk.get(field)
            if value is None and not required:
                if field in chunk:
                    chunk = {key: item for key, item in chunk.items() if key != field}
            elif not fits(value):
                found = _brief(value) if field in chunk else "missing"
                raise ValueError(f"`{field}` of the {self.name} chunk {type!r} must be {description}, but is {found}")
            elif field not in chunk:  # serialisers that leave out None lose a null input or output
                chunk = {**chunk, field: None}
        return chunk

    def _fields(self, type: str) -> dict[str, tuple[bool, str, Callable[[Any], bool]]] | None:
        return self.types.get("data-" if type.startswith("data-") else type)


def _brief(value: object) -> str:
    """Name a wrong value without its content, which may be a user's text."""
    return "null" if value is None else f"of type {type(value).__name__}"


_CALL = "providerExecuted? providerMetadata? toolMetadata? dynamic?"

AI_SDK = Shapes(
    "ai-sdk",
    {
        "start": "messageId? messageMetadata?",
        "finish": "messageMetadata?",
        "abort": "reason?",
        "error": "errorText",
        "message-metadata": "messageMetadata",
        "start-step": "",
        "finish-step": "runningToolResults? lateToolCallIds?",
        "reset-step": "",
        "text-start": "id providerMetadata?",
        "text-delta": "id delta providerMetadata?",
        "text-end": "id providerMetadata? citations?",
        "reasoning-start": "id providerMetadata?",
        "reasoning-delta": "id delta providerMetadata?",
        "reasoning-end": "id providerMetadata?",
        "tool-input-start": f"toolCallId toolName title? inputEncoding? {_CALL}",
        "tool-input-delta": "toolCallId inputTextDelta",
        "tool-input-available": f"toolCallId toolName input title? {_CALL}",
        "tool-input-error": f"toolCallId toolName input errorText title? {_CALL}",
        "tool-approval-request": "approvalId toolCallId reason? isAutomatic? signature?",
        "tool-approval-response": "approvalId approved reason? providerExecuted? providerMetadata?",
        "tool-output-available": f"toolCallId output preliminary? {_CALL}",
        "tool-output-error": f"toolCallId errorText {_CALL}",
        "tool-output-denied": "toolCallId",
        "source-url": "sourceId url title? providerMetadata?",
        "source-document": "sourceId mediaType title filename? providerMetadata?",
        "file": "url mediaType filename? providerMetadata?",
        "reasoning-file": "url mediaType providerMetadata?",
        "custom": "kind providerMetadata?",
        "steering-message": "id parts",
        "data-": "data id? transient?",
    },
    {
        **dict.fromkeys(("input", "output", "data", "messageMetadata"), _ANY),
        **dict.fromkeys(("providerExecuted", "dynamic", "preliminary", "transient", "approved", "isAutomatic"), _FLAG),
        **dict.fromkeys(("citations", "parts", "runningToolResults", "lateToolCallIds"), _LIST),
        "providerMetadata": _BY_PROVIDER,
        "toolMetadata": _OBJECT,
        "inputEncoding": _one_of("json", "text"),
    },
)

AG_UI = Shapes(
    "ag-ui",
    {
        "RUN_STARTED": "",
        "RUN_FINISHED": "",
        "RUN_ERROR": "message code?",
        "MESSAGES_SNAPSHOT": "",
        "STEP_STARTED": "stepName",
        "STEP_FINISHED": "stepName",
        "TEXT_MESSAGE_START": "messageId role? name?",
        "TEXT_MESSAGE_CONTENT": "messageId delta",
        "TEXT_MESSAGE_END": "messageId",
        "TEXT_MESSAGE_CHUNK": "messageId? role? name? delta?",
        "REASONING_START": "messageId",
        "REASONING_END": "messageId",
        "REASONING_MESSAGE_START": "messageId",
        "REASONING_MESSAGE_CONTENT": "messageId delta",
        "REASONING_MESSAGE_END": "messageId",
        "REASONING_MESSAGE_CHUNK": "messageId? delta?",
        "REASONING_ENCRYPTED_VALUE": "subtype entityId encryptedValue",
        "TOOL_CALL_START": "toolCallId toolCallName parentMessageId?",
        "TOOL_CALL_ARGS": "toolCallId delta",
        "TOOL_CALL_END": "toolCallId",
        "TOOL_CALL_CHUNK": "toolCallId? toolCallName? parentMessageId? delta?",
        "TOOL_CALL_RESULT": "messageId toolCallId content",
        "STATE_SNAPSHOT": "snapshot",
        "STATE_DELTA": "",
        "ACTIVITY_SNAPSHOT": "messageId activityType replace?",
        "ACTIVITY_DELTA": "messageId activityType patch",
        "SUBAGENT_STARTED": "subagentRunId name description? parentSubagentRunId? parentToolCallId? parentMessageId?",
        "SUBAGENT_FINISHED": "subagentRunId outcome? result?",
        "SUBAGENT_ERROR": "subagentRunId message code?",
        "CUSTOM": "name value",
        "RAW": "event source?",
    },
    {
        **dict.fromkeys(("value", "event", "rawEvent", "snapshot", "result"), _ANY),
        **dict.fromkeys(("metadata", "outcome"), _OBJECT),
        "content": _of("a string or a list", str, list),
        "role": _one_of("assistant", "user", "system", "developer"),
        "subtype": _one_of("message", "tool-call"),
        "timestamp": _INTEGER,
        "replace": _FLAG,
        "patch": _LIST,
    },
    everywhere="timestamp? metadata? rawEvent? subagentRunId?",
)
# These reuse the name of a field above for something else.
AG_UI.types["STATE_DELTA"]["delta"] = (True, *_LIST)
AG_UI.types["ACTIVITY_SNAPSHOT"]["content"] = (True, *_OBJECT)
AG_UI.types["TOOL_CALL_RESULT"]["role"] = (False, *_one_of("tool"))

PI = Shapes(
    "pi",
    {
        "agent_start": "",
        "agent_end": "",
        "turn_start": "",
        "turn_end": "",
        "message_start": "message",
        "message_update": "assistantMessageEvent",
        "message_end": "message",
        "tool_execution_start": "toolCallId toolName",
        "tool_execution_update": "toolCallId partialResult",
        "tool_execution_end": "toolCallId result isError?",
    },
    {"message": _OBJECT, "assistantMessageEvent": _OBJECT, "partialResult": _ANY, "result": _ANY, "isError": _FLAG},
)

PI_UPDATE = Shapes(
    "pi",
    {
        "start": "",
        "done": "message?",
        "error": "error?",
        "text_start": "contentIndex",
        "text_delta": "contentIndex delta",
        "text_end": "contentIndex content?",
        "thinking_start": "contentIndex",
        "thinking_delta": "contentIndex delta",
        "thinking_end": "contentIndex content?",
        "toolcall_start": "contentIndex? id? toolName?",
        "toolcall_delta": "contentIndex? id? delta",
        "toolcall_end": "contentIndex? toolCall",
    },
    {"contentIndex": _INTEGER, "toolCall": _OBJECT, "message": _OBJECT, "error": _OBJECT},
)
