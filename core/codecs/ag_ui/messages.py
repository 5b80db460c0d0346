"""Stored UI messages as AG-UI and TanStack AI clients hold them, and their user messages as UI messages."""

from collections.abc import Iterator, Sequence

from perdure.core.codecs.ag_ui.fold import read_result, result_fields
from perdure.core.codecs.codec import Ending, given
from perdure.core.codecs.draft import is_settled, parsed, tool_name
from perdure.core.text import Json, dumps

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


def to_ag_ui(messages: Sequence[Json]) -> list[Json]:
    """The messages that `HttpAgent` holds once it has been sent these."""
    return [out for message in messages for out in (_reply if message["role"] == "assistant" else _prompt)(message)]


def to_tanstack(messages: Sequence[Json]) -> list[Json]:
    """The messages that TanStack's `ChatClient` holds once it has been sent these, without `createdAt`."""
    held: list[Json] = []
    for message in messages:
        if message["role"] == "assistant":
            held += _tanstack_reply(message)
            continue
        (wire,) = _prompt(message)
        content = wire.pop("content")
        items = [{"type": "text", "text": content}] if isinstance(content, str) else content
        parts = [{"type": "text", "content": item["text"]} if item["type"] == "text" else item for item in items]
        held.append({**wire, "parts": parts})
    return held


def user_message(message: Json) -> Json:
    """An AG-UI or TanStack user message as a UI message. Raises `ValueError` if it is malformed."""
    match message:
        case {"id": str(id), "role": "user", "content": str(text)} if id:
            parts = [{"type": "text", "text": text}]
        case {"id": str(id), "role": "user", "content": list(items)} | {
            "id": str(id),
            "role": "user",
            "parts": list(items),
        } if id:
            parts = [_user_part(item) for item in items]
        case _:
            raise ValueError('a user message needs an `id`, the `role` "user", and a string or a list as `content`')
    name, metadata = message.get("name"), message.get("metadata")
    if not isinstance(name, str | None) or not isinstance(metadata, dict | None):
        raise ValueError("a user message's `name` must be a string and its `metadata` an object")
    kept = given(name=name)
    if not isinstance(message.get("content"), str) and all(part["type"] == "text" for part in parts):
        kept["list"] = True
    return given(id=id, role="user", parts=parts, metadata=metadata, agUi=kept or None)


def interrupts(ending: Ending, run: str) -> list[Json]:
    """An interrupt for each call that a run waits on. A client runs no tool for an interrupted run unless it is one."""
    return [*(_approval(part, run) for part in ending.approvals), *(_client_call(p, run) for p in ending.client_calls)]


def _approval(part: Json, run: str) -> Json:
    binding = {"kind": "tool-approval", "originalArgs": part.get("input"), **_YES_OR_NO}
    asked = {"reason": "tool_call", "message": f"Approve the call to {tool_name(part)}?"}
    return _interrupt(part["approval"]["id"], "approval", part, run, binding) | asked


def _client_call(part: Json, run: str) -> Json:
    binding = {"kind": "client-tool-execution", **_ANY_OUTPUT}
    asked = {"reason": "tanstack:client_tool_execution", "responseSchema": {}}
    return _interrupt(CLIENT_CALL + part["toolCallId"], "client_tool", part, run, binding) | asked


def _interrupt(id: str, kind: str, part: Json, run: str, binding: Json) -> Json:
    call, name = part["toolCallId"], tool_name(part)
    binding |= {"v": 1, "interruptId": id, "interruptedRunId": run, "generation": 0}
    binding |= {"toolName": name, "toolCallId": call}
    metadata = {"kind": kind, "toolName": name, "input": part.get("input"), "tanstack:interruptBinding": binding}
    return {"id": id, "toolCallId": call, "metadata": metadata}


def tanstack_interrupts(ending: Ending, run: str = "") -> Json | None:
    """The `interrupts` field of TanStack's hydrate response. `run` is the id of the request that ended so."""
    run = run or "waiting"
    return {"runId": run, "pending": interrupts(ending, run)} if ending.approvals else None


def result_id(call: str) -> str:
    """The id of a call's tool message. TanStack derives the same one."""
    return f"tool-{call}"


