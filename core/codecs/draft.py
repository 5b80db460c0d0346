"""A reply as a message in the making."""

from attrs import frozen

from perdure.core.text import Json


@frozen
class Partial:
    """What survived of a reply."""

    text: str
    parts: list[Json]
    has_settled_tool_results: bool


def is_settled(part: Json) -> bool:
    """Whether a part is a tool call with a final output, an error or a denial."""
    return part.get("state") in ("output-available", "output-error", "output-denied") and not part.get("preliminary")


def tool_name(part: Json) -> str:
    return str(part.get("toolName") or part["type"].removeprefix("tool-"))


class Draft:
    def partial(self) -> Partial:
        """The reply so far. Later chunks do not change what this returned."""
        raise NotImplementedError

    def message(self, id: str) -> Json:
        """The reply so far as an assistant UI message: `id`, `role`, `parts`, and `metadata` if there is any."""
        raise NotImplementedError

    def call(self, id: str) -> Json | None:
        """The latest tool part with this call id, in constant time. Input still streaming is its raw text."""
        raise NotImplementedError
