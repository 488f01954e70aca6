"""A model's limits on concurrency and rate, which all runs share."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from catherd.bus.shared import Shared
from catherd.models.base import Request
from catherd.models.wire import TIMEOUT
from catherd.spec.models import ModelSettings

POLL = 0.05
LONGEST_CALL = 10  # timeouts; a stream may outlast one, and a dead worker's place must lapse in the end


class Throttle:
    def __init__(self, key: str, settings: ModelSettings, shared: Shared) -> None:
        self.key, self._settings, self._shared = f"model:{key}", settings, shared
        self.is_set = bool(settings.concurrency or settings.requests_per_minute or settings.tokens_per_minute)
        self.load = 0  # the calls of this process that are in flight or waiting
        self.reset()

    def reset(self) -> None:
        """A team may be opened again on another event loop."""
        self._places, self._turn = asyncio.Semaphore(self._settings.concurrency or 1), asyncio.Lock()

    @asynccontextmanager
    async def admitted(self, request: Request) -> AsyncIterator[int]:
        """Wait for room, first come first served, and give the tokens that were booked."""
        settings, rates = self._settings, self._shared.rates
        async with AsyncExitStack() as stack:
            if settings.concurrency:
                await stack.enter_async_context(self._places)  # so that only other processes are polled for
                ttl = (settings.timeout or TIMEOUT) * LONGEST_CALL
                while (ticket := await rates.enter(self.key, settings.concurrency, ttl)) is None:  # noqa: ASYNC110
                    await asyncio.sleep(POLL)
                stack.push_async_callback(rates.leave, self.key, ticket)
            booked = request.conversation.estimate() if settings.tokens_per_minute else 0
            # One books at a time, so calls that are given up while they wait leave no debt behind.
            async with self._turn:
                rate = settings.requests_per_minute
                pause = await rates.book(f"{self.key}:requests", 60 / rate) if rate else 0.0
                if pause := max(pause, await self.book_tokens(booked)):
                    await asyncio.sleep(pause)
            yield booked

    async def book_tokens(self, count: int) -> float:
        rate = self._settings.tokens_per_minute
        return await self._shared.rates.book(f"{self.key}:tokens", count * 60 / rate) if rate else 0.0
