"""Lists over many runs, each read a page at a time through an index."""

from typing import Any

import msgspec

from catherd.flow.runs import STATUS, Summary
from catherd.harness.messages import Review
from catherd.store.database import Transaction

_IS_OPEN = "id IN (SELECT run FROM mailboxes WHERE task = '')"
_STORED = {
    "succeeded": "status = 'succeeded'",
    "failed": "status IN ('failed', 'cancelled') AND status = 'failed'",  # spelled so that the partial index serves
    "cancelled": "status IN ('failed', 'cancelled') AND status = 'cancelled'",
}


class Alert(msgspec.Struct):
    id: int
    run_id: str
    at: float
    cause: str
    message: str
    task: str
    contract: str
    agent: str


def where(tests: dict[str, Any]) -> tuple[str, list[Any]]:
    """The tests that have a value, as SQL with its parameters."""
    given = {test: value for test, value in tests.items() if value is not None}
    return " AND ".join(given) or "1 = 1", list(given.values())


def runs(
    tx: Transaction,
    limit: int,
    *,
    run_id: str | None = None,
    status: str | None = None,
    name: str | None = None,
    user: str | None = None,
    session: str | None = None,
    before: str | None = None,
    unfinished: str | None = None,
) -> list[Summary]:
    """The newest runs that match. `unfinished` is the fingerprint of a request."""
    tests, values = where(
        {"id = ?": run_id, "name = ?": name, "owner = ?": user, "session = ?": session, "id < ?": before}
        | {f"{_IS_OPEN} AND request = ?": unfinished}
    )
    if status in _STORED:
        tests += f" AND {_STORED[status]}"
    elif status:
        tests += f" AND {_IS_OPEN} AND {STATUS} = ?"
        values += [tx.now, status]
    sql = (
        f"SELECT id, name, {STATUS}, owner, session, created, finished FROM runs WHERE {tests} ORDER BY id DESC LIMIT ?"
    )
    return [Summary(*row) for row in tx.execute(sql, tx.now, *values, limit)]


def _open_reviews(tx: Transaction, user: str | None) -> tuple[str, list[Any]]:
    tests, values = where(
        {"(expires IS NULL OR expires > ?)": tx.now, "(SELECT owner FROM runs WHERE id = run) = ?": user}
    )
    return f"FROM reviews WHERE status = 'open' AND {tests}", values


def reviews(tx: Transaction, limit: int, offset: int, user: str | None) -> list[Review]:
    """The open reviews that have waited longest."""
    sql, values = _open_reviews(tx, user)
    rows = tx.execute(f"SELECT body {sql} ORDER BY created, id LIMIT ? OFFSET ?", *values, limit, offset)
    return [msgspec.json.decode(body, type=Review) for (body,) in rows]


def count_reviews(tx: Transaction, user: str | None) -> int:
    sql, values = _open_reviews(tx, user)
    return int(tx.execute(f"SELECT count(*) {sql}", *values)[0][0])


def alerts(tx: Transaction, limit: int, before: int | None, user: str | None) -> list[Alert]:
    tests, values = where({"id < ?": before, "(SELECT owner FROM runs WHERE runs.id = run) = ?": user})
    sql = f"SELECT id, run, at, body FROM journal WHERE kind = 'alert' AND {tests} ORDER BY id DESC LIMIT ?"
    rows = tx.execute(sql, *values, limit)
    return [Alert(number, run, at, **msgspec.json.decode(body)) for number, run, at, body in rows]


def depth(tx: Transaction) -> int:
    """How many tasks are at work or due to be."""
    return int(tx.execute("SELECT count(*) FROM mailboxes WHERE due IS NOT NULL AND busy = 1")[0][0])
