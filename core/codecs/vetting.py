"""Refuses a producer's faulty chunk before it is stored. Once in a log, it would break every viewer on every replay."""

from perdure.core.codecs.ag_ui.shapes import AG_UI
from perdure.core.codecs.ai_sdk.shapes import AI_SDK
from perdure.core.codecs.pi.shapes import PI
from perdure.core.codecs.shapes import Field, Shapes
from perdure.core.text import Json


def vetted(chunk: Json, shapes: Shapes) -> Json:
    """The chunk without null optional fields. Raises `ValueError` if a client would refuse it."""
    type = chunk.get("type") if isinstance(chunk, dict) else None
    if not isinstance(type, str):
        raise ValueError(f"a chunk of {shapes.vocabulary} must be an object with a string `type`, not {_brief(chunk)}")
    fields = shapes.fields(type)
    if fields is None:
        _refuse_if_foreign(type, shapes)
        return chunk
    for field in fields:
        name = field.name
        value = chunk.get(name)
        if value is None and not field.required:
            if name in chunk:
                chunk = _without(chunk, name)
        elif not field.kind.fits(value):
            raise _wrong_field(chunk, field, shapes)
        elif name not in chunk:  # a serialiser that leaves out None loses a null input or output
            chunk = {**chunk, name: None}
    return chunk


def vocabulary_of(type: str) -> str | None:
    """The name of the built-in vocabulary that has chunks of this type."""
    for shapes in (AI_SDK, AG_UI, PI):
        if shapes.fields(type) is not None:
            return shapes.vocabulary
    return None


def _refuse_if_foreign(type: str, shapes: Shapes) -> None:
    other = vocabulary_of(type)
    if other:
        raise ValueError(
            f"{type!r} belongs to the {other} vocabulary, but this agent speaks {shapes.vocabulary}: "
            f"set vocabulary={other!r}"
        )


def _without(chunk: Json, name: str) -> Json:
    return {key: value for key, value in chunk.items() if key != name}


def _wrong_field(chunk: Json, field: Field, shapes: Shapes) -> ValueError:
    where = f"`{field.name}` of the {shapes.vocabulary} chunk {chunk['type']!r}"
    found = _brief(chunk[field.name]) if field.name in chunk else "missing"
    return ValueError(f"{where} must be {field.kind.description}, but is {found}")


def _brief(value: object) -> str:
    """Name a wrong value without its content, which may be a user's text."""
    return "null" if value is None else f"of type {type(value).__name__}"
