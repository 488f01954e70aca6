"""Choosing a back end. Code that none can confine is not run."""

from catherd.spec.errors import NotDone, UsageError
from catherd.spec.threads import in_thread
from catherd.tools.sandbox import bubblewrap, monty
from catherd.tools.sandbox.container import Container
from catherd.tools.sandbox.job import Backend, Job, Outcome
from catherd.tools.workshop import Bench

BACKENDS: dict[str, Backend] = {
    "bubblewrap": bubblewrap,
    "podman": Container("podman"),
    "docker": Container("docker"),
    "monty": monty,
}


def choose(job: Job) -> Backend:
    """The first that can run the job. Raises UsageError, with what each one lacks."""
    reasons = []
    for name in BACKENDS if job.walls.backend == "auto" else [job.walls.backend]:
        if (reason := BACKENDS[name].lacks(job)) is None:
            return BACKENDS[name]
        reasons.append(f"{name}: {reason}")
    raise UsageError("no sandbox can run this, and it is never run without one. " + "; ".join(reasons))


async def run(job: Job) -> Outcome:
    return await (await in_thread(lambda: choose(job))).run(job)


async def run_on(bench: Bench, job: Job) -> Outcome:
    """Run a tool's job, and note what it used."""
    async with bench.workshop.sandboxes:
        try:
            backend = await in_thread(lambda: choose(job))
        except UsageError as error:
            raise NotDone(str(error)) from None
        outcome = await backend.run(job)
    bench.used |= {"sandbox": outcome.backend, "cpu": round(outcome.cpu, 4)}
    bench.used |= {"memory": outcome.memory} if outcome.memory else {}
    return outcome
