"""Working on every run that is due, whoever submitted it."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from catherd.bus.dispatcher import InProcess
from catherd.flow.engine import Engine

SLOTS = 64
DRAIN = 20.0


@asynccontextmanager
async def working(engine: Engine, agents: Iterable[str] | None, slots: int, drain: float) -> AsyncIterator[None]:
    dispatcher = engine.bus.dispatcher
    if not isinstance(dispatcher, InProcess):
        raise TypeError(dispatcher)
    dispatcher.everything = True
    try:
        yield
    finally:
        dispatcher.everything = False
