"""A tool's parameters as a JSON schema, for a tool that does not take them from type hints."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING, Any

from perdure.core.text import Json, dumps, loads

if TYPE_CHECKING:
    from jsonschema import SchemaError, ValidationError
    from jsonschema.protocols import Validator

MAX_FAULTS = 10
MAX_FAULT_LENGTH = 300
"""A fault quotes the value, which can be of any size."""


class InvalidSchema(ValueError):
    pass


class JsonSchema:
    def __init__(self, schema: Mapping[str, Any]) -> None:
        if not isinstance(schema, Mapping) or schema.get("type") != "object":
            raise ValueError(f'parameters= takes a JSON schema with "type": "object", not {schema!r:.200}.')
        try:
            # Some providers refuse an object with no `properties`.
            self._encoded = dumps({"properties": {}} | dict(schema))
        except TypeError as error:
            raise TypeError(f"parameters= must hold only JSON values: {error}") from None

    def checked(self) -> Json:
        """The schema. Raises `InvalidSchema` if it is not one."""
        _validator(self._encoded)
        schema: Json = loads(self._encoded)
        return schema

    def faults(self, arguments: Json) -> list[str]:
        errors = islice(_validator(self._encoded).iter_errors(arguments), MAX_FAULTS)
        return [_described(error) for error in errors]


@lru_cache(maxsize=1024)  # an MCP server's tools are made anew for each turn, and checking a schema is slow
def _validator(encoded: bytes) -> "Validator":
    from jsonschema import Draft202012Validator, SchemaError, validators  # late, since it is slow to import
    from referencing import Registry

    schema = loads(encoded)
    dialect: Any = Draft202012Validator
    if isinstance(schema.get("$schema"), str):
        dialect = validators.validator_for(schema, default=dialect)
    try:
        dialect.check_schema(schema)
    except SchemaError as error:
        raise InvalidSchema(_described(error)) from None
    validator: Validator = dialect(schema, registry=Registry())  # the default would fetch any URL that a `$ref` names
    return validator


def _described(error: "ValidationError | SchemaError") -> str:
    return f"{error.json_path}: {error.message[-MAX_FAULT_LENGTH:]}"
