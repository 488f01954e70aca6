"""What every back end is given, and gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from catherd.spec.sandbox import Sandbox

WORK, SOURCES = "/scratch", "/sources"
MAX_FILES = 1000
Limit = Literal["time", "cpu", "memory", "output", "disk"]
ENVIRONMENT = {
    "HOME": "/tmp",  # noqa: S108
    "LANG": "C.UTF-8",
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONUNBUFFERED": "1",
    "OPENBLAS_NUM_THREADS": "1",  # threads count as processes
    "OMP_NUM_THREADS": "1",
}


@dataclass(frozen=True)
class Job:
    # A `tool` is a user's own function, which needs all of Python and not a subset.
    kind: Literal["python", "shell", "tool"]
    code: str
    walls: Sandbox
    files: Mapping[str, bytes] = field(default_factory=dict)  # what the scratch folder starts with
    mounts: Mapping[str, Path] = field(default_factory=dict)  # read-only, by their path inside
    cpu: float | None = None  # what a budget leaves
    hidden: Path | None = None  # the team's folder, in case it lies among the system's own

    def command(self, python: str) -> tuple[list[str], bytes]:
        """The program and its standard input."""
        if self.kind == "shell":
            return ["sh", "-c", self.code], b""
        # A tool must not import what a model has left in the scratch folder.
        return [python, *["-P"] * (self.kind == "tool"), "-"], self.code.encode()


@dataclass
class Outcome:
    """How sandboxed code ended. `stopped` names the limit that ended it, if one did."""

    backend: str
    exit: int = 0
    stdout: str = ""
    stderr: str = ""
    stopped: Limit | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    cpu: float = 0.0
    memory: int | None = None

    @property
    def ok(self) -> bool:
        return not self.exit and not self.stopped

    def complaint(self, walls: Sandbox) -> str:
        """Why it failed, with the end of what it printed."""
        limits = {
            "time": f"{walls.time:g} s",
            "cpu": "CPU time that the budget left",
            "memory": f"{walls.memory:,} bytes of memory",
            "output": f"{walls.output:,} bytes of output",
            "disk": f"{walls.disk:,} bytes or {MAX_FILES:,} files in its scratch folder",
        }
        why = (
            f"it was stopped at its limit of {limits[self.stopped]}" if self.stopped else f"it exited with {self.exit}"
        )
        return "\n".join(filter(None, (why, self.stdout[-600:].strip(), self.stderr[-1200:].strip())))


class Backend(Protocol):
    def lacks(self, job: Job) -> str | None:
        """Why it cannot run this job within its walls, and what to install."""

    async def run(self, job: Job) -> Outcome:
        """Cancelling it ends the code."""
