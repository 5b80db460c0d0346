"""Stored UI messages as AG-UI and TanStack AI clients hold them, and their user messages as UI messages.

A client that loads a history must end up with the messages that it would have built from the live events. The two
clients build different ones from a reply:

- `HttpAgent` has a message for each `messageId`, and after it a tool message for each result of its calls.
- TanStack has parts inside its messages. Reasoning joins a neighbouring message, and results come at their step's end.

A stored part remembers which AG-UI message it came from (see `fold`), so both can be given back.
"""

from collections.abc import Iterator, Sequence

from perdure.core.codecs.ag_ui.fold import read_result, result_fields
from perdure.core.codecs.codec import Ending, given
from perdure.core.codecs.draft import is_call, is_settled, parsed, tool_name
from perdure.core.text import Json, as_text

_MEDIA = ("image", "audio", "video", "document")

# TanStack offers `resolveInterrupt(approved)` only if the binding holds its hashes of "no schema" and "yes or no".
_YES_OR_NO = {
    "inputSchemaHash": "sha256:eb045d78d273107348b0300c01d29b7552d622abbc6faf81b3ec55359aa9950c",
    "approvalSchemaHash": "sha256:22f76d9a1c618a3cfaa891208a14f6e5e6ab1be4ff1c38cc8a8cd1e8fd0c0e4e",
    "responseSchemaHash": "sha256:ed82fe780755de70bdc8e477ffff9696d7dd16dd9b328a62a9d2d85525ba6b96",
}
_ANY_OUTPUT = {
    "outputSchemaHash": _YES_OR_NO["inputSchemaHash"],
    "responseSchemaHash": "sha256:44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a",
}

CLIENT_CALL = "client_tool_"
"""With a call's id after it, the id of the interrupt that asks the client to run that call."""


# From a client


def user_message(message: Json) -> Json:
    """An AG-UI or TanStack user message as a UI message. Raises `ValueError` if it is malformed."""
    parts = _user_parts(message)
    name = message.get("name")
    metadata = message.get("metadata")
    if not isinstance(name, str | None) or not isinstance(metadata, dict | None):
        raise ValueError("a user message's `name` must be a string and its `metadata` an object")
    kept = given(name=name)
    came_as_list = isinstance(message.get("content"), list)
    if came_as_list and all(part["type"] == "text" for part in parts):
        kept["list"] = True  # text alone would otherwise go back as a string
    return given(id=message["id"], role="user", parts=parts, metadata=metadata, agUi=kept or None)


def _user_parts(message: Json) -> list[Json]:
    id = message.get("id")
    if id and isinstance(id, str) and message.get("role") == "user":
        match message:
            case {"content": str(text)}:
                return [{"type": "text", "text": text}]
            case {"content": list(items)} | {"parts": list(items)}:
                return [_user_part(item) for item in items]
    raise ValueError('a user message needs an `id`, the `role` "user", and a string or a list as `content`')


def _user_part(item: object) -> Json:
    match item:
        case {"type": "text", "text": str(text)} | {"type": "text", "content": str(text)}:
            return {"type": "text", "text": text}
        case {"type": str(kind), "source": {"type": "data", "value": str(data), **source}} if kind in _MEDIA:
            media = source.get("mimeType")
            if not isinstance(media, str):
                raise ValueError(f"{kind} data needs a `mimeType`")
            return _file(media, f"data:{media};base64,{data}")
        case {"type": str(kind), "source": {"type": "url", "value": str(url), **source}} if kind in _MEDIA:
            media = source.get("mimeType")
            if not isinstance(media, str):
                media = "application/*" if kind == "document" else f"{kind}/*"
            return _file(media, url)
        case {"type": "binary", "mimeType": str(media), "data": str(data)}:  # before AG-UI 1.0
            return _file(media, f"data:{media};base64,{data}")
        case {"type": "binary", "mimeType": str(media), "url": str(url)}:
            return _file(media, url)
    raise ValueError(
        "each part of a user message must be text, or an image, audio, video or document with data or a URL"
    )