def _user_part(item: object) -> Json:
    match item:
        case {"type": "text", "text": str(text)} | {"type": "text", "content": str(text)}:
            return {"type": "text", "text": text}
        case {"type": str(kind), "source": {"type": "data" | "url", "value": str(value), **source}} if kind in _MEDIA:
            media = source.get("mimeType")
            if isinstance(item, dict) and item["source"]["type"] == "data":
                if not isinstance(media, str):
                    raise ValueError(f"{kind} data needs a `mimeType`")
                value = f"data:{media};base64,{value}"
            anything = "application/*" if kind == "document" else f"{kind}/*"
            return {"type": "file", "mediaType": media if isinstance(media, str) else anything, "url": value}
        case {"type": "binary", "mimeType": str(media), "data": str(data)}:  # before AG-UI 1.0
            return {"type": "file", "mediaType": media, "url": f"data:{media};base64,{data}"}
        case {"type": "binary", "mimeType": str(media), "url": str(url)}:
            return {"type": "file", "mediaType": media, "url": url}
    raise ValueError(
        "each part of a user message must be text, or an image, audio, video or document with data or a URL"
    )


def _prompt(message: Json) -> list[Json]:
    """A user or system message."""
    kept = dict(message.get("agUi", {}))
    parts = [part for part in message["parts"] if part["type"] in ("text", "file")]
    content: str | list[Json]
    if kept.pop("list", False) or (message["role"] == "user" and any(part["type"] == "file" for part in parts)):
        content = [{"type": "text", "text": part["text"]} if part["type"] == "text" else _media(part) for part in parts]
    else:
        content = "".join(part.get("text", "") for part in parts)
    metadata = message["metadata"] if isinstance(message.get("metadata"), dict) else None
    return [given(id=message["id"], role=message["role"], content=content, metadata=metadata, **kept)]


def _media(part: Json) -> Json:
    media, url = part["mediaType"], part["url"]
    kind, prefix = media.partition("/")[0], f"data:{media};base64,"
    if url.startswith(prefix):
        source = {"type": "data", "value": url.removeprefix(prefix), "mimeType": media}
    else:
        source = given(type="url", value=url, mimeType=None if media.endswith("/*") else media)
    return {"type": kind if kind in _MEDIA else "document", "source": source}


def _owned_parts(message: Json) -> Iterator[tuple[str, Json]]:
    """The parts that AG-UI can show, each with its message's id. Imported parts have none, and get one a step."""
    step = 0
    for index, part in enumerate(message["parts"]):
        fallback = f"{message['id']}-{step}" if step else message["id"]
        if part["type"] == "step-start":
            step = index
        elif part["type"] == "text":
            yield part.get("messageId", fallback), part
        elif part["type"] == "reasoning":
            yield part.get("messageId", f"{message['id']}-{index}-reasoning"), part
        elif part.get("agUi", {}).get("role") == "activity":
            yield part["id"], part
        elif "toolCallId" in part:
            streamed = "arguments" in part or part["state"] == "input-streaming"
            yield part.get("parentMessageId") or (part["toolCallId"] if streamed else fallback), part


def _arguments(part: Json) -> str:
    input = part.get("arguments", part.get("input", {}))
    return input if isinstance(input, str) else dumps(input).decode()


def _result(part: Json) -> Json:
    id, kept = part["toolCallId"], part.get("agUiResult")
    fields = result_fields(part["state"], part.get("errorText", part.get("output")))
    if kept:
        fields = {"content": fields["content"], **kept}
    return {"id": result_id(id), "role": "tool", "toolCallId": id, **fields}


def _absorb(message: Json, part: Json) -> None:
    kept = part.get("agUi", {})
    metadata = {**message.get("metadata", {}), **kept.get("metadata", {})}
    message.update(kept, **({"metadata": metadata} if "metadata" in kept else {}))


