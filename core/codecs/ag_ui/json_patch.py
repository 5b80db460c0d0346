"""RFC 6902 JSON Patch, for AG-UI's activity deltas."""

from collections.abc import Iterable
from typing import Any

from perdure.core.text import Json


def patched(document: Any, patch: Iterable[Json]) -> Any:
    """The document after the patch. It shares with the original whatever did not change.

    Raises `LookupError` or `TypeError` if the patch does not apply.
    """
    for operation in patch:
        document = _apply(document, operation)
    return document


def _apply(document: Any, operation: Json) -> Any:
    op = operation["op"]
    path = _steps(operation["path"])
    match op:
        case "add" | "replace":
            return _edit(document, path, op, operation["value"])
        case "remove":
            return _edit(document, path, op, None)
        case "move" | "copy":
            source = _steps(operation["from"])
            value = _find(document, source)
            if op == "move":
                document = _edit(document, source, "remove", None)
            return _edit(document, path, "add", value)
        case "test":
            if _find(document, path) != operation["value"]:
                raise LookupError(f"the test of {operation['path']} failed")
            return document
    raise LookupError(f"unknown operation {op!r}")


def _steps(pointer: str) -> list[str]:
    return [step.replace("~1", "/").replace("~0", "~") for step in pointer.split("/")[1:]]


def _key(node: Any, step: str) -> Any:
    """What a step of a path means in this node: an object's key, or a list's index up to one past its end."""
    if isinstance(node, dict):
        return step
    if isinstance(node, list) and step == "-":
        return len(node)
    if isinstance(node, list) and step.isdecimal() and len(step) < 10 and int(step) <= len(node):
        return int(step)
    raise LookupError(f"nothing is at {step!r}")


def _find(node: Any, path: list[str]) -> Any:
    for step in path:
        node = node[_key(node, step)]
    return node


def _edit(node: Any, path: list[str], op: str, value: Any) -> Any:
    """A copy of `node` with one `add`, `replace` or `remove`. Only the nodes along the path are copied."""
    if not path:
        return value
    key = _key(node, path[0])
    copy = node.copy()
    if len(path) > 1:
        copy[key] = _edit(node[key], path[1:], op, value)
    elif op == "remove":
        del copy[key]
    elif op == "add" and isinstance(copy, list):
        copy.insert(key, value)
    elif op == "replace" and isinstance(copy, dict) and key not in copy:
        raise LookupError(f"nothing is at {key!r}")
    else:
        copy[key] = value
    return copy