def _file(media: str, url: str) -> Json:
    return {"type": "file", "mediaType": media, "url": url}


# What a run waits on


def interrupts(ending: Ending, run: str) -> list[Json]:
    """An interrupt for each call that a run waits on.

    A client's own calls are among them, because after an interrupted run it runs only the tools that these name.
    """
    approvals = [_approval(part, run) for part in ending.approvals]
    client_calls = [_client_call(part, run) for part in ending.client_calls]
    return approvals + client_calls


def tanstack_interrupts(ending: Ending, run: str = "") -> Json | None:
    """The `interrupts` field of TanStack's hydrate response. `run` is the id of the request that ended so."""
    run = run or "waiting"
    return {"runId": run, "pending": interrupts(ending, run)} if ending.approvals else None


def _approval(part: Json, run: str) -> Json:
    binding = {"kind": "tool-approval", "originalArgs": part.get("input"), **_YES_OR_NO}
    asked = {"reason": "tool_call", "message": f"Approve the call to {tool_name(part)}?"}
    return _interrupt(part["approval"]["id"], "approval", part, run, binding) | asked


def _client_call(part: Json, run: str) -> Json:
    binding = {"kind": "client-tool-execution", **_ANY_OUTPUT}
    asked = {"reason": "tanstack:client_tool_execution", "responseSchema": {}}
    return _interrupt(CLIENT_CALL + part["toolCallId"], "client_tool", part, run, binding) | asked


def _interrupt(id: str, kind: str, part: Json, run: str, binding: Json) -> Json:
    call = part["toolCallId"]
    name = tool_name(part)
    binding = {
        **binding,
        "v": 1,
        "interruptId": id,
        "interruptedRunId": run,
        "generation": 0,
        "toolName": name,
        "toolCallId": call,
    }
    metadata = {"kind": kind, "toolName": name, "input": part.get("input"), "tanstack:interruptBinding": binding}
    return {"id": id, "toolCallId": call, "metadata": metadata}


# To HttpAgent


def to_ag_ui(messages: Sequence[Json]) -> list[Json]:
    """The messages that `HttpAgent` holds once it has been sent these."""
    held: list[Json] = []
    for message in messages:
        if message["role"] == "assistant":
            held += _reply(message)
        else:
            held.append(_prompt(message))
    return held


def result_id(call: str) -> str:
    """The id of a call's tool message. TanStack derives the same one."""
    return f"tool-{call}"


def _prompt(message: Json) -> Json:
    """A user or system message."""
    kept = dict(message.get("agUi", {}))
    came_as_list = kept.pop("list", False)
    parts = [part for part in message["parts"] if part["type"] in ("text", "file")]
    has_files = message["role"] == "user" and any(part["type"] == "file" for part in parts)
    content: str | list[Json]
    if came_as_list or has_files:
        content = [_content_item(part) for part in parts]
    else:
        content = "".join(part.get("text", "") for part in parts)
    metadata = message["metadata"] if isinstance(message.get("metadata"), dict) else None
    return given(id=message["id"], role=message["role"], content=content, metadata=metadata, **kept)


def _content_item(part: Json) -> Json:
    if part["type"] == "text":
        return {"type": "text", "text": part["text"]}
    media = part["mediaType"]
    url = part["url"]
    data_prefix = f"data:{media};base64,"
    if url.startswith(data_prefix):
        source = {"type": "data", "value": url.removeprefix(data_prefix), "mimeType": media}
    else:
        source = given(type="url", value=url, mimeType=None if media.endswith("/*") else media)
    kind = media.partition("/")[0]
    return {"type": kind if kind in _MEDIA else "document", "source": source}


