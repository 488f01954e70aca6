"""Copies an embedded store into PostgreSQL, table by table as the schema has them."""

import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from catherd.spec.errors import StoreError, UsageError
from catherd.store.database import Database, Transaction
from catherd.store.sqlite import LOCK_WAIT, SQLite

BATCH = 200
_TABLES = "SELECT name FROM sqlite_master WHERE type = 'table' AND name <> 'migrations' AND name NOT LIKE 'sqlite_%'"
_SERIALS = (
    "SELECT table_name, column_name FROM information_schema.columns"
    " WHERE table_schema = current_schema() AND is_identity = 'YES'"
)
_MOVED = "it was copied to PostgreSQL, where its runs go on; set CATHERD_STORE"
_CHANGES = ("INSERT", "UPDATE", "DELETE")


async def copy(path: Path, target: Database, is_dead: Callable[[str], bool]) -> dict[str, int]:
    """Give the number of rows of each table. The file can be read afterwards, but no run can go on in it.

    A run that went on in both stores would have its effects twice, so the file is sealed before the copy counts.
    """
    if not path.is_file():
        raise UsageError(f"there is no embedded store at {path}")
    await (await SQLite.open(path)).close()  # brings its schema up to date
    try:
        with closing(sqlite3.connect(path, isolation_level=None, timeout=LOCK_WAIT)) as source:
            return await target.write(lambda tx: _copy(source, tx, is_dead))
    except sqlite3.Error as error:
        raise StoreError(f"cannot copy the store {path}: {error}") from None


def _copy(source: sqlite3.Connection, tx: Transaction, is_dead: Callable[[str], bool]) -> dict[str, int]:
    tables = [name for (name,) in source.execute(_TABLES)]
    tx.execute(f"LOCK TABLE {', '.join(tables)} IN EXCLUSIVE MODE")
    for table in tables:
        if tx.execute(f"SELECT 1 FROM {table} LIMIT 1"):
            raise UsageError(f"the PostgreSQL store is not empty (it has {table}); copy into a new database")
    source.execute("BEGIN IMMEDIATE")
    held = source.execute("SELECT DISTINCT worker FROM mailboxes WHERE worker IS NOT NULL AND due > ?", [tx.now])
    if not all(is_dead(worker) for (worker,) in held.fetchall()):
        raise UsageError("a process is at work on the embedded store; stop it first")
    counts = {table: _copy_table(source, tx, table) for table in tables}
    tx.execute("UPDATE mailboxes SET due = ?, worker = NULL WHERE worker IS NOT NULL", tx.now)
    for table, column in tx.execute(_SERIALS):
        if table in tables:
            tx.execute(f"SELECT setval(pg_get_serial_sequence(?, ?), max({column})) FROM {table}", table, column)
    for change in _CHANGES:
        source.execute(
            f"CREATE TRIGGER IF NOT EXISTS moved_{change} BEFORE {change} ON mailboxes"
            f" BEGIN SELECT RAISE(ABORT, '{_MOVED}'); END"
        )
    source.execute("COMMIT")
    return counts


def _copy_table(source: sqlite3.Connection, tx: Transaction, table: str) -> int:
    cursor, count = source.execute(f"SELECT * FROM {table}"), 0
    columns = [column[0] for column in cursor.description]
    insert = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"
    while rows := cursor.fetchmany(BATCH):
        tx.execute_many(insert, rows)
        count += len(rows)
    return count
