"""`@tool`: a Python function that a model may call, with its schema and validation taken from its type hints."""

import inspect
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextvars import ContextVar
from functools import cached_property, partial
from types import SimpleNamespace
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Generic,
    ParamSpec,
    Protocol,
    TypeVar,
    get_args,
    get_type_hints,
    overload,
)

from attrs import field, frozen

from perdure.adapters.json_schema import InvalidSchema, JsonSchema
from perdure.adapters.models.model import ModelError
from perdure.core.policy import check_seconds
from perdure.core.request import ToolSchema
from perdure.core.text import Json, dumps
from perdure.core.wire import checks

if TYPE_CHECKING:
    from pydantic import BaseModel

P = ParamSpec("P")
R = TypeVar("R")

DEFAULT_TIMEOUT = 600.0
_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_PLAIN_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
_CONTEXT_HINT = re.compile(r"\bToolContext\b")

show_progress: ContextVar[Callable[[Any], Awaitable[None]]] = ContextVar("show_progress")
"""Inside a call: shows a preliminary output, as a `yield` does, and returns once that is stored."""


class ToolError(Exception):
    """A failure that the model and the clients may read. The text of any other exception is kept from both."""


class OutcomeUnknown(ToolError):
    """The call may or may not have taken effect. The tool is refused until the user's next message."""


@frozen
class Wait:
    """What a tool returns in place of a result that will come later. `ToolContext.wait` makes one."""

    timeout: float | None
    child: str = ""
    task: str = ""
    harmless: bool = False


class RunningCall(Protocol):
    """What the runtime does for a call while it runs."""

    def emit(self, part: Mapping[str, Any]) -> None: ...

    def run_tool(self, tool: "Tool", arguments: Mapping[str, Any]) -> Any: ...


@frozen
class ToolContext:
    """Given to a parameter of this type, which the model does not see."""

    idempotency_key: str
    """The same for every run of this call, and for no other call."""
    agent: str
    conversation: str
    turn: str
    call_id: str
    caller: Any
    """What `authorize` returned for the request that began the turn."""
    fields: Mapping[str, Any]
    """The app's fields from that request. The client wrote them, so do not trust them."""
    resources: Any = None
    """What the agent's `lifespan` yielded."""
    _call: RunningCall | None = field(default=None, repr=False, eq=False)

    def emit(self, part: Mapping[str, Any]) -> None:
        """Add a source, a `File` or a `data-*` part to the reply."""
        self._running().emit(part)

    def run_tool(self, tool: "Tool", arguments: Mapping[str, Any] | None = None) -> Any:
        """Run a durable inner step, and give its output as JSON. An async tool awaits this, and a sync tool blocks.

        When this tool is run again after a crash, a step that had finished gives its recorded output.
        """
        return self._running().run_tool(tool, arguments or {})

    def wait(self, timeout: float | None = None) -> Wait:
        """Return this to have the turn wait, holding no task, until server code calls `chat.resolve(call_id, ...)`."""
        if timeout is not None:
            check_seconds("timeout", timeout)
        return Wait(timeout)

    def _running(self) -> RunningCall:
        if self._call is None:
            raise RuntimeError("This works only inside a tool that is running, not in its `needs_approval`.")
        return self._call


