"""The journal: a run's append-only record. A message is a record that one task writes to another."""

from typing import Any

import msgspec

from catherd.store.database import Transaction

APPEND = "INSERT INTO journal (run, task, key, kind, at, body) VALUES (?, ?, ?, ?, ?, ?)"
_COLUMNS = "SELECT id, task, key, kind, at, body FROM journal"


class Record(msgspec.Struct, frozen=True, gc=False):
    id: int
    task: str
    key: str  # unique within its task, and the same each time that the task is replayed
    kind: str
    at: float
    body: bytes

    def read[T](self, kind: type[T]) -> T:
        return msgspec.json.decode(self.body, type=kind)

    @property
    def value(self) -> Any:
        return msgspec.json.decode(self.body)


def of_task(tx: Transaction, run: str, task: str, after: int = 0) -> list[Record]:
    rows = tx.execute(f"{_COLUMNS} WHERE run = ? AND task = ? AND id > ? ORDER BY id", run, task, after)
    return [Record(*row) for row in rows]


def of_run(tx: Transaction, run: str, after: int = 0) -> list[Record]:
    return [Record(*row) for row in tx.execute(f"{_COLUMNS} WHERE run = ? AND id > ? ORDER BY id", run, after)]


def reporter(report: Record) -> str:
    """The task that sent a report."""
    return f"{report.task}/{report.key.removeprefix('report:')}".removeprefix("/")


def under(task: str) -> tuple[str, tuple[Any, ...]]:
    """SQL that matches a task and all below it. A task's id is its path, and the run's own is empty."""
    return ("(task = ? OR substr(task, 1, ?) = ?)", (task, len(task) + 1, f"{task}/")) if task else ("1 = 1", ())
