"""What the runs of a team share and may lose: live text, rate limits and cached answers.

These defaults need no service. A cluster puts its own in their place.
"""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol

Listener = Callable[[bytes], None]
BURST = 1.0  # seconds of a rate's allowance that may be used at once


class Live(Protocol):
    """Publish and subscribe, by run. Nothing is kept for those who come late."""

    async def is_heard(self, run: str) -> bool:
        """Whether anyone listens. A reply is streamed only then."""

    def publish(self, run: str, message: bytes) -> None:
        """Never waits and never raises. One publisher's messages keep their order."""

    def subscribe(self, run: str, listener: Listener) -> AbstractAsyncContextManager[None]: ...


class Rates(Protocol):
    async def book(self, key: str, seconds: float) -> float:
        """Use up this many seconds of a rate's allowance, or give them back, and say how long to wait first."""

    async def enter(self, key: str, places: int, ttl: float) -> str | None:
        """Take one of the places and give its ticket, or None if all are taken. A dead holder's lapses after `ttl`."""

    async def leave(self, key: str, ticket: str) -> None: ...


class Cache(Protocol):
    async def get(self, key: str) -> bytes | None: ...

    async def put(self, key: str, value: bytes, ttl: float) -> None:
        """The value is JSON."""


class LocalLive:
    def __init__(self) -> None:
        self._listeners: dict[str, list[Listener]] = {}

    async def is_heard(self, run: str) -> bool:
        return run in self._listeners

    def publish(self, run: str, message: bytes) -> None:
        for listener in self._listeners.get(run, ()):
            listener(message)

    @asynccontextmanager
    async def subscribe(self, run: str, listener: Listener) -> AsyncIterator[None]:
        self._listeners.setdefault(run, []).append(listener)
        try:
            yield
        finally:
            self._listeners[run].remove(listener)
            if not self._listeners[run]:
                del self._listeners[run]


class LocalRates:
    def __init__(self) -> None:
        self._booked: dict[str, float] = {}  # the time up to which each allowance is used
        self._held: dict[str, set[str]] = {}
        self._tickets = count()

    async def book(self, key: str, seconds: float) -> float:
        now = time.monotonic()
        start = max(self._booked.get(key, now), now)
        self._booked[key] = start + seconds
        return max(0.0, start - now - BURST)

    async def enter(self, key: str, places: int, ttl: float) -> str | None:
        # In one process, no holder dies without leaving.
        if len(held := self._held.setdefault(key, set())) >= places:
            return None
        held.add(ticket := str(next(self._tickets)))
        return ticket

    async def leave(self, key: str, ticket: str) -> None:
        self._held[key].discard(ticket)
        if not self._held[key]:
            del self._held[key]


@dataclass
class Shared:
    live: Live = field(default_factory=LocalLive)
    rates: Rates = field(default_factory=LocalRates)
    cache: Cache | None = None  # None keeps cached answers in the store
