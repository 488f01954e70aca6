"""What all the requests of one server share: the team, the limits, and the load."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from starlette.requests import Request

from catherd.insight import overview
from catherd.insight.planes import planes
from catherd.server.keys import Key, Keys
from catherd.server.problems import Refusal
from catherd.server.uploads import Uploads
from catherd.store.database import Transaction
from catherd.team import Team

STALE = 0.25
PATIENCE = 0.1


@dataclass(frozen=True)
class Settings:
    max_body: int = 5_000_000
    max_upload: int = 200_000_000
    rate: float = 500  # requests a second for each key
    max_queue: int = 10_000
    max_streams: int = 1000  # for each key
    uploads: Path | None = None


class Buckets:
    """A token bucket for each name, which holds two seconds' worth."""

    def __init__(self, rate: float) -> None:
        self._rate = rate
        self._levels: dict[str, tuple[float, float]] = {}

    def take(self, name: str) -> None:
        now, full = time.monotonic(), max(2 * self._rate, 1)
        if len(self._levels) > 100_000:
            self._levels.clear()
        level, then = self._levels.get(name, (full, now))
        level = min(full, level + (now - then) * self._rate)
        if level < 1:
            raise Refusal(429, f"more than {self._rate:g} requests a second", retry_after=1)
        self._levels[name] = level - 1, now


class Service:
    def __init__(self, team: Team, settings: Settings) -> None:
        self.team, self.settings, self.keys = team, settings, Keys(team)
        self.roles = team.definition.access.all_roles
        self.uploads = Uploads((settings.uploads or team.folder / ".catherd-uploads").resolve())
        self._rates, self._strangers = Buckets(settings.rate), Buckets(20)
        self.streams: Counter[str] = Counter()
        self.draining = False
        self._depth, self._counted = 0, -STALE
        self._planes: dict[float, dict[str, Any]] = {}
        self._drawing: dict[float, asyncio.Task[None]] = {}

    def pace(self, request: Request, key: Key | None) -> None:
        """Count a request against its key, or against its address if it has none."""
        if key:
            self._rates.take(key.id)
        else:
            self._strangers.take(request.client.host if request.client else "")

    async def write[T](self, work: Callable[[Transaction], T]) -> T:
        async with self.team.opened() as engine:
            return await engine.database.write(work)

    async def planes(self, seconds: float) -> dict[str, Any] | None:
        """The newest charts there are. A busy journal takes long to read, and no page waits for that."""

        async def draw() -> None:
            began = time.monotonic()
            try:
                self._planes[seconds] = await planes(self.team, seconds)
                drawn.set()
                await asyncio.sleep(4 * (time.monotonic() - began))  # so that charts take a fifth of the time at most
            finally:
                del self._drawing[seconds]

        if seconds not in self._drawing:
            drawn = asyncio.Event()
            self._drawing[seconds] = asyncio.create_task(draw())
            with suppress(TimeoutError):
                await asyncio.wait_for(drawn.wait(), PATIENCE)
        return self._planes.get(seconds)

    async def admit(self) -> None:
        """Make sure that there is room for one more run."""
        if self.draining:
            raise Refusal(503, "the server is shutting down", retry_after=5)
        if time.monotonic() - self._counted > STALE:
            self._counted = time.monotonic()
            self._depth = await self.team.query(overview.depth)
        if self._depth >= self.settings.max_queue:
            raise Refusal(429, f"the queue is full, with {self._depth:,} tasks", retry_after=5)
        self._depth += 1
