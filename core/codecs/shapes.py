"""A notation for the fields that a vocabulary's clients demand of each type of chunk."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct


class Kind(Struct, frozen=True):
    """The values that a field may hold. `description` completes the sentence "It must be ..."."""

    description: str
    fits: Callable[[Any], bool]


def of_type(description: str, *types: type) -> Kind:
    return Kind(description, lambda value: isinstance(value, types))


def one_of(*choices: str) -> Kind:
    return Kind(" or ".join(map(repr, choices)), lambda value: value in choices)


STRING = of_type("a string", str)
OBJECT = of_type("an object", dict)
LIST = of_type("a list", list)
FLAG = of_type("true or false", bool)
ANY = of_type("any value", object)
INTEGER = Kind("an integer", lambda value: type(value) is int)


class Field(Struct, frozen=True):
    name: str
    required: bool
    kind: Kind


class Shapes:
    """The chunk types of one vocabulary.

    `types` gives the names of each type's fields, with `?` after an optional one. All types also have the fields in
    `everywhere`. A field is a string unless `kinds` lists it, as `field` or, for one type only, as `type.field`.
    """

    def __init__(
        self, vocabulary: str, types: Mapping[str, str], *, kinds: Mapping[str, Kind], everywhere: str = ""
    ) -> None:
        self.vocabulary = vocabulary
        self._fields = {
            type: [_field(type, spelling, kinds) for spelling in f"{everywhere} {fields}".split()]
            for type, fields in types.items()
        }

    def fields(self, type: str) -> list[Field] | None:
        """None for a type that the vocabulary does not have. The type `data-` stands for all that begin so."""
        return self._fields.get("data-" if type.startswith("data-") else type)


def _field(type: str, spelling: str, kinds: Mapping[str, Kind]) -> Field:
    name = spelling.removesuffix("?")
    kind = kinds.get(f"{type}.{name}") or kinds.get(name, STRING)
    return Field(name, required=not spelling.endswith("?"), kind=kind)