def _reply(reply: Json) -> list[Json]:
    groups: dict[tuple[str, bool], list[Json]] = {}  # each is a message, then the results of its calls
    for id, part in _owned_parts(reply):
        is_activity = "data" in part  # an activity may share its id with a message
        role = "reasoning" if part["type"] == "reasoning" else "assistant"
        group = groups.setdefault((id, is_activity), [{"id": id, "role": role}])
        message = group[0]
        if is_call(part):
            _add_call(message, part)
            if is_settled(part):
                group.append(_result(part))
            continue
        _restore_fields(message, part)
        if is_activity:
            message.update(activityType=part["type"].removeprefix("data-"), content=part["data"])
        elif part["text"] or "toolCalls" not in message:
            message["content"] = message.get("content", "") + part["text"]
    return [message for group in groups.values() for message in group]


def _owned_parts(message: Json) -> Iterator[tuple[str, Json]]:
    """The parts that AG-UI can show, each with the id of its AG-UI message.

    Parts that did not come as AG-UI events have no such id, and are given one for each step.
    """
    id_of_step = message["id"]
    for index, part in enumerate(message["parts"]):
        if part["type"] == "step-start":
            if index:
                id_of_step = f"{message['id']}-{index}"
        elif part["type"] == "text":
            yield part.get("messageId", id_of_step), part
        elif part["type"] == "reasoning":
            yield part.get("messageId", f"{message['id']}-{index}-reasoning"), part
        elif part.get("agUi", {}).get("role") == "activity":
            yield part["id"], part
        elif is_call(part):
            # A client puts a streamed call that has no parent in a message with the call's own id.
            was_streamed = "arguments" in part or part["state"] == "input-streaming"
            fallback = part["toolCallId"] if was_streamed else id_of_step
            yield part.get("parentMessageId") or fallback, part


def _add_call(message: Json, part: Json) -> None:
    kept = dict(part.get("agUi", {}))
    subagent = kept.pop("subagentRunId", None)
    begins_the_message = message.keys() == {"id", "role"}
    if subagent and begins_the_message:
        message["subagentRunId"] = subagent
    function = {"name": tool_name(part), "arguments": _arguments(part)}
    call = {"id": part["toolCallId"], "type": "function", "function": function, **kept}
    message.setdefault("toolCalls", []).append(call)


def _arguments(part: Json) -> str:
    return as_text(part.get("arguments", part.get("input", {})))


def _result(part: Json) -> Json:
    """The tool message of a settled call."""
    id = part["toolCallId"]
    state = part["state"]
    fields = result_fields(state, part.get("errorText" if state == "output-error" else "output"))
    kept = part.get("agUiResult")
    if kept:
        fields = {"content": fields["content"], **kept}
    return {"id": result_id(id), "role": "tool", "toolCallId": id, **fields}


def _restore_fields(message: Json, part: Json) -> None:
    """Give a message the fields that one of its parts kept for it. Metadata adds up, and the others replace."""
    kept = part.get("agUi", {})
    metadata = {**message.get("metadata", {}), **kept.get("metadata", {})}
    message.update(kept)
    if "metadata" in kept:
        message["metadata"] = metadata


# To TanStack


def to_tanstack(messages: Sequence[Json]) -> list[Json]:
    """The messages that TanStack's `ChatClient` holds once it has been sent these, without `createdAt`."""
    held: list[Json] = []
    for message in messages:
        if message["role"] == "assistant":
            held += _tanstack_reply(message)
        else:
            held.append(_tanstack_prompt(message))
    return held


def _tanstack_prompt(message: Json) -> Json:
    prompt = _prompt(message)
    content = prompt.pop("content")
    items = [{"type": "text", "text": content}] if isinstance(content, str) else content
    parts = [{"type": "text", "content": item["text"]} if item["type"] == "text" else item for item in items]
    return {**prompt, "parts": parts}


def _tanstack_reply(reply: Json) -> list[Json]:
    owners = {id(part): owner for owner, part in _owned_parts(reply)}
    held = _TanStackReply()
    for part in reply["parts"]:
        if part["type"] == "step-start":
            held.end_step()
        elif id(part) in owners:
            held.add(owners[id(part)], part)
    return held.finish()


