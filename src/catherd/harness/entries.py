"""The one store of scoped entries: context, memory, facts, the registry, dead letters.

A scope that starts with a run's id and a slash is that run's scratch space, and goes when the run ends.
"""

from collections.abc import Iterable
from typing import Any

import msgspec

from catherd.spec.values import decode, encode
from catherd.store.database import Transaction

_SELECT = "SELECT key, label, version, at, body FROM entries WHERE scope = ? AND (expires IS NULL OR expires > ?)"


class Item(msgspec.Struct):
    id: str
    label: str
    version: int
    at: float
    value: Any
    tainted: list[str]  # the untrusted content that its writer had seen


class Whose(msgspec.Struct):
    """What an entry is erased with."""

    run: str | None = None
    user: str | None = None
    session: str | None = None


NOBODY = Whose()


def get(tx: Transaction, scope: str, key: str) -> Item | None:
    return next(iter(_select(tx, " AND key = ?", scope, key)), None)


def listed(tx: Transaction, scope: str, label: str | None = None) -> list[Item]:
    """Oldest first."""
    if label is None:
        return _select(tx, " ORDER BY at, key", scope)
    return _select(tx, " AND label = ? ORDER BY at, key", scope, label)


def put(
    tx: Transaction,
    scope: str,
    key: str,
    value: Any,
    *,
    label: str = "",
    lasts: float | None = None,
    whose: Whose = NOBODY,
    tainted: Iterable[str] = (),
) -> int:
    """Write an entry, and give its new version."""
    [(version,)] = tx.execute(
        "INSERT INTO entries VALUES (?, ?, ?, 1, ?, ?, ?, ?, ?, ?) ON CONFLICT (scope, key) DO UPDATE SET"
        " label = excluded.label, version = entries.version + 1, run = excluded.run, at = excluded.at,"
        " expires = excluded.expires, body = excluded.body RETURNING version",
        *(scope, key, label, whose.run, whose.user, whose.session),
        *(tx.now, None if lasts is None else tx.now + lasts, encode((value, sorted(tainted)))),
    )
    return int(version)


def delete(tx: Transaction, scope: str, key: str) -> bool:
    return bool(tx.execute("DELETE FROM entries WHERE scope = ? AND key = ? RETURNING key", scope, key))


def trim(tx: Transaction, scope: str, size: int) -> None:
    """Keep the newest entries of a scope, and none that has expired."""
    tx.execute(
        "DELETE FROM entries WHERE scope = ? AND (expires <= ? OR key NOT IN"
        " (SELECT key FROM entries WHERE scope = ? ORDER BY at DESC, key DESC LIMIT ?))",
        *(scope, tx.now, scope, size),
    )


def clear_run(tx: Transaction, run: str) -> None:
    tx.execute("DELETE FROM entries WHERE scope >= ? AND scope < ?", f"{run}/", f"{run}0")


def _select(tx: Transaction, rest: str, scope: str, *parameters: Any) -> list[Item]:
    rows = tx.execute(_SELECT + rest, scope, tx.now, *parameters)
    return [Item(key, label, version, at, *decode(body)) for key, label, version, at, body in rows]
