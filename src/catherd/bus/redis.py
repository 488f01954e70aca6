"""Live text, rate limits and cached answers over Redis. Without it, each process carries on by itself."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.client import PubSub
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from catherd.bus.shared import BURST, Listener, LocalLive, LocalRates, Shared
from catherd.spec.errors import UsageError
from catherd.store.urls import shown

TIMEOUT = 1.0
REST = 3.0  # after a failure, nothing waits for Redis for this long
MAX_UNSENT = 10_000
_NOW = "local time = redis.call('TIME') local now = time[1] + time[2] / 1e6 "
_BOOK = f"""{_NOW}
    local start = math.max(tonumber(redis.call('GET', KEYS[1]) or 0), now)
    local booked = start + ARGV[1]
    redis.call('SET', KEYS[1], string.format('%.6f', booked), 'EX', math.ceil(math.max(booked - now, 0)) + 1)
    return tostring(start - now)"""
_ENTER = f"""{_NOW}
    redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
    if redis.call('ZCARD', KEYS[1]) >= tonumber(ARGV[1]) then return 0 end
    redis.call('ZADD', KEYS[1], now + ARGV[2], ARGV[3])
    redis.call('EXPIRE', KEYS[1], math.max(redis.call('TTL', KEYS[1]), math.ceil(ARGV[2])))
    return 1"""
log = logging.getLogger("catherd")


class _Link:
    def __init__(self, url: str, prefix: str) -> None:
        try:
            pool = BlockingConnectionPool.from_url(url, max_connections=16, retry=Retry(NoBackoff(), 1))
        except ValueError:  # its text can quote the password
            raise UsageError("CATHERD_REDIS is not a valid URL") from None
        self.redis, self.prefix, self._name = Redis.from_pool(pool), prefix, shown(url)
        self._failed: float | None = None

    async def ask(self, question: Callable[[Redis], Any]) -> Any:
        """The answer, or None if Redis gives none."""
        if self._failed is not None and time.monotonic() - self._failed < REST:
            return None
        try:
            async with asyncio.timeout(TIMEOUT):
                answer = await question(self.redis)
        except (RedisError, OSError) as error:
            if self._failed is None:
                log.warning("going on without Redis at %s: %s", self._name, str(error) or "it does not answer")
            self._failed = time.monotonic()
            return None
        self._failed = None
        return answer


class RedisCache:
    def __init__(self, link: _Link) -> None:
        self._link = link

    async def get(self, key: str) -> bytes | None:
        return await self._link.ask(lambda redis: redis.get(f"{self._link.prefix}:cache:{key}"))  # type: ignore[no-any-return]

    async def put(self, key: str, value: bytes, ttl: float) -> None:
        lasts = max(1, int(min(ttl, 1e10) * 1000))
        await self._link.ask(lambda redis: redis.set(f"{self._link.prefix}:cache:{key}", value, px=lasts))


class RedisRates:
    def __init__(self, link: _Link) -> None:
        self._link, self._alone = link, LocalRates()

    async def book(self, key: str, seconds: float) -> float:
        wait = await self._link.ask(lambda redis: redis.eval(_BOOK, 1, f"{self._link.prefix}:rate:{key}", seconds))
        return await self._alone.book(key, seconds) if wait is None else max(0.0, float(wait) - BURST)

    async def enter(self, key: str, places: int, ttl: float) -> str | None:
        ticket = f"shared:{os.urandom(8).hex()}"
        got = await self._link.ask(lambda redis: redis.eval(_ENTER, 1, self._places(key), places, ttl, ticket))
        return await self._alone.enter(key, places, ttl) if got is None else ticket if got else None

    async def leave(self, key: str, ticket: str) -> None:
        if ticket.startswith("shared:"):
            await self._link.ask(lambda redis: redis.zrem(self._places(key), ticket))
        else:
            await self._alone.leave(key, ticket)

    def _places(self, key: str) -> str:
        return f"{self._link.prefix}:places:{key}"


class RedisLive:
    """Listeners in this process are told directly. A message names its sender, so that they do not hear it twice."""

    def __init__(self, link: _Link) -> None:
        self._link, self._here, self._sender = link, LocalLive(), os.urandom(8)
        self._channel = f"{link.prefix}:live:"
        self._unsent: list[tuple[str, bytes]] = []
        self._runs: list[str] = []
        self._pubsub: PubSub | None = None
        self._turn = asyncio.Lock()
        self._sending: asyncio.Task[None] | None = None
        self._hearing: asyncio.Task[None] | None = None

    async def is_heard(self, run: str) -> bool:
        if await self._here.is_heard(run):
            return True
        counts = await self._link.ask(lambda redis: redis.pubsub_numsub(self._channel + run))
        return bool(counts and counts[0][1])

    def publish(self, run: str, message: bytes) -> None:
        self._here.publish(run, message)
        if len(self._unsent) < MAX_UNSENT:
            self._unsent.append((self._channel + run, self._sender + message))
        if not self._sending or self._sending.done():
            self._sending = asyncio.create_task(self._send())

    @asynccontextmanager
    async def subscribe(self, run: str, listener: Listener) -> AsyncIterator[None]:
        async with self._here.subscribe(run, listener):
            self._runs.append(run)
            try:
                await self._tune(lambda pubsub: pubsub.subscribe(self._channel + run))
                self._hearing = self._hearing or asyncio.create_task(self._hear())
                yield
            finally:
                self._runs.remove(run)
                if run not in self._runs:
                    await self._tune(lambda pubsub: pubsub.unsubscribe(self._channel + run))

    async def close(self) -> None:
        if self._hearing:
            self._hearing.cancel()
        if tasks := [task for task in (self._sending, self._hearing) if task]:
            await asyncio.wait(tasks, timeout=2 * TIMEOUT)
        await self._hang_up()

    async def _send(self) -> None:
        while self._unsent:
            unsent, self._unsent, pipeline = self._unsent, [], self._link.redis.pipeline(transaction=False)
            for channel, message in unsent:
                pipeline.publish(channel, message)
            await self._link.ask(lambda _, pipeline=pipeline: pipeline.execute())  # type: ignore[misc]

    async def _tune(self, change: Callable[[PubSub], Awaitable[Any]] | None = None) -> None:
        """Change the subscriptions, or make them all anew if the connection was lost."""

        async def tune(redis: Redis) -> bool:
            if self._pubsub and change:
                await change(self._pubsub)
            elif not self._pubsub and self._runs:
                self._pubsub = redis.pubsub(ignore_subscribe_messages=True)
                await self._pubsub.subscribe(*{self._channel + run for run in self._runs})
            return True

        async with self._turn:
            if not await self._link.ask(tune):
                await self._hang_up()

    async def _hear(self) -> None:
        while True:
            if not (pubsub := self._pubsub):
                await asyncio.sleep(0.1)
                await self._tune()
                continue
            try:
                message = await pubsub.get_message(timeout=1.0)
            except RedisError, OSError, RuntimeError:
                async with self._turn:
                    if pubsub is self._pubsub:
                        await self._hang_up()
                continue
            if message and message["data"][:8] != self._sender:
                self._here.publish(message["channel"].decode().removeprefix(self._channel), message["data"][8:])

    async def _hang_up(self) -> None:
        if pubsub := self._pubsub:
            self._pubsub = None
            with suppress(RedisError, OSError):
                await pubsub.aclose()


@asynccontextmanager
async def sharing(url: str, prefix: str, shared: Shared) -> AsyncIterator[None]:
    link, before = _Link(url, prefix), (shared.live, shared.rates, shared.cache)
    live = RedisLive(link)
    shared.live, shared.rates, shared.cache = live, RedisRates(link), RedisCache(link)
    try:
        yield
    finally:
        shared.live, shared.rates, shared.cache = before
        await live.close()
        with suppress(RedisError, OSError):
            await link.redis.aclose()
