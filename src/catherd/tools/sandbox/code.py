"""The work of `run_python` and `run_shell`."""

from typing import Any, Literal

from catherd.spec.errors import UsageError
from catherd.spec.sandbox import Sandbox
from catherd.spec.threads import in_thread
from catherd.spec.tool import ToolContext
from catherd.tools.sandbox import backends
from catherd.tools.sandbox.job import SOURCES, Job
from catherd.tools.staging import staged_sources
from catherd.tools.workshop import Bench

MAX_COMMAND = 100_000  # Linux takes 128 KiB in one argument


async def run_code(kind: Literal["python", "shell"], code: str, walls: Sandbox, context: ToolContext) -> dict[str, Any]:
    bench: Bench = context.bench
    if kind == "shell" and len(code.encode()) > MAX_COMMAND:
        raise UsageError(f"a command can take {MAX_COMMAND:,} bytes at most")
    copy = await in_thread(lambda: staged_sources(bench.workshop, context.sources)) if context.sources else None
    mounts = {SOURCES: copy.path} if copy else {}
    outcome = await backends.run_on(
        bench, Job(kind, code, walls, bench.files, mounts, bench.cpu_left, bench.workshop.folder)
    )
    # A command's status is an answer, as grep's is. An exception is a failure.
    if outcome.stopped or (outcome.exit and kind == "python"):
        raise UsageError(outcome.complaint(walls))
    written = [name for name, data in sorted(outcome.files.items()) if bench.files.get(name) != data]
    bench.files = outcome.files
    # No value that agents handle may hold a NUL.
    printed = {"stdout": outcome.stdout.replace("\0", "\ufffd"), "stderr": outcome.stderr.replace("\0", "\ufffd")}
    return {"exit": outcome.exit, **printed, "files": written}
