"""CEL expressions, and the `${{ … }}` templates that hold them."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import cache, cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Protocol

from catherd.spec.errors import Where, unknown
from catherd.spec.values import as_text

if TYPE_CHECKING:
    from cel_expr_python import cel

MAX_LENGTH = 10_000
_STRING = r'''"""[\s\S]*?"""|\'\'\'[\s\S]*?\'\'\'|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*\''''
_MEMBER = r"""(?:\s*\.\??\s*(\w+)|\s*\[\??\s*["']([^"']*)["']\s*\])"""
_NAMES = re.compile(rf"{_STRING}|(?<![\w.])([A-Za-z_]\w*){_MEMBER}?")
_WHOLE_SOURCE = re.compile(
    rf"{_STRING}|(?<![\w.])(?:(count_by|sum|pluck|size)\(\s*sources{_MEMBER}\s*(?=[,)])|sources{_MEMBER}\.size\((?=\)))"
)
_PATH = re.compile(r"[a-z]+(\.(?!(in|true|false|null)\b)[A-Za-z_]\w*)*", re.ASCII)
_BRACES = re.compile(rf"{_STRING}|[{{}}]")


class ExpressionError(ValueError):
    """An expression cannot be compiled, or has no value for these variables."""


class Data(Protocol):
    """What an expression can ask of a source."""

    def size(self) -> int: ...
    def count_by(self, column: str) -> Mapping[str, int]: ...
    def sum(self, column: str) -> float: ...
    def pluck(self, column: str) -> list[Any]: ...
    def value(self) -> Any: ...


_sources: ContextVar[Mapping[str, Data]] = ContextVar("sources")


class Expression:
    def __init__(self, text: str, variables: tuple[str, ...]) -> None:
        self.text = text
        if len(text) > MAX_LENGTH:
            raise ExpressionError(f"an expression can be {MAX_LENGTH:,} characters long at most")
        # Handing a value on is the commonest use, and needs no CEL, which is slow to load.
        path = text.split(".") if _PATH.fullmatch(text) else [""]
        self._path, self._variables = path if path[0] in variables and path[0] != "sources" else [], variables
        if not self._path:
            self._program = _compile(text, variables)
        # The members that the text names on each variable; None stands for the variable as a whole.
        self.reads = _reads(text, variables)
        # A table can have a million rows, so it is asked for totals where CEL would walk it.
        if "sources" in self.reads and (pushed := _WHOLE_SOURCE.sub(_ask_source, text)) != text:
            self._program, text = _compile(pushed, variables), pushed
        self._needs = _reads(text, variables)

    @cached_property
    def _program(self) -> cel.Expression:
        return _compile(self.text, self._variables)

    def members(self, variable: str) -> set[str]:
        return {name for name in self.reads.get(variable, ()) if name}

    def evaluate(self, variables: Mapping[str, Any]) -> Any:
        if self._path:
            found: Any = variables
            for part in self._path:
                if not isinstance(found, dict) or part not in found:
                    break
                found = found[part]
            else:
                return found
        from cel_expr_python import cel

        token = _sources.set(variables.get("sources", {}))
        try:
            data = {name: _needed(name, variables[name], members) for name, members in self._needs.items()}
            value = self._program.eval(data=data)
        except RuntimeError as error:
            if "Iteration budget" in str(error):
                raise ExpressionError("it loops over 10,000 items; use count_by, sum, pluck or Python") from None
            raise ExpressionError(str(error)) from None
        finally:
            _sources.reset(token)
        if value.type() == cel.Type.ERROR:
            raise ExpressionError(_tidy(str(value.plain_value())))
        return _ordered(value.plain_value())

    def holds(self, variables: Mapping[str, Any]) -> bool:
        value = self.evaluate(variables)
        if not isinstance(value, bool):
            raise ExpressionError(f"it gives {type(value).__name__}, where true or false is needed")
        return value


@lru_cache(maxsize=8192)
def expression(text: str, variables: tuple[str, ...]) -> Expression:
    """Compile CEL, written bare or as one `${{ … }}`."""
    if text.lstrip().startswith("${{") and len(pieces := _split(text.strip())) == 3 and not pieces[2]:
        text = pieces[1]
    return Expression(text.strip(), variables)


def fill(template: Any, variables: Mapping[str, Any]) -> Any:
    """Fill a value's templates in one pass. Text that is one `${{ … }}` keeps the type of its value."""
    if isinstance(template, dict):
        return {key: fill(item, variables) for key, item in template.items()}
    if isinstance(template, list):
        return [fill(item, variables) for item in template]
    if not isinstance(template, str) or "${{" not in template:
        return template
    pieces: list[Any] = list(_split(template))
    for at in range(1, len(pieces), 2):
        try:
            pieces[at] = expression(pieces[at], tuple(variables)).evaluate(variables)
        except ExpressionError as error:
            raise ExpressionError(f"cannot evaluate `{pieces[at].strip()}`: {error}") from None
    if len(pieces) == 3 and not (pieces[0] + pieces[2]).strip():
        return pieces[1]
    return "".join(map(as_text, pieces))


