"""The fields that each of pi's events needs, and those of the updates inside a `message_update`."""

from perdure.core.codecs.shapes import ANY, FLAG, INTEGER, OBJECT, Shapes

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
    kinds={"message": OBJECT, "assistantMessageEvent": OBJECT, "partialResult": ANY, "result": ANY, "isError": FLAG},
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
    kinds={"contentIndex": INTEGER, "toolCall": OBJECT, "message": OBJECT, "error": OBJECT},
)
