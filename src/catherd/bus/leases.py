"""The SQL that passes mailboxes between workers. No query here reads more as a backlog grows."""

from typing import NamedTuple

from catherd.bus.dispatcher import Address
from catherd.store.database import Row, Transaction

SHUN = 30.0  # a version of the team that could not handle a mailbox leaves it to others for this long
_IDLE = "worker IS NULL AND due IS NOT NULL"
_QUEUES = f"""WITH RECURSIVE queues (name) AS (
        SELECT min(queue) FROM mailboxes WHERE fresh = 0 AND {_IDLE}
        UNION ALL
        SELECT (SELECT min(queue) FROM mailboxes WHERE fresh = 0 AND {_IDLE} AND queue > name)
        FROM queues WHERE name IS NOT NULL
    )
    SELECT name FROM queues WHERE (SELECT min(due) FROM mailboxes WHERE fresh = 0 AND {_IDLE} AND queue = name) <= ?"""
_OWN = "FROM journal WHERE journal.run = mailboxes.run AND journal.task = mailboxes.task"
# Trying an effect again is no progress, although it is journaled.
_PROGRESS = f"(SELECT max(id) {_OWN} AND kind <> 'effect')"
# A mailbox that is handed back keeps its place in the queue.
_OPENED = f"(SELECT at {_OWN} ORDER BY id LIMIT 1)"


class Lease(NamedTuple):
    address: Address
    worker: str
    epoch: int
    has_run_out: bool


def claim(tx: Transaction, address: Address, worker: str, lease: float, holder: str | None = None) -> list[Row]:
    """Take a mailbox that is due, or take it from `holder`. The new epoch fences off whoever had it before."""
    test, value = ("worker = ?", holder) if holder else ("worker IS NULL AND due <= ?", tx.now)
    return tx.execute(
        "UPDATE mailboxes SET epoch = epoch + 1, worker = ?, due = ?, busy = 1, mail = 0, fresh = 0, shunned = NULL"
        f" WHERE run = ? AND task = ? AND {test} RETURNING epoch, strikes",
        *(worker, tx.now + lease, address.run, address.task, value),
    )


def renew(tx: Transaction, worker: str, lease: float) -> list[Row]:
    """Holding no run's lock, this must not wait for a row, or it could deadlock."""
    return tx.execute(
        "UPDATE mailboxes SET due = ? WHERE (run, task) IN"
        f" (SELECT run, task FROM mailboxes WHERE worker = ? {tx.skip_locked}) RETURNING run, task, queue, epoch, mail",
        *(tx.now + lease, worker),
    )


def release(tx: Transaction, address: Address, epoch: int, pause: float = 0.0, shunned: str | None = None) -> None:
    due, values = ("?", [tx.now + pause]) if pause else (_OPENED, [])
    tx.execute(
        f"UPDATE mailboxes SET worker = NULL, epoch = epoch + 1, due = {due}, shunned = ?"
        " WHERE run = ? AND task = ? AND epoch = ?",
        *(*values, shunned, address.run, address.task, epoch),
    )


def strike(tx: Transaction, lease: Lease, is_dead: bool) -> int:
    """Free the mailbox of a lost worker, and say how many it has lost since its last progress. 0 if it is not lost."""
    rows = tx.execute(
        f"UPDATE mailboxes SET worker = NULL, epoch = epoch + 1, due = {_OPENED}, progress = {_PROGRESS},"
        f" strikes = CASE WHEN progress = {_PROGRESS} THEN strikes + 1 ELSE 1 END"
        " WHERE run = ? AND task = ? AND epoch = ? AND worker = ? AND due <= ? RETURNING strikes",
        *(lease.address.run, lease.address.task, lease.epoch, lease.worker, float("inf") if is_dead else tx.now),
    )
    return int(rows[0][0]) if rows else 0


def set_back(tx: Transaction, address: Address, pause: float) -> None:
    """Make a struck mailbox wait, and count nothing that its journal has so far as progress."""
    sql = f"UPDATE mailboxes SET progress = {_PROGRESS}, due = ? WHERE run = ? AND task = ?"
    tx.execute(sql, tx.now + pause, address.run, address.task)


def holders(tx: Transaction) -> list[Row]:
    """Each worker that holds a lease, and when its first one runs out."""
    return tx.execute("SELECT worker, min(due) FROM mailboxes WHERE worker IS NOT NULL GROUP BY worker")


def held_by(tx: Transaction, worker: str) -> list[Lease]:
    rows = tx.execute("SELECT run, task, queue, epoch, due FROM mailboxes WHERE worker = ?", worker)
    return [Lease(Address(run, task, queue), worker, epoch, due <= tx.now) for run, task, queue, epoch, due in rows]


def queues_due(tx: Transaction) -> list[str]:
    """The queues in which a mailbox of a run that has begun is due."""
    return [name for (name,) in tx.execute(_QUEUES, tx.now)]


def due(
    tx: Transaction, queue: str, limit: int, version: str, strikes: int, *, fresh: bool = False
) -> list[tuple[float, Address]]:
    """The longest due, of those with fewer than `strikes`."""
    rows = tx.execute(
        f"SELECT due, run, task FROM mailboxes WHERE fresh = ? AND queue = ? AND {_IDLE} AND due <= ? AND strikes < ?"
        " AND (shunned IS NULL OR shunned <> ? OR due <= ?) ORDER BY due LIMIT ?",
        *(int(fresh), queue, tx.now, strikes, version, tx.now - SHUN, limit),
    )
    return [(since, Address(run, task, queue)) for since, run, task in rows]


def busy_runs(tx: Transaction, runs: list[str]) -> set[str]:
    """Those of the runs that still have work to do."""
    found: set[str] = set()
    for at in range(0, len(runs), 32):  # one shape of statement, so that it is prepared once
        sql = f"SELECT DISTINCT run FROM mailboxes WHERE busy = 1 AND run IN ({', '.join('?' * 32)})"
        found.update(run for (run,) in tx.execute(sql, *(runs[at : at + 32] + [""] * 32)[:32]))
    return found
