"""Monty: an interpreter for a subset of Python, which has no way to a file, a process or the network of its own."""

import asyncio
import tempfile
import time
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

from catherd.spec.threads import in_thread
from catherd.tools.sandbox import scratch
from catherd.tools.sandbox.job import WORK, Job, Outcome

MAX_FILE_CALLS = 1_000_000


def lacks(job: Job) -> str | None:
    if job.kind != "python":
        return "it runs only a subset of Python, and so no shell and no tool of your own"
    return None if find_spec("pydantic_monty") else "it is not installed (it comes with catherd's extra `sandbox`)"


async def run(job: Job) -> Outcome:
    import pydantic_monty as monty

    walls, outcome = job.walls, Outcome("monty")
    printed: dict[str, list[str]] = {"stdout": [], "stderr": []}
    room, seconds = walls.output, min(walls.time, walls.time if job.cpu is None else job.cpu)

    def hear(stream: str, text: str) -> None:
        nonlocal room
        printed[stream] += [text[:room]] if room > 0 else []
        if (room := room - len(text.encode())) < 0 and not timer.expired():
            outcome.stopped = "output"
            timer.reschedule(0)

    # Its own clock ends it if this process dies.
    limits = monty.ResourceLimits(
        max_memory=walls.memory, max_feed_duration_secs=seconds + 1, max_suspensions=MAX_FILE_CALLS
    )
    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="catherd-")))
        await in_thread(lambda: scratch.fill(work, job.files))
        mounts = [
            monty.MountDir(host_path=work, virtual_path=WORK, mode="read-write", write_bytes_limit=walls.disk),
            *(monty.MountDir(host_path=path, virtual_path=at, mode="read-only") for at, path in job.mounts.items()),
        ]
        for mount in mounts:
            stack.enter_context(mount)
        # A process for each call: nothing is carried over, and leaving the pool kills it.
        async with monty.AsyncMonty(max_processes=1) as pool, pool.checkout(limits=limits) as session:
            began = time.monotonic()
            try:
                async with asyncio.timeout(seconds) as timer:
                    await session.feed_run(job.code + "\nNone", print_callback=hear, mount=mounts, cwd=WORK)
            except TimeoutError:
                outcome.exit, outcome.stopped = 1, outcome.stopped or ("time" if seconds == walls.time else "cpu")
            except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
                outcome.exit = 1
                printed["stderr"].append(error.display()[-walls.output :])
                if isinstance(error.exception(), MemoryError):
                    outcome.stopped = outcome.stopped or "memory"
            except monty.MontyError as error:
                outcome.exit = 1
                printed["stderr"].append(str(error))
            outcome.cpu = time.monotonic() - began  # it has one thread, so this is the most that it can have used
        await in_thread(lambda: scratch.collect(work, outcome, walls.disk))
    outcome.stdout, outcome.stderr = map("".join, printed.values())
    return outcome