class Tool:
    """A function with the terms on which it runs. Calling it calls the function."""

    has_effect = False
    """For an idempotent tool: whether a new call, with another key, would repeat a side effect."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        parameters: Mapping[str, Any] | None = None,
        idempotent: bool = False,
        timeout: float | None = DEFAULT_TIMEOUT,
        needs_approval: bool | Callable[..., Any] = False,
        reconcile: Callable[..., Any] | None = None,
        client: bool = False,
        wait_timeout: float | None = None,
    ) -> None:
        self.function = function
        self.name: str = name or getattr(function, "__name__", "")
        self.description = (
            description or inspect.getdoc(function.func if isinstance(function, partial) else function) or ""
        )
        self.idempotent = idempotent
        self.timeout = timeout
        self.needs_approval = needs_approval
        self.reconcile = reconcile
        self.client = client
        self.wait_timeout = wait_timeout
        self._given = None if parameters is None else JsonSchema(parameters)
        if not is_tool_name(self.name):
            raise ValueError(f"A tool's name is 1 to 64 letters, digits, _ or -, not {self.name!r}. Pass name=.")
        for term, value in (("idempotent", idempotent), ("client", client)):
            if not isinstance(value, bool):
                raise TypeError(f"{term}= takes True or False, not {value!r}.")
        if not (isinstance(needs_approval, bool) or callable(needs_approval)):
            raise TypeError(f"needs_approval= takes True, False or a function, not {needs_approval!r}.")
        if client and needs_approval:
            raise ValueError(
                f"The tool {self.name!r} cannot have both client= and needs_approval=: a client runs a call as soon "
                "as it sees it. Ask the user in the client's own handler."
            )
        check_function("reconcile", reconcile)
        if timeout is not None:
            check_seconds("timeout", timeout)
        if wait_timeout is not None:
            check_seconds("wait_timeout", wait_timeout)
        if inspect.isgeneratorfunction(function):
            raise TypeError(f"The tool {self.name!r} is a generator. A streaming tool must be `async def`.")
        for parameter in _open_parameters(function).values():
            _check_parameter(self.name, parameter, parameters)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"

    @cached_property
    def schema(self) -> ToolSchema:
        if self._given:
            try:
                return ToolSchema(self.name, self.description, self._given.checked())
            except InvalidSchema as error:
                raise ModelError(f"The tool {self.name!r} has an invalid JSON schema. {error}") from None
        try:
            parameters = _plain_schema(self._hinted) or self._arguments.model_json_schema()
        except Exception as error:  # pydantic's own errors, or a name in a hint that cannot be found
            cause = f"The tool {self.name!r} has a type hint that gives no JSON schema ({type(error).__name__})."
            raise ModelError(cause) from error
        parameters.pop("title", None)
        return ToolSchema(self.name, self.description, parameters)

    def warm(self) -> None:
        """Do now the imports that the first call would wait for."""
        if not self._given:
            _ = self._arguments

    def validate(self, arguments: str) -> dict[str, Any]:
        """The function's arguments, from the model's JSON. Raises `ToolError` with what the model must change."""
        if self._given:
            given = json_object(arguments)
            found = self._given.faults(given)
            if found:
                raise _invalid(found)
            return given
        from pydantic import ValidationError

        try:
            checked = self._arguments.model_validate_json(dumps(json_object(arguments)))
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()[:10])
            raise _invalid(faults) from None
        return {str(info.alias): getattr(checked, name) for name, info in type(checked).model_fields.items()}

    @cached_property
    def _hinted(self) -> list[inspect.Parameter]:
        """The model's parameters, with their hints resolved. Any other hint may name a type that only checkers see."""
        parameters = [p for p in _open_parameters(self.function).values() if not _is_context(p)]
        written = {p.name: p.annotation for p in parameters if p.annotation is not p.empty}
        hints = get_type_hints(SimpleNamespace(__annotations__=written), _globals(self.function), include_extras=True)
        return [p.replace(annotation=hints.get(p.name, Any)) for p in parameters]

    @cached_property
    def _arguments(self) -> "type[BaseModel]":
        from pydantic import ConfigDict, Field, create_model  # not at import: start-up time is recovery time

        # Aliases let a parameter have a name that pydantic keeps for itself, such as `schema` or `_id`.
        fields: dict[str, Any] = {
            f"field_{index}": (Annotated[p.annotation, Field(alias=p.name)], ... if p.default is p.empty else p.default)
            for index, p in enumerate(self._hinted)
        }
        return create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)


class TypedTool(Tool, Generic[P, R]):
    """What `@tool` gives: a `Tool` that type checkers know to have its function's signature."""

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        output: R = self.function(*args, **kwargs)
        return output


class _Decorator(Protocol):
    def __call__(self, function: Callable[P, R], /) -> TypedTool[P, R]: ...


