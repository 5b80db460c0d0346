"""RFC 6902 JSON Patch, for AG-UI's activity deltas."""

from collections.abc import Iterable
from typing import Any

from perdure.core.text import Json


def patched(document: Any, patch: Iterable[Json]) -> Any:
    """The document after the patch, sharing what did not change. Raises `LookupError` or `TypeError` if it does not
    apply."""
    for operation in patch:
        op, path = operation["op"], _steps(operation["path"])
        if op == "test":
            if _find(document, path) != operation["value"]:
                raise LookupError(f"the test of {operation['path']} failed")
        elif op in ("move", "copy"):
            source = _steps(operation["from"])
            value = _find(document, source)
            document = _edit(_edit(document, source, "remove", None) if op == "move" else document, path, "add", value)
        elif op in ("add", "replace", "remove"):
            document = _edit(document, path, op, None if op == "remove" else operation["value"])
        else:
            raise LookupError(f"unknown operation {op!r}")
    return document


def _steps(pointer: str) -> list[str]:
    return [step.replace("~1", "/").replace("~0", "~") for step in pointer.split("/")[1:]]


def _key(node: Any, step: str) -> Any:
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
