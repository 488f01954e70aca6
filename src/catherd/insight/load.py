"""What is unfinished at this moment."""

from typing import NamedTuple

from catherd.flow.runs import STATUS
from catherd.store.database import Transaction

STATES = ("working", "queued", "waiting")


class Count(NamedTuple):
    number: int = 0
    oldest: float = 0.0  # in seconds


class Load(NamedTuple):
    tasks: dict[tuple[str, str], Count]  # by agent and state
    runs: dict[str, Count]  # by status
    reviews: dict[str, Count]  # by kind


def load(tx: Transaction) -> Load:
    # A task whose lease has run out is back in the queue, although a dead worker's name is still on it.
    tasks = tx.execute(
        "SELECT queue, CASE WHEN due <= ? THEN 'queued' WHEN worker IS NULL THEN 'waiting' ELSE 'working' END,"
        " count(*), min(due) FROM mailboxes WHERE task <> '' AND queue <> '' GROUP BY 1, 2",
        tx.now,
    )
    runs = tx.execute(
        f"SELECT {STATUS}, count(*), min(created) FROM runs"
        " WHERE id IN (SELECT run FROM mailboxes WHERE task = '') GROUP BY 1",
        tx.now,
    )
    reviews = tx.execute(
        "SELECT kind, count(*), min(created) FROM reviews"
        " WHERE status = 'open' AND (expires IS NULL OR expires > ?) GROUP BY 1",
        tx.now,
    )

    def count(number: int, since: float | None) -> Count:
        return Count(number, max(0.0, tx.now - (since or tx.now)))

    return Load(
        {(agent, state): count(number, due) for agent, state, number, due in tasks},
        {status: count(number, since) for status, number, since in runs},
        {kind: count(number, since) for kind, number, since in reviews},
    )
