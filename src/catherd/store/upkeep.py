"""Removing runs, and backing the embedded store up."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

from catherd.spec.errors import StoreError, UsageError
from catherd.store.database import Transaction
from catherd.store.sqlite import LOCK_WAIT

BATCH = 200  # runs, so that those at work are not held up
_IS_IDLE = "NOT EXISTS (SELECT 1 FROM mailboxes WHERE run = runs.id)"  # a notice may outlive its run


def prune(tx: Transaction, before: float, after: str) -> list[str]:
    """Remove the next runs, in the order of their ids, that had ended by a moment."""
    sql = f"SELECT id FROM runs WHERE id > ? AND finished < ? AND {_IS_IDLE} ORDER BY id LIMIT ?"
    return _remove(tx, tx.execute(sql, after, before, BATCH), ("journal", "ledger", "reviews"))


def erase(tx: Transaction, user: str, session: str) -> list[str]:
    """Remove a session's runs, and all that was kept for it or taken from it."""
    whose = "owner = ? AND session = ?"
    for (run,) in tx.execute(f"SELECT id FROM runs WHERE {whose} AND NOT ({_IS_IDLE}) LIMIT 1", user, session):
        raise UsageError(
            f"run {run} of this session has not ended, so cancel it; or it has a notice to send, which can take a day"
        )
    for table in ("entries", "corrections"):
        tx.execute(f"DELETE FROM {table} WHERE {whose}", user, session)
    tx.execute("DELETE FROM cache")  # its keys do not say whose an entry is
    found = tx.execute(f"SELECT id FROM runs WHERE {whose}", user, session)
    return _remove(tx, found, ("journal", "ledger", "reviews", "audit"))


def _remove(tx: Transaction, runs: list[tuple[str, ...]], tables: tuple[str, ...]) -> list[str]:
    for table in tables:
        tx.execute_many(f"DELETE FROM {table} WHERE run = ?", runs)
    tx.execute_many("DELETE FROM runs WHERE id = ?", runs)
    return [run for (run,) in runs]


def compact(path: Path) -> None:
    """Write the file afresh, since SQLite leaves deleted text in its free pages and its log."""
    try:
        with closing(sqlite3.connect(path, isolation_level=None, timeout=LOCK_WAIT)) as store:
            store.execute("VACUUM")
            if store.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                raise sqlite3.OperationalError("another process kept reading it")
    except sqlite3.Error as error:
        raise StoreError(f"the data is removed, but traces stay in {path} until this is done again: {error}") from None


def back_up(path: Path, target: Path) -> None:
    """A copy of one moment, which has its name only once it is whole."""
    if not path.is_file() or target.exists():
        raise UsageError(f"{target} exists already" if path.is_file() else f"there is no embedded store at {path}")
    partial = target.with_name(f"{target.name}.{os.getpid()}.partial")
    try:
        os.close(os.open(partial, os.O_CREAT | os.O_EXCL, 0o600))
        with closing(sqlite3.connect(path, timeout=LOCK_WAIT)) as store, closing(sqlite3.connect(partial)) as copy:
            store.backup(copy)
        partial.replace(target)
    except (OSError, sqlite3.Error) as error:
        partial.unlink(missing_ok=True)
        raise StoreError(f"cannot write {target}: {getattr(error, 'strerror', error)}") from None