def templates(value: Any, where: Where = ()) -> Iterator[tuple[Where, str]]:
    """Each piece of text in a value that holds a template, with its place."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from templates(item, (*where, key))
    elif isinstance(value, str) and "${{" in value:
        yield where, value


def inside(template: str, variables: tuple[str, ...]) -> list[Expression]:
    return [expression(text, variables) for text in _split(template)[1::2]]


@lru_cache(maxsize=8192)
def _split(template: str) -> tuple[str, ...]:
    """Text and CEL in turn. Braces in CEL's own maps and strings do not close a template."""
    pieces, at = [], 0
    while (start := template.find("${{", at)) >= 0:
        depth = 0
        for token in _BRACES.finditer(template, start + 3):
            if not depth and template.startswith("}}", token.start()):
                break
            depth += {"{": 1, "}": -1}.get(token[0], 0)
        else:
            raise ExpressionError("`${{` is never closed by `}}`")
        pieces += [template[at:start], template[start + 3 : token.start()]]
        at = token.start() + 2
    return (*pieces, template[at:])


def _reads(text: str, variables: tuple[str, ...]) -> dict[str, set[str | None]]:
    reads: dict[str, set[str | None]] = {}
    for found in _NAMES.finditer(text):
        if found[1] in variables:
            is_method = text[found.end() :].lstrip().startswith("(")
            reads.setdefault(found[1], set()).add(None if is_method else found[2] or found[3])
    return reads


def _needed(name: str, value: Any, members: set[str | None]) -> Any:
    """CEL copies all that it is given, so it is given only what the expression names."""
    if isinstance(value, Mapping) and None not in members:
        value = {key: value[key] for key in members if key in value}
    return {key: source.value() for key, source in value.items()} if name == "sources" else value


def _ask_source(found: re.Match[str]) -> str:
    name = found[2] or found[3] or found[4] or found[5]
    return f'source_{found[1] or "size"}("{name}"' if name else found[0]


def _compile(text: str, variables: tuple[str, ...]) -> cel.Expression:
    try:
        return _environment(variables).compile(text)
    except RuntimeError as error:
        message = _tidy(str(error))
        if name := re.match(r"undeclared reference to '(\w+)", message):
            message = unknown("name", name[1], (*variables, "count_by", "sum", "pluck", "size"))
        if "unexpected character" in message and re.search("[“”‘’]", text):  # noqa: RUF001
            message = "curly quotes are not quotes, so write straight ones"
        if "unterminated string" in message:
            message += "; in YAML, ` #` starts a comment unless the whole value is in quotes"
        if "'_?_:_'" in message and "null_type" in message:
            message = "both sides of `? :` need one type, so write dyn(null) for null"
        raise ExpressionError(f"bad expression `{' '.join(text.split())}`: {message}") from None


def _tidy(message: str) -> str:
    message = re.sub(r"^[A-Z_]+: (ERROR: <input>:[-\d:]+ )?", "", message.partition("\n")[0])
    return message.replace("Key not found in map :", "there is no field")


def _ordered(value: Any) -> Any:
    """CEL's maps come back in an order that differs between processes, and a prompt should not."""
    if isinstance(value, dict):
        return {key: _ordered(value[key]) for key in sorted(value, key=str)}
    return [_ordered(item) for item in value] if isinstance(value, list) else value


def _pluck(rows: list[Any], column: str) -> list[Any]:
    if not all(isinstance(row, dict) and column in row for row in rows):
        raise ExpressionError(f"not every item has the field '{column}'")
    return [row[column] for row in rows]


def _sum(values: list[Any]) -> float:
    numbers = [value for value in values if value is not None]
    return sum(numbers) if all(isinstance(n, int) for n in numbers) else math.fsum(numbers)


def _count_by(rows: list[Any], column: str) -> dict[str, int]:
    return dict(Counter("" if value is None else as_text(value) for value in _pluck(rows, column)))


def _on_source(method: str) -> Callable[..., Any]:
    def call(name: str, *args: str) -> Any:
        if name not in (sources := _sources.get()):
            raise ExpressionError(unknown("source", name, sources))
        return getattr(sources[name], method)(*args)

    return call


@cache
def _environment(variables: tuple[str, ...]) -> cel.Env:
    from cel_expr_python import cel
    from cel_expr_python.ext import ext_bindings, ext_lists, ext_math, ext_optional, ext_strings

    rows, text = cel.Type.List(cel.Type.DYN), cel.Type.STRING
    overloads: dict[str, list[tuple[list[cel.Type], Callable[..., Any]]]] = {
        "count_by": [([rows, text], _count_by)],
        "pluck": [([rows, text], _pluck)],
        "sum": [([rows], _sum), ([rows, text], lambda items, column: _sum(_pluck(items, column)))],
        "source_size": [([text], _on_source("size"))],
        **{f"source_{name}": [([text, text], _on_source(name))] for name in ("count_by", "sum", "pluck")},
    }
    return cel.NewEnv(
        variables=dict.fromkeys(variables, cel.Type.DYN),
        functions=[
            cel.FunctionDecl(name, [cel.Overload(f"{name}{len(a)}", cel.Type.DYN, a, impl=f) for a, f in forms])
            for name, forms in overloads.items()
        ],
        extensions=[
            ext_strings.ExtStrings(),
            ext_math.ExtMath(),
            ext_lists.ExtLists(),
            ext_optional.ExtOptional(),
            ext_bindings.ExtBindings(),
        ],
    )
