"""What a task, a run, a session or a user may spend."""

from collections.abc import Mapping
from dataclasses import field
from functools import cached_property

from pydantic.dataclasses import dataclass

from catherd.spec.fields import DECLARED, Amount, Count, Duration, Positive

TASK_DEFAULTS = {"model_calls": 12, "tool_calls": 100_000}
RUN_DEFAULTS = {"model_calls": 50_000, "tasks": 25_000}
TIME = 15 * 60.0
WAIT = 5 * 60.0
REPAIRS = 2
SIZE = 4_000_000


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class Spending:
    """Amounts that are counted over a whole tree of tasks."""

    model_calls: Count | None = None
    tool_calls: Count | None = None
    tasks: Count | None = None
    tokens: Count | None = None
    cost: Amount | None = None
    cpu: Duration | None = None  # in sandboxes
    calls: Mapping[str, Count] = field(default_factory=dict)

    @cached_property
    def caps(self) -> dict[str, float]:
        """Each limited amount, by the name of its counter."""
        named = {name: getattr(self, name) for name in ("model_calls", "tool_calls", "tasks", "tokens", "cost", "cpu")}
        quotas = {f"calls.{name}": cap for name, cap in self.calls.items()}
        return {name: cap for name, cap in named.items() if cap is not None} | quotas


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class Limits(Spending):
    """The limits of a task and of everything under it."""

    time: Duration | None = None
    deadline: Duration | None = None
    wait: Duration | None = None
    repairs: Count | None = None
    size: Positive | None = None


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class RunLimits(Limits):
    hops: Count = 10  # events and delegations, one after another
    depth: Count = 2  # levels of delegation


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class Allowance(Spending):
    """What many runs may spend together, in all or in each period."""

    per: Duration | None = None


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class TeamLimits:
    run: RunLimits = field(default_factory=RunLimits)
    session: Allowance = field(default_factory=Allowance)
    user: Allowance = field(default_factory=Allowance)


def tightest(*values: float | None) -> float | None:
    return min((value for value in values if value is not None), default=None)
