"""What agents and contracts declare about working with others."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from pydantic.dataclasses import dataclass

from catherd.spec.fields import DECLARED, Condition, Duration, Listed, Positive

Names = Annotated[Sequence[str], Listed]
PARENT, PERSON = "parent", "person"
OWN_TOPICS = "catherd."


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class Accept:
    """Who accepts an output that has passed its checks: the parent, a person, or a reviewing agent."""

    by: str = PARENT
    when: Condition | None = None


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class Arbitration:
    """Gives each task to several agents, and says how to decide where they differ."""

    agents: Annotated[Sequence[str], Field(min_length=2)]
    sources: Names | None = None
    freshness: str | None = None
    arbiter: str | None = None


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class ContextView:
    """The labels of the context that an agent may read or write, and those that it is shown unasked."""

    read: Names = ()
    write: Names = ()
    show: Names = ()

    @property
    def labels(self) -> list[str]:
        return list(dict.fromkeys([*self.read, *self.show, *self.write]))


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class Memory:
    size: Annotated[Positive, Field(le=1000)] = 20
    per: Literal["session", "user"] = "session"


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class Wait:
    """A step that waits for an event. `key` is a template, and picks the event that has the same key."""

    topic: str
    timeout: Duration
    key: Any = None
    users: Names = ()  # whose events count, besides those of the run's own user


def _as_accept(value: Any) -> Any:
    return {"by": value} if isinstance(value, str) else value


def _as_memory(value: Any) -> Any:
    return {} if value is True else None if value is False else value


DeclaredAccept = Annotated[Accept, BeforeValidator(_as_accept, json_schema_input_type=Accept | str)]
DeclaredMemory = Annotated[Memory | None, BeforeValidator(_as_memory, json_schema_input_type=Memory | bool)]


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a topic or a label fits a pattern. The harness's own topics have to be asked for by their prefix."""
    is_own = name.startswith(OWN_TOPICS)
    return any(fnmatchcase(name, each) and (not is_own or each.startswith(OWN_TOPICS)) for each in patterns)


def overlap(patterns: Iterable[str], others: Sequence[str]) -> bool:
    return any(matches(each, others) or any(matches(other, [each]) for other in others) for each in patterns)


def is_version(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})*", text))


def is_compatible(offered: str, wanted: str) -> bool:
    """The same major version, and no older."""
    have, want = ([*map(int, version.split(".")), 0, 0][:3] for version in (offered, wanted))
    return have[0] == want[0] and have >= want
