"""Who is connected to PostgreSQL. A process keeps one connection in its own name, which its death closes at once."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

import asyncpg

from catherd.spec.errors import StoreError
from catherd.store.database import Presence

LOOK = 0.25
GONE = 0.7  # time enough for a live process to connect again
SETTLE = 5.0
SILENCE = 5.0
STALL = 10  # seconds for which a frozen process may hold up a transaction
BROKEN = (OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)
_OURS = "FROM pg_stat_activity WHERE datname = current_database()"
_LOOK = (
    "SELECT extract(epoch FROM now() - pg_postmaster_start_time())::float8,"
    f" array(SELECT application_name {_OURS} AND application_name LIKE 'catherd %')"
)
# The server's own timeout misses a client that froze between the messages of one statement.
_END_STALLED = (
    f"SELECT pg_terminate_backend(pid) {_OURS} AND application_name = 'catherd' AND usename = current_user"
    f" AND wait_event_type = 'Client' AND xact_start IS NOT NULL AND state_change < now() - interval '{STALL} s'"
)
log = logging.getLogger("catherd")


def _mark(worker: str) -> str:
    return hashlib.blake2b(worker.encode(), digest_size=8).hexdigest()  # an application's name is cut at 63 bytes


class Connected(Presence):
    is_shared = True

    def __init__(self, connect: Callable[[], Awaitable[asyncpg.Connection[Any]]], lost: Callable[[], None]) -> None:
        self._connect, self._lost = connect, lost
        self._connection: asyncpg.Connection[Any] | None = None
        self._name = self._named = ""
        self._here: set[str] = set()
        self._seen: dict[str, float] = {}
        self._looked = self._tidied = self._steady_from = 0.0
        self._turn = asyncio.Lock()
        self._watcher: asyncio.Task[None] | None = None

    @property
    def is_steady(self) -> bool:
        return self.is_connected and self._looked >= self._steady_from

    async def join(self, worker: str, *, working: bool = False) -> None:
        self._name = f"catherd {_mark(worker)}{' working' if working else ''}"
        if self.is_connected:
            await self._look()
        self._watcher = self._watcher or asyncio.create_task(self._watch())

    def is_present(self, worker: str) -> bool:
        return _mark(worker) in self._here

    def is_gone(self, worker: str) -> bool:
        return self.is_steady and self._looked - self._seen.setdefault(_mark(worker), time.monotonic()) > GONE

    def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        if self._connection:
            self._connection.terminate()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(LOOK)
            await self._look()

    async def _look(self) -> None:
        async with self._turn:
            try:
                async with asyncio.timeout(SILENCE):
                    await self._ask()
            except (*BROKEN, StoreError) as error:
                if self._connection:
                    self._connection.terminate()
                if self.is_connected:
                    log.warning("lost the store, and keep trying: %s", str(error) or "it does not answer")
                    if isinstance(error, TimeoutError):
                        self._lost()
                self._connection, self._named, self.is_connected = None, "", False

    async def _ask(self) -> None:
        connection = self._connection = self._connection or await self._connect()
        if (name := self._name) != self._named:
            await connection.execute("SELECT set_config('application_name', $1, false)", name)
            self._named = name
        asked = time.monotonic()
        [(uptime, names)] = await connection.fetch(_LOOK)
        if not self.is_connected:
            log.warning("the store is back")
            uptime = 0.0
        if uptime < SETTLE:
            self._steady_from = max(self._steady_from, time.monotonic() + SETTLE - uptime)
        self._here, self.has_workers = {n.split()[1] for n in names}, any(n.endswith(" working") for n in names)
        self._seen.update(dict.fromkeys(self._here, time.monotonic()))
        self._looked, self.is_connected = asked, True
        if asked - self._tidied > 2:
            self._tidied, self._seen = asked, {mark: at for mark, at in self._seen.items() if asked - at < 600}
            await connection.execute(_END_STALLED)