@overload
def tool(function: Callable[P, R], /) -> TypedTool[P, R]: ...
@overload
def tool(
    *,
    name: str | None = ...,
    description: str | None = ...,
    parameters: Mapping[str, Any] | None = ...,
    idempotent: bool = ...,
    timeout: float | None = ...,
    needs_approval: bool | Callable[..., Any] = ...,
    reconcile: Callable[..., Any] | None = ...,
    client: bool = ...,
    wait_timeout: float | None = ...,
) -> _Decorator: ...
def tool(function: Callable[..., Any] | None = None, /, **terms: Any) -> Any:
    """Make a tool of a sync, async or async-generator function. See `docs/tools.md` for the terms."""
    return TypedTool(function, **terms) if function else partial(TypedTool, **terms)


def is_tool_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def _plain_schema(parameters: Iterable[inspect.Parameter]) -> Json | None:
    """Pydantic's schema, if all the hints are plain. Importing it would be an eighth of the time to a first token."""
    properties = {}
    for parameter in parameters:
        hint = parameter.annotation
        has_default = parameter.default is not parameter.empty
        if not any(hint is plain for plain in _PLAIN_TYPES):
            return None
        if has_default and type(parameter.default) not in (str, int, bool):
            return None
        default = {"default": parameter.default} if has_default else {}
        title = parameter.name.title().replace("_", " ").strip()
        properties[parameter.name] = default | {"title": title, "type": _PLAIN_TYPES[hint]}
    required = [name for name, member in properties.items() if "default" not in member]
    listed = {"required": required} if required else {}
    return {"additionalProperties": False, "properties": properties, **listed, "type": "object"}


def _check_parameter(tool: str, parameter: inspect.Parameter, schema: Mapping[str, Any] | None) -> None:
    if schema is not None and parameter.kind is parameter.VAR_KEYWORD:
        return
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise TypeError(f"The tool {tool!r} must take {parameter} by name: a model gives only names.")
    is_needed = parameter.default is parameter.empty and not _is_context(parameter)
    if schema is not None and is_needed and parameter.name not in schema.get("required", ()):
        raise TypeError(f"The tool {tool!r} needs {parameter.name!r}, which its schema does not list as required.")


def _invalid(faults: Iterable[str]) -> ToolError:
    return ToolError(f"Invalid arguments. {'; '.join(faults)}. Correct them and call again.")


def check_function(name: str, value: object) -> None:
    if value is not None and not callable(value):
        raise TypeError(f"{name}= takes a function, not {value!r}.")


def json_object(arguments: str) -> dict[str, Any]:
    try:
        return checks.json_object(arguments)
    except checks.BadRequest as error:
        raise ToolError(str(error)) from None


def bind(function: Callable[..., Any], arguments: Mapping[str, Any], context: ToolContext) -> dict[str, Any]:
    """Those of a call's arguments that `function` names, and the context if it asks for one, by type or name."""
    parameters = _open_parameters(function)
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    given = {name: value for name, value in arguments.items() if takes_all or name in parameters}
    if "context" in parameters:  # a lambda has no hints. An argument of that name comes first.
        given.setdefault("context", context)
    return given | {name: context for name, parameter in parameters.items() if _is_context(parameter)}


def takes_context(function: Callable[..., Any]) -> bool:
    return any(name == "context" or _is_context(parameter) for name, parameter in _open_parameters(function).items())


def _open_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """What a `functools.partial` has bound is neither shown to the model nor its to change."""
    bound = function.keywords if isinstance(function, partial) else {}
    return {name: p for name, p in inspect.signature(function).parameters.items() if name not in bound}


def _globals(function: Callable[..., Any]) -> dict[str, Any]:
    """Where the names in a function's hints are looked up."""
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return _globals(function.func)
    return getattr(function if inspect.isroutine(function) else type(function).__call__, "__globals__", {})


def _is_context(parameter: inspect.Parameter) -> bool:
    hint = parameter.annotation
    return bool(_CONTEXT_HINT.search(hint)) if isinstance(hint, str) else ToolContext in (hint, *get_args(hint))
