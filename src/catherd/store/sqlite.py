"""The embedded store. Transactions run on the event loop, and those of one turn share a commit."""

import asyncio
import logging
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from catherd.spec.errors import StoreError
from catherd.store.database import Presence, Row, Transaction
from catherd.store.migrations import MIGRATIONS, applied, migrate

LOCK_WAIT = 10.0
_TYPES = {"json": "BLOB", "real": "REAL", "serial": "INTEGER PRIMARY KEY", "clustered": "WITHOUT ROWID", "and_id": ""}
_BUSY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)
log = logging.getLogger("catherd")

Job = tuple[Callable[[Transaction], Any], asyncio.Future[Any]]


class _Transaction:
    skip_locked = ""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._cursor = connection.cursor()
        self.now = time.time()
        self.callbacks: list[Callable[[], None]] = []
        self.on_failure: list[Callable[[BaseException], None]] = []

    def execute(self, sql: str, *parameters: Any) -> list[Row]:
        return self._cursor.execute(sql, parameters).fetchall()

    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        self._cursor.executemany(sql, rows)

    def lock(self, name: str) -> None:
        """SQLite has one writer at a time."""

    def after(self, callback: Callable[[], None]) -> None:
        self.callbacks.append(callback)

    def failed(self, callback: Callable[[BaseException], None]) -> None:
        self.on_failure.append(callback)

    def fail(self, error: BaseException, since: int = 0) -> None:
        while len(self.on_failure) > since:
            self.on_failure.pop()(error)


class SQLite:
    presence = Presence()

    def __init__(self, path: Path, connection: sqlite3.Connection) -> None:
        self.path, self._connection = path, connection
        self._loop = asyncio.get_running_loop()
        self._jobs: list[Job] = []
        self._sync = self._syncing = self._is_gathering = False
        self._blocked_since: float | None = None

    @classmethod
    async def open(cls, path: Path) -> SQLite:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():  # the journal holds prompts and results, so it is the owner's alone
                os.close(os.open(path, os.O_CREAT, 0o600))
            connection = await asyncio.to_thread(_connect, path)
        except (OSError, sqlite3.Error) as error:
            raise _explained(path, error) from None
        store = cls(path, connection)
        try:
            if not await store.read(_is_current):
                await store.write(lambda tx: migrate(tx, _TYPES), sync=True)
            if await store.read(lambda tx: tx.execute("SELECT 1 FROM sqlite_master WHERE name = 'moved_INSERT'")):
                log.warning("%s was copied to PostgreSQL, and shows only how things stood; set CATHERD_STORE", path)
        except BaseException:
            connection.close()
            raise
        return store

    async def write[T](self, work: Callable[[Transaction], T], *, sync: bool = False) -> T:
        done: asyncio.Future[T] = self._loop.create_future()
        self._jobs.append((work, done))
        self._sync |= sync
        if not self._is_gathering:
            self._gather()
        return await done

    async def read[T](self, work: Callable[[Transaction], T]) -> T:
        try:
            self._connection.execute("BEGIN")
            try:
                return work(_Transaction(self._connection))
            finally:
                self._connection.rollback()
        except sqlite3.Error as error:
            raise _explained(self.path, error) from None

    async def close(self) -> None:
        self._connection.close()

    def _gather(self) -> None:
        """Commit what there is, and then once a turn for as long as more comes. So a lone write does not wait."""
        self._is_gathering = bool(self._jobs)
        if self._jobs:
            try:
                self._flush()
            finally:
                self._loop.call_later(0.002, self._gather) if self._blocked_since else self._loop.call_soon(
                    self._gather
                )

    def _flush(self) -> None:
        try:
            if self._sync != self._syncing:
                self._connection.execute(f"PRAGMA synchronous = {'FULL' if self._sync else 'NORMAL'}")
                self._syncing = self._sync
            self._connection.execute("BEGIN IMMEDIATE")
        except sqlite3.Error as error:
            # Another process is writing. Waiting inside SQLite would stall every run in this one.
            self._blocked_since = self._blocked_since or time.monotonic()
            if not _is_busy(error) or time.monotonic() - self._blocked_since > LOCK_WAIT:
                self._fail(self._take(), error)
            return
        jobs, tx = self._take(), _Transaction(self._connection)
        try:
            outcomes = [_attempt(tx, work, alone=len(jobs) == 1) for work, _ in jobs]
            self._connection.commit()
        except sqlite3.Error as error:
            self._connection.rollback()
            tx.fail(_explained(self.path, error))
            self._fail(jobs, error)
            return
        callbacks, tx.callbacks, tx.on_failure = tx.callbacks, [], []  # they refer to it, and would make a cycle
        for callback in callbacks:
            callback()
        for (_, done), (result, raised) in zip(jobs, outcomes, strict=True):
            if not done.cancelled():  # a callback may have evicted its handler
                done.set_exception(raised) if raised else done.set_result(result)

    def _take(self) -> list[Job]:
        jobs = [job for job in self._jobs if not job[1].cancelled()]
        self._jobs, self._sync, self._blocked_since = [], False, None
        return jobs

    def _fail(self, jobs: list[Job], error: sqlite3.Error) -> None:
        for _, done in jobs:
            done.set_exception(_explained(self.path, error))


def _attempt(tx: _Transaction, work: Callable[[Transaction], Any], alone: bool) -> tuple[Any, Exception | None]:
    """Run one job of a shared commit. If it raises, only its own changes are dropped."""
    callbacks, on_failure = len(tx.callbacks), len(tx.on_failure)
    if not alone:
        tx.execute("SAVEPOINT job")
    try:
        outcome = work(tx), None
    except sqlite3.Error:
        raise
    except Exception as error:
        tx.execute("ROLLBACK" if alone else "ROLLBACK TO job")
        del tx.callbacks[callbacks:]
        tx.fail(error, on_failure)
        outcome = None, error  # type: ignore[assignment]
    if not alone:
        tx.execute("RELEASE job")
    return outcome


def _connect(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False, timeout=LOCK_WAIT)
    give_up = time.monotonic() + LOCK_WAIT
    while True:
        try:
            connection.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA fullfsync = ON;"
                "PRAGMA temp_store = MEMORY; SELECT count(*) FROM sqlite_master; PRAGMA busy_timeout = 0"
            )
            return connection
        except sqlite3.Error as error:
            # SQLite does not wait when two processes turn a new file to WAL at once.
            if not _is_busy(error) or time.monotonic() > give_up:
                connection.close()
                raise
            time.sleep(0.01)


def _is_current(tx: Transaction) -> bool:
    exists = tx.execute("SELECT 1 FROM sqlite_master WHERE name = 'migrations'")
    return bool(exists) and applied(tx) == MIGRATIONS.keys()


def _is_busy(error: Exception) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in _BUSY


def _explained(path: Path, error: Exception) -> StoreError:
    if _is_busy(error):
        return StoreError(f"the store {path} stayed locked by another process for {LOCK_WAIT:g} s")
    hint = "; is the disk full?" if getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_IOERR else ""
    return StoreError(f"cannot use the store {path}: {error}{hint}")
