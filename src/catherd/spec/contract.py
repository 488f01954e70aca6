"""A contract is a named, versioned kind of work."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, field
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from pydantic.dataclasses import dataclass

from catherd.spec import code
from catherd.spec.fields import DECLARED, Code, Condition, Count, Duration, Flag, Listed, Shape
from catherd.spec.guards import Guards
from catherd.spec.limits import Limits
from catherd.spec.models import DeclaredCache
from catherd.spec.oversight import Example
from catherd.spec.schema import Schema
from catherd.spec.together import Accept, Arbitration, DeclaredAccept, Names, is_version
from catherd.spec.watch import DeclaredWatch

ANY_OBJECT = Schema({"type": "object"})
EVIDENCE = ("input", "sources", "calls", "results")
VERIFYING = (*EVIDENCE, "output")


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class Check:
    """A condition that an output must meet, in CEL or in Python."""

    cel: Condition | None = None
    python: Code | None = None
    message: str | None = None

    @model_validator(mode="after")
    def _one_language(self) -> Check:
        if (self.cel is None) == (self.python is None):
            raise ValueError("a check has either `cel` or `python`")
        return self

    def __str__(self) -> str:
        return code.reference(self.python) if self.python else str(self.cel)


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class Ground:
    """Ties a field or an argument to the evidence, which a CEL expression picks."""

    copy: str | None = None
    one_of: str | None = None
    quote: str | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Ground:
        if [self.copy, self.one_of, self.quote].count(None) != 2:
            raise ValueError("give exactly one of `copy`, `one_of` and `quote`")
        return self

    @property
    def text(self) -> str:
        return self.copy or self.one_of or self.quote or ""


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class Recovery:
    """What happens when an attempt fails: retries, the fallback agent, then the default or a person."""

    retries: Annotated[Count, Field(le=100)] = 0
    backoff: Duration = 1.0
    fallback: str | None = None
    default: Any = None
    escalate: Flag = False


def _as_check(value: Any) -> Any:
    if isinstance(value, dict) and len(value) == 1 and not str(next(iter(value))).isidentifier():
        raise ValueError("YAML reads the `: ` in this check as a mapping; put the whole check in quotes")
    return {"cel": value} if isinstance(value, str | bool) else {"python": value} if callable(value) else value


def _is_version(text: str) -> str:
    if not is_version(text):
        raise ValueError('a version is numbers with dots between them, such as "1.0"')
    return text


if TYPE_CHECKING:
    Checks = Sequence[Any]  # declared as CEL text, functions or Checks
    Watched = Any  # declared as fields, a mapping or a Watch
else:
    Watched = DeclaredWatch | None
    Checks = Annotated[
        list[Annotated[Check, BeforeValidator(_as_check, json_schema_input_type=Check | str)]],
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    ]


@dataclass(frozen=True, config=DECLARED)
class Contract:
    """What a task takes, must return, may touch and may spend, and how its result is checked."""

    name: str
    _: KW_ONLY
    objective: str = ""
    version: Annotated[str, AfterValidator(_is_version)] = "1.0"
    input: Shape = ANY_OBJECT
    output: Shape = ANY_OBJECT
    checks: Checks = field(default_factory=list)
    examples: Sequence[Example] = ()
    must_call: Annotated[Sequence[str], Listed] = ()
    tools: Annotated[Sequence[str], Listed] | None = None
    forbidden_tools: Annotated[Sequence[str], Listed] = ()
    sources: Annotated[Sequence[str], Listed] | None = None
    grounding: Mapping[str, Ground] = field(default_factory=dict)
    model: str | None = None
    attach: Annotated[Sequence[str], Listed] = ()
    cache: DeclaredCache = None
    guards: Guards = field(default_factory=list)
    untrusted_input: Flag = False
    when_tainted: Annotated[Sequence[str], Listed] = ()  # the effects that need no approval although it is tainted
    on: Names = ()
    emits: Names | None = None
    must_emit: Mapping[str, Condition] = field(default_factory=dict)
    accept: DeclaredAccept = field(default_factory=Accept)
    arbitration: Arbitration | None = None
    limits: Limits = field(default_factory=Limits)
    recovery: Recovery = field(default_factory=Recovery)
    watch: Watched = None
