"""Guards look at a task's input, its tools' results and its output, and may change or block them."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, model_validator
from pydantic.dataclasses import dataclass

from catherd.spec.errors import describe
from catherd.spec.fields import DECLARED, Code, Listed
from catherd.spec.sandbox import Size
from catherd.spec.threads import is_async
from catherd.spec.values import decode, encode, lenient

Stage = Literal["input", "result", "output"]
Sensitive = Literal["secrets", "email", "phone", "card", "iban", "ssn", "ip"]


class Blocked(Exception):
    """Raised by a guard that will not let a value through. The agent or the caller is told its message."""


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.PatternError as error:
        raise ValueError(f"is not a regular expression: {error}") from None
    return text


Patterns = Annotated[Sequence[Annotated[str, AfterValidator(_pattern)]], Listed]


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class Guard:
    """Its rules apply in the order of these fields."""

    on: Annotated[Sequence[Stage], Listed] = ("input", "result", "output")
    max_size: Size | None = None
    deny: Patterns = ()
    redact: Annotated[Sequence[Sensitive], Listed] = ()
    redact_patterns: Patterns = ()
    python: Code | None = None

    @model_validator(mode="after")
    def _has_a_rule(self) -> Guard:
        if not (self.max_size or self.deny or self.redact or self.redact_patterns or self.python):
            raise ValueError("a guard needs `max_size`, `deny`, `redact`, `redact_patterns` or `python`")
        if self.python and is_async(self.python):
            raise ValueError("a guard's function is a plain `def`, not `async def`")
        return self

    def apply(self, value: Any, env: Mapping[str, str]) -> Any:
        if self.max_size and (size := len(encode(value))) > self.max_size:
            raise Blocked(f"it takes {size:,} bytes, over the limit of {self.max_size:,}")
        if self.deny:
            _each_text(value, self._denied)
        if self.redact or self.redact_patterns:
            from catherd.spec.redaction import Redactor

            redactor = Redactor(self.redact, self.redact_patterns, env)
            value = _each_text(value, redactor.text, redactor.field)
        return self._own(self.python, value) if self.python else value

    def _denied(self, text: str) -> str:
        for pattern in self.deny:
            if re.search(pattern, text):
                raise Blocked(f"it matches the denied pattern `{pattern}`")
        return text

    def _own(self, function: Callable[..., Any], value: Any) -> Any:
        try:
            changed = function(decode(encode(value)))
        except Blocked:
            raise
        except Exception as error:  # a broken guard lets nothing through
            raise Blocked(describe(error)) from None
        if changed is False:
            raise Blocked(f"{getattr(function, '__name__', 'the guard')} refused it")
        return value if changed is None or changed is True else decode(lenient(changed))


def guarded(guards: Iterable[Guard], stage: Stage, value: Any, env: Mapping[str, str] | None = None) -> Any:
    """A JSON value after the guards of a stage. Raises ValueError, in words that follow the value's name."""
    try:
        for guard in guards:
            if stage in guard.on:
                value = guard.apply(value, env or {})
    except Blocked as reason:
        raise ValueError(f"was blocked by a guard: {reason}") from None
    return value


def _each_text(
    value: Any, change: Callable[[str], str], field: Callable[[str, Any], Any] = lambda _, item: item
) -> Any:
    if isinstance(value, list):
        return [_each_text(item, change, field) for item in value]
    if not isinstance(value, dict):
        return change(value) if isinstance(value, str) else value
    changed: dict[str, Any] = {}
    for at, (key, item) in enumerate(value.items()):
        name = change(key)  # two keys can be redacted to the same text
        changed[f"{name} {at}" if name in changed else name] = _each_text(field(key, item), change, field)
    return changed


if TYPE_CHECKING:
    Guards = Sequence[Any]  # declared as mappings, functions or Guards
else:
    Guards = list[Annotated[Guard, BeforeValidator(lambda value: {"python": value} if callable(value) else value)]]
