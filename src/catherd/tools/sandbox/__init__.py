"""Running code that nobody has read. These two functions are for checks and tools of your own."""

from collections.abc import Mapping
from typing import Any, Literal

from catherd.spec.sandbox import Sandbox
from catherd.tools.sandbox import backends
from catherd.tools.sandbox.job import Job, Outcome

__all__ = ["Outcome", "run_python", "run_shell"]


async def run_python(code: str, files: Mapping[str, str | bytes] | None = None, **walls: Any) -> Outcome:
    """Run Python in a scratch folder that holds `files`. The keywords are those of `Sandbox`."""
    return await _run("python", code, files or {}, walls)


async def run_shell(command: str, files: Mapping[str, str | bytes] | None = None, **walls: Any) -> Outcome:
    """Run a command of `sh` in a scratch folder that holds `files`. The keywords are those of `Sandbox`."""
    return await _run("shell", command, files or {}, walls)


async def _run(kind: Literal["python", "shell"], code: str, files: Mapping[str, str | bytes], walls: Any) -> Outcome:
    if "hosts" in walls:
        raise TypeError("`hosts` is for a tool of your own; this code gets no network")
    data = {name: each.encode() if isinstance(each, str) else each for name, each in files.items()}
    return await backends.run(Job(kind, code, Sandbox(**walls), data))