class _TanStackReply:
    """Sorts the parts of one reply into messages, as `ChatClient` does."""

    def __init__(self) -> None:
        self._messages: dict[str, Json] = {}
        self._latest: Json | None = None
        self._awaits_id = False
        """Whether the latest message holds only reasoning so far. It takes the id of the next text or call."""
        self._results: list[tuple[Json, Json]] = []
        """The results of this step, each with the message that it will join."""

    def add(self, owner: str, part: Json) -> None:
        if "data" in part:
            activity = {"type": "activity", "activityType": part["type"].removeprefix("data-"), "content": part["data"]}
            self._messages[owner] = {"id": owner, "role": "activity", "parts": [activity]}
        elif part["type"] == "reasoning":
            self._add_reasoning(owner, part)
        elif part["type"] == "text":
            self._add_text(owner, part)
        else:
            self._add_call(owner, part)

    def end_step(self) -> None:
        for message, result in self._results:
            message["parts"].append(result)
        self._results.clear()

    def finish(self) -> list[Json]:
        self.end_step()
        for message in self._messages.values():
            if message["role"] == "assistant":  # the end of a run leaves this mark
                message["metadata"] = {"tanstack": {}, **message.get("metadata", {})}
        return list(self._messages.values())

    def _add_reasoning(self, owner: str, part: Json) -> None:
        message = self._latest
        if message is None:
            message = self._turn_to(owner)
            self._awaits_id = True
        signature = part.get("agUi", {}).get("encryptedValue")
        if part["text"] or signature:
            message["parts"].append(given(type="thinking", content=part["text"], signature=signature))

    def _add_text(self, owner: str, part: Json) -> None:
        message = self._turn_to(owner)
        if part["text"]:
            message["parts"].append({"type": "text", "content": part["text"]})
        _restore_fields(message, part)

    def _add_call(self, owner: str, part: Json) -> None:
        has_no_parent = owner == part["toolCallId"]
        if has_no_parent and self._latest:
            owner = self._latest["id"]
        message = self._turn_to(owner)
        call = _tanstack_call(part)
        if is_settled(part):
            result = _settle_tanstack_call(call, part)
            self._results.append((message, result))
        message["parts"].append(call)

    def _turn_to(self, id: str) -> Json:
        """Make the message with this id the latest, and return it."""
        if self._awaits_id and self._latest:
            self._messages[id] = self._messages.pop(self._latest["id"])
            self._latest["id"] = id
            self._awaits_id = False
        self._latest = self._messages.setdefault(id, {"id": id, "role": "assistant", "parts": []})
        return self._latest


def _tanstack_call(part: Json) -> Json:
    """A call's part as it is before its result."""
    arguments = _arguments(part)
    state = part["state"]
    call = {"type": "tool-call", "id": part["toolCallId"], "name": tool_name(part), "arguments": arguments}
    call["state"] = "input-complete" if state in ("input-available", "output-available") else state
    if state != "input-streaming":
        input = parsed(arguments)
        if input is not arguments:  # they did parse
            call["input"] = input
    # TanStack does not keep the metadata of TOOL_CALL_END, which is where ours goes.
    kept = part.get("agUi", {}).get("metadata", {})
    metadata = {key: value for key, value in kept.items() if key not in ("providerMetadata", "providerExecuted")}
    if metadata:
        call["metadata"] = metadata
    approval = part.get("approval")
    if approval:
        call["approval"] = given(id=approval["id"], needsApproval=True, approved=approval.get("approved"))
    return call


def _settle_tanstack_call(call: Json, part: Json) -> Json:
    """Give `call` its final state and output, and return the part for its result."""
    message = _result(part)
    content = message["content"]
    failed = part["state"] != "output-available"
    if failed and isinstance(content, str):
        output = parsed(content)
    else:
        _, output = read_result(message)
    call["state"] = "error" if failed else "complete"
    call["output"] = output
    error = None
    if failed:
        error_in_output = output.get("error") if isinstance(output, dict) else output
        error = part.get("errorText") or error_in_output
    outcome = "denied" if part["state"] == "output-denied" else None
    extra = given(outcome=outcome, error=error, metadata=message.get("metadata"))
    return {"type": "tool-result", "toolCallId": call["id"], "content": content, "state": call["state"], **extra}
