"""A tool is a function with a schema, an effect class, permission tags and a timeout."""

import inspect
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal, TypedDict, Unpack, overload

from pydantic import ConfigDict, Field, create_model

from catherd.spec import code
from catherd.spec.errors import UsageError, describe, unknown
from catherd.spec.expression import expression
from catherd.spec.fields import seconds
from catherd.spec.schema import Schema
from catherd.spec.values import decode, lenient

Effect = Literal["read", "idempotent", "once"]
RESERVED = ("final_answer", "decline", "read_result")


@dataclass(frozen=True)
class ToolContext:
    """Given to a tool that has a parameter of this type. The model never sees it."""

    idempotency_key: str
    run_id: str
    task_id: str
    user: str
    session: str | None
    resources: Mapping[str, Any]
    sources: Mapping[str, Any]


class Options(TypedDict, total=False):
    name: str
    description: str
    effect: Effect
    timeout: float | str
    tags: Sequence[str]
    approval: bool | str
    approval_expires: float | str
    key: str
    repeat: bool
    undo: Callable[..., Any]
    reconcile: Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Tool:
    function: Callable[..., Any]
    name: str
    description: str
    arguments: Schema
    effect: Effect = "once"
    timeout: float = 15.0
    tags: Sequence[str] = ()
    approval: bool | str = False
    approval_expires: float | None = None
    key: str | None = None
    repeat: bool = False
    undo: Callable[..., Any] | None = None
    reconcile: Callable[..., Any] | None = None
    # Narrows the schema of the arguments to what a task was granted, for constrained decoding.
    choices: Callable[[Mapping[str, Any]], dict[str, list[Any]]] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.name) or self.name in RESERVED:
            raise ValueError(f"a name has up to 64 of A-Z, a-z, 0-9, _ and -, and is none of {', '.join(RESERVED)}")
        if self.effect not in typing.get_args(Effect):
            raise ValueError(unknown("effect", self.effect, typing.get_args(Effect)))
        if self.effect == "read" and (self.undo or self.reconcile):
            raise ValueError("a tool that only reads has nothing to undo or reconcile")
        if not self.timeout > 0:
            raise ValueError("the timeout must be above zero")
        names = self.arguments.json.get("properties")
        for text in (self.approval, self.key):
            if isinstance(text, str):
                for name in expression(text, ("args",)).members("args"):
                    if names is not None and name not in names:
                        raise ValueError(f"in `{text}`: " + unknown("argument", name, names))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def keywords(self, args: dict[str, Any]) -> dict[str, Any]:
        """Valid arguments as the function takes them: with their defaults, and in their Python types."""
        built = self.arguments.build(args)
        if isinstance(built, dict):
            return dict(built)
        return {info.alias: getattr(built, name) for name, info in type(built).model_fields.items()}

    def completed(self, args: dict[str, Any]) -> dict[str, Any]:
        """Valid arguments in one canonical form, so that a spelled-out default makes no new effect."""
        return typing.cast(dict[str, Any], decode(lenient(self.keywords(args))))

    @cached_property
    def fingerprint(self) -> str:
        return code.fingerprint(self.function, self.undo, self.reconcile)


@overload
def tool(function: Callable[..., Any], /, **options: Unpack[Options]) -> Tool: ...
@overload
def tool(**options: Unpack[Options]) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Unpack[Options]) -> Any:
    """Make a function a tool. Its signature gives the schema, and its docstring the description."""
    if function is None:
        return lambda decorated: tool(decorated, **options)
    name = options.get("name") or getattr(function, "__name__", type(function).__name__)
    try:
        for option in options.keys() - Options.__annotations__.keys():
            raise ValueError(unknown("option", option, Options.__annotations__))
        description, arguments = _signature(function)
        given: dict[str, Any] = {"name": name, "description": description, **options}
        for span in {"timeout", "approval_expires"} & given.keys():
            given[span] = seconds(given[span])
        return Tool(function, arguments=arguments, **given)
    except (ValueError, TypeError, NameError) as error:
        raise UsageError(f"tool '{name}': {error if isinstance(error, ValueError) else describe(error)}") from None


def context_parameter(function: Callable[..., Any]) -> str | None:
    for name, annotation in getattr(inspect.unwrap(function), "__annotations__", {}).items():
        if name != "return" and (annotation is ToolContext or "ToolContext" in str(annotation)):
            return str(name)
    return None


def _signature(function: Callable[..., Any]) -> tuple[str, Schema]:
    description, notes = _documentation(inspect.getdoc(function) or "")
    context = context_parameter(function)
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ValueError(f"parameter '{name}' must be one that is passed by name")
        if name != context:
            kind = Any if parameter.annotation is parameter.empty else parameter.annotation
            note = {"description": notes[name]} if name in notes else {}
            # Under an alias, a parameter can have any name, even one that Pydantic reserves.
            annotated = Annotated[kind, Field(alias=name, **note)]  # type: ignore[valid-type]
            fields[f"p{len(fields)}"] = (annotated, ... if parameter.default is parameter.empty else parameter.default)
    return description, Schema(create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields))


def _documentation(text: str) -> tuple[str, dict[str, str]]:
    if "\n" not in text:
        return text, {}
    import docstring_parser

    parsed = docstring_parser.parse(text)
    return (parsed.description or "").strip(), {p.arg_name: p.description for p in parsed.params if p.description}