def _reply(reply: Json) -> list[Json]:
    groups: dict[tuple[str, bool], list[Json]] = {}  # a message or an activity, then the results of its calls
    for id, part in _owned_parts(reply):
        role = "reasoning" if part["type"] == "reasoning" else "assistant"
        group = groups.setdefault((id, "data" in part), [{"id": id, "role": role}])
        message = group[0]
        if "toolCallId" in part:
            kept = dict(part.get("agUi", {}))
            if (owner := kept.pop("subagentRunId", None)) and len(message) == 2:
                message["subagentRunId"] = owner
            call = {"name": tool_name(part), "arguments": _arguments(part)}
            message.setdefault("toolCalls", []).append(
                {"id": part["toolCallId"], "type": "function", "function": call, **kept}
            )
            if is_settled(part):
                group.append(_result(part))
            continue
        _absorb(message, part)
        if "data" in part:
            message.update(activityType=part["type"].removeprefix("data-"), content=part["data"])
        elif part["text"] or "toolCalls" not in message:
            message["content"] = message.get("content", "") + part["text"]
    return [message for group in groups.values() for message in group]


def _tanstack_reply(reply: Json) -> list[Json]:
    held: dict[str, Json] = {}
    latest: Json | None = None
    unnamed = False  # reasoning joins the latest message; before there is one, it joins the next
    results: list[tuple[Json, Json]] = []
    owned = {id(part): owner for owner, part in _owned_parts(reply)}
    parts: list[Json] = [*reply["parts"], {"type": "step-start"}]
    for part in parts:
        if part["type"] == "step-start":
            for message, result in results:
                message["parts"].append(result)
            results.clear()
        if (owner := owned.get(id(part))) is None:
            continue
        if "data" in part:
            activity = {"type": "activity", "activityType": part["type"].removeprefix("data-"), "content": part["data"]}
            held[owner] = {"id": owner, "role": "activity", "parts": [activity]}
        elif part["type"] == "reasoning":
            if latest is None:
                latest, unnamed = held.setdefault(owner, {"id": owner, "role": "assistant", "parts": []}), True
            signature = part.get("agUi", {}).get("encryptedValue")
            if part["text"] or signature:
                latest["parts"].append(given(type="thinking", content=part["text"], signature=signature))
        else:
            if latest and owner == part.get("toolCallId"):  # a call with no parent joins the latest message
                owner = latest["id"]
            if unnamed and latest:
                held[owner], latest["id"], unnamed = held.pop(latest["id"]), owner, False
            latest = held.setdefault(owner, {"id": owner, "role": "assistant", "parts": []})
            if part["type"] == "text":
                latest["parts"] += [{"type": "text", "content": part["text"]}] if part["text"] else []
                _absorb(latest, part)
            else:
                call, *settled = _tanstack_call(part)
                latest["parts"].append(call)
                results += [(latest, result) for result in settled]
    for message in held.values():
        if message["role"] == "assistant":  # the end of a run leaves this mark
            message["metadata"] = {"tanstack": {}, **message.get("metadata", {})}
    return list(held.values())


def _tanstack_call(part: Json) -> list[Json]:
    """A call's part, then its result's if it has one."""
    id, arguments, state = part["toolCallId"], _arguments(part), part["state"]
    call = {"type": "tool-call", "id": id, "name": tool_name(part), "arguments": arguments, "state": state}
    if state in ("input-available", "output-available"):
        call["state"] = "input-complete"
    if state != "input-streaming" and (input := parsed(arguments)) is not arguments:
        call["input"] = input
    # TanStack does not keep the metadata of TOOL_CALL_END, which is where ours goes.
    kept = part.get("agUi", {}).get("metadata", {})
    if metadata := {key: value for key, value in kept.items() if key not in ("providerMetadata", "providerExecuted")}:
        call["metadata"] = metadata
    if approval := part.get("approval"):
        call["approval"] = given(id=approval["id"], needsApproval=True, approved=approval.get("approved"))
    if not is_settled(part):
        return [call]
    message = _result(part)
    content, failed = message["content"], state != "output-available"
    call["state"] = "error" if failed else "complete"
    call["output"] = output = parsed(content) if failed and isinstance(content, str) else read_result(message)[1]
    error = part.get("errorText") or (output.get("error") if isinstance(output, dict) else output) if failed else None
    outcome = "denied" if state == "output-denied" else None
    extra = given(outcome=outcome, error=error, metadata=message.get("metadata"))
    return [call, {"type": "tool-result", "toolCallId": id, "content": content, "state": call["state"], **extra}]
