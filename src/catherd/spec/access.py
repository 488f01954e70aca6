"""Who may do what through the server."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field
from fnmatch import fnmatchcase
from typing import Annotated, Literal, get_args

from pydantic.dataclasses import dataclass

from catherd.spec.fields import DECLARED, Flag, Listed

Patterns = Annotated[Sequence[str], Listed]
Power = Literal["cancel", "correct", "audit", "metrics", "keys"]
ReviewKind = Literal["approval", "in_doubt", "escalation"]
ALL = ("*",)
KINDS: tuple[ReviewKind, ...] = get_args(ReviewKind)


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class Role:
    """What a key may use. Names are matched with `*` and `?`."""

    contracts: Patterns = ()
    workflows: Patterns = ()
    agents: Patterns = ALL
    labels: Patterns = ()
    topics: Patterns = ()
    reviews: Annotated[Sequence[ReviewKind], Listed] = ()
    sees: Literal["own", "all"] = "own"
    may: Annotated[Sequence[Power], Listed] = ()


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class Access:
    """A team's roles, which add to the built-in ones or replace them."""

    roles: Mapping[str, Role] = field(default_factory=dict)
    self_approval: Flag = True

    @property
    def all_roles(self) -> dict[str, Role]:
        everything: dict[str, Sequence[str]] = {"contracts": ALL, "workflows": ALL, "labels": ALL, "topics": ALL}
        powers: Sequence[Power] = ("cancel", "correct", "audit", "metrics", "keys")
        return {
            "admin": Role(**everything, reviews=KINDS, sees="all", may=powers),
            "reviewer": Role(reviews=KINDS, sees="all", may=("cancel", "correct")),
            "user": Role(contracts=ALL, workflows=ALL),
            "viewer": Role(sees="all", may=("metrics",)),
            **self.roles,
        }


def allows(patterns: Iterable[str], name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
