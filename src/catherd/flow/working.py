"""Working on every run that is due, whoever submitted it."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from catherd.bus.post import Post
from catherd.flow.children import stop
from catherd.flow.engine import Engine
from catherd.harness.messages import Stop
from catherd.spec.errors import UsageError, unknown

SLOTS = 64
DRAIN = 20.0


@asynccontextmanager
async def working(engine: Engine, agents: Iterable[str] | None, slots: int, drain: float) -> AsyncIterator[None]:
    from catherd.bus.shift import Shift

    team, named = engine.definition, [agents] if isinstance(agents, str) else list(agents or ())
    for name in named:
        if name not in team.agents:
            raise UsageError(unknown("agent", name, team.agents))
    if slots < 1:
        raise UsageError(f"slots should be at least 1, not {slots}")
    if engine.bus.shift:
        raise UsageError("this team is already working")
    await engine.resources.open()
    shift = Shift(
        engine.bus,
        queues=named or team.agents.keys(),
        light=team.workflows.keys() - team.agents.keys(),
        only=bool(named),
        slots=slots,
        version=team.id,
        quarantine=_quarantine,
    )
    try:
        await shift.begin()
        yield
    finally:
        await shift.end(drain)


def _quarantine(post: Post, task: str) -> None:
    """The task is stopped before it does anything new, and so fails as any other does, with its effects undone."""
    stop(post, task, Stop(code="quarantined", message="workers kept dying while they handled this task"))
