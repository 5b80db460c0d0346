"""The fields that the AI SDK's client demands of each chunk."""

from perdure.core.codecs.shapes import ANY, FLAG, LIST, OBJECT, Kind, Shapes, one_of

_BY_PROVIDER = Kind(
    "an object that holds an object for each provider",
    lambda value: isinstance(value, dict) and all(isinstance(item, dict) for item in value.values()),
)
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
    kinds={
        **dict.fromkeys(("input", "output", "data", "messageMetadata"), ANY),
        **dict.fromkeys(("providerExecuted", "dynamic", "preliminary", "transient", "approved", "isAutomatic"), FLAG),
        **dict.fromkeys(("citations", "parts", "runningToolResults", "lateToolCallIds"), LIST),
        "providerMetadata": _BY_PROVIDER,
        "toolMetadata": OBJECT,
        "inputEncoding": one_of("json", "text"),
    },
)
