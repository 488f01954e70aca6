"""A user's mistake is raised to the caller. A task's failure is reported in its result."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

Where = tuple[str | int, ...]


class CatherdError(Exception):
    """The base of every error that catherd raises to its caller."""


class UsageError(CatherdError):
    """The request cannot be served as it stands. Nothing was changed."""


class InputError(UsageError):
    """A value does not fit its schema. Each problem starts with the path of its field."""

    def __init__(self, problems: Sequence[str]) -> None:
        super().__init__("; ".join(problems))
        self.problems = list(problems)


class NotFoundError(UsageError):
    """There is no run, review, contract or workflow of that name."""


class StoreError(CatherdError):
    """The store cannot be read or written. What it acknowledged before is safe."""


@dataclass(frozen=True)
class Fault:
    """One mistake in a team's declarations."""

    where: Where
    message: str
    file: str | None = None
    line: int = 1
    is_advice: bool = False  # the team runs all the same

    def __str__(self) -> str:
        text = f"{dotted(self.where)}: {self.message}" if self.where else self.message
        text = f"advice: {text}" if self.is_advice else text
        return f"{self.file}:{self.line}: {text}" if self.file else text


class TeamError(UsageError):
    """The team has faults, and `faults` lists all of them."""

    def __init__(self, faults: Sequence[Fault]) -> None:
        super().__init__("\n".join(map(str, faults)))
        self.faults = list(faults)


class NotDone(Exception):
    """Raised by a tool or a Python agent that is sure that its effect did not happen."""


class Failure(Exception):
    """Ends a task, and becomes the error of its report."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code, self.message = code, message


def dotted(where: Iterable[str | int]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in where).removeprefix(".")


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Say that a name is unknown, and suggest the nearest one."""
    names = sorted(known)
    if near := get_close_matches(str(name).lower(), names, n=1):
        hint = f"did you mean '{near[0]}'?"
    elif names:
        hint = "choose from " + ", ".join(names[:20]) + (", …" if len(names) > 20 else "")
    else:
        hint = "there are none"
    return f"unknown {kind} '{str(name)[:100]}'; {hint}"


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
