"""A tool is a function with a schema, an effect class, permission tags and a timeout."""

import inspect
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, Literal, TypedDict, Unpack, overload

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, create_model

from catherd.spec import code
from catherd.spec.arguments import as_data
from catherd.spec.code import signature
from catherd.spec.errors import UsageError, describe, dotted, unknown
from catherd.spec.expression import expression
from catherd.spec.fields import seconds
from catherd.spec.sandbox import Sandbox
from catherd.spec.schema import Schema
from catherd.spec.values import digest

Effect = Literal["read", "idempotent", "once"]
SANDBOX_GRACE = 60.0  # a sandbox keeps its own time; this is for copying sources and waiting for a place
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
    bench: Any = field(default=None, repr=False)  # for catherd's own tools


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
    input: Any
    output: Any
    scope: str
    untrusted: bool
    sandbox: bool | Sandbox | Mapping[str, Any]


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
    output: Schema | None = None
    scope: str | None = None  # the argument that holds a path, which grants can narrow
    untrusted: bool = False  # its results taint the task
    sandbox: Sandbox | None = None  # the walls that its function runs inside
    # The rest is for built-in kinds.
    default_scope: str | None = None  # for a grant that names no path
    scratch: bool = False  # it runs a model's code, in the task's scratch folder
    failure: Callable[[Any], str | None] | None = None  # finds an error that was told in place of a result
    settings: Any = field(default=None, repr=False)  # a change to them counts as a change of code
    ready: Callable[[], object] | None = field(default=None, repr=False)  # raises UsageError if it cannot work here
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
        if not isinstance(self.approval, bool | str) or not isinstance(self.key, str | None):
            raise ValueError('`approval` and `key` are expressions over the arguments, such as "args.amount > 100"')
        _require_takes(self.undo, "undo", "args", "result")
        _require_takes(self.reconcile, "reconcile", "args")
        names = self.arguments.json.get("properties")
        if self.scope and names is not None and self.scope not in names:
            raise ValueError("in `scope`: " + unknown("argument", self.scope, names))
        if self.sandbox and self.context:
            raise ValueError("a sandboxed tool takes no ToolContext: nothing of the team's goes into the sandbox")
        for text in (self.approval, self.key):
            if isinstance(text, str):
                for name in expression(text, ("args",)).members("args"):
                    if names is not None and name not in names:
                        raise ValueError(f"in `{text}`: " + unknown("argument", name, names))

    @property
    def is_sandboxed(self) -> bool:
        return self.scratch or self.sandbox is not None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def keywords(self, args: dict[str, Any]) -> dict[str, Any]:
        """Valid arguments as the function takes them: with their defaults, and in their Python types."""
        built = self.arguments.build(args)
        if isinstance(built, dict):
            return self.arguments.defaults | built
        return {info.alias or name: getattr(built, name) for name, info in type(built).model_fields.items()}

    def completed(self, args: dict[str, Any]) -> dict[str, Any]:
        """Valid arguments as they are recorded and shown: what was sent, and the defaults."""
        return args | {n: value for n, value in self.arguments.defaults.items() if n not in args and value is not None}

    def validated(self, args: dict[str, Any], *, chosen: bool = False) -> Any:
        """What the function will get, as data. With `chosen`, a spelled-out default makes no difference."""
        built = self.arguments.build(args)
        return as_data(self.arguments.defaults | built if isinstance(built, dict) else built, chosen=chosen)

    @cached_property
    def context(self) -> str | None:
        """The parameter that takes the ToolContext."""
        return context_parameter(self.function)

    @cached_property
    def fingerprint(self) -> str:
        mark = code.fingerprint(self.function, self.undo, self.reconcile)
        return mark if self.settings is None else digest(mark, self.settings)

    @cached_property
    def returns(self) -> Schema | None:
        """The schema of its results: the declared one, or else that of its return annotation if JSON has one."""
        if self.output:
            return self.output
        try:
            kind = inspect.signature(self.function, eval_str=True).return_annotation
            return Schema(TypeAdapter(kind).json_schema(mode="serialization"))
        except Exception:  # there is no annotation, or it says nothing about JSON
            return None

    def having(self, options: Mapping[str, Any]) -> Tool:
        """A copy with some options changed. Raises ValueError."""
        given = dict(options)
        for span in {"timeout", "approval_expires"} & given.keys():
            given[span] = seconds(given[span])
        for option, name in (("input", "arguments"), ("output", "output")):
            if (shape := given.pop(option, None)) is not None:
                given[name] = shape if isinstance(shape, Schema) else Schema(shape)
        if isinstance(given.get("tags"), str):
            given["tags"] = [given["tags"]]
        if walls := _walls(given.pop("sandbox", None)):
            given = {"timeout": walls.time + SANDBOX_GRACE, **given, "sandbox": walls}
        if "arguments" in given and not given["arguments"].is_object:
            raise ValueError("`input` is the schema of an object, with a property for each argument")
        return replace(self, **given)


def _walls(declared: Any) -> Sandbox | None:
    if declared is None or declared is False or isinstance(declared, Sandbox):
        return declared or None
    try:
        return Sandbox(**({} if declared is True else declared))
    except ValidationError as invalid:
        raise ValueError("; ".join(f"{dotted(('sandbox', *e['loc']))}: {e['msg']}" for e in invalid.errors())) from None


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
        description, notes = _documentation(inspect.getdoc(function) or "")
        arguments = Schema({"type": "object"}) if "input" in options else _arguments(function, notes)
        made = Tool(function, name, description, arguments).having(options)
        if "input" in options:
            _require_fit(made)
        return made
    except (ValueError, TypeError, NameError) as error:
        raise UsageError(f"tool '{name}': {error if isinstance(error, ValueError) else describe(error)}") from None


def context_parameter(function: Callable[..., Any]) -> str | None:
    try:
        parameters = signature(function).parameters
    except ValueError:  # a built-in function may have no signature
        return None
    return next((name for name, each in parameters.items() if "ToolContext" in str(each.annotation)), None)


def _require_fit(made: Tool) -> None:
    """A schema that the function cannot take would otherwise fail only in a call, and leave an effect in doubt."""
    names = [*made.arguments.json.get("properties", ()), *filter(None, [made.context])]
    try:
        signature(made.function).bind(**dict.fromkeys(names))
    except TypeError as error:
        raise ValueError(f"`input` does not fit the function: {error}") from None


def _require_takes(function: Callable[..., Any] | None, option: str, *names: str) -> None:
    """An undo that cannot be called would otherwise be found out only when it is needed."""
    if function is not None:
        try:
            signature(function).bind(*names, **dict.fromkeys(filter(None, [context_parameter(function)])))
        except TypeError:
            raise ValueError(f"`{option}` is a function that takes ({', '.join(names)})") from None
        except ValueError:  # a built-in function may have no signature
            pass


def _arguments(function: Callable[..., Any], notes: Mapping[str, str]) -> Schema:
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
    return Schema(create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields))


def _documentation(text: str) -> tuple[str, dict[str, str]]:
    if "\n" not in text:
        return text, {}
    import docstring_parser

    parsed = docstring_parser.parse(text)
    return (parsed.description or "").strip(), {p.arg_name: p.description for p in parsed.params if p.description}
