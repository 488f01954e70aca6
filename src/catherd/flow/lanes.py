"""Lanes keep events and chat turns in order: one at a time for each receiver and key, across runs."""

from collections.abc import Iterable

from catherd.bus.post import Post
from catherd.spec.values import digest
from catherd.store.database import Transaction


def lane(user: str, receiver: str, key: str | None) -> str | None:
    return None if key is None else digest(user, receiver, key)


def join(post: Post, slots: Iterable[tuple[str | None, str]]) -> None:
    """Take a place in each lane, in the transaction that acknowledges the message."""
    for name, slot in sorted((name, slot) for name, slot in slots if name):
        post.tx.lock(f"lane:{name}")
        post.tx.execute("INSERT INTO lanes (lane, run, slot) VALUES (?, ?, ?)", name, post.run, slot)


def head(tx: Transaction, name: str) -> tuple[str, str] | None:
    """The run and the slot whose turn it is."""
    rows = tx.execute("SELECT run, slot FROM lanes WHERE lane = ? ORDER BY position LIMIT 1", name)
    return (rows[0][0], rows[0][1]) if rows else None


def leave(post: Post, slots: Iterable[str]) -> None:
    post.tx.execute_many("DELETE FROM lanes WHERE run = ? AND slot = ?", [(post.run, slot) for slot in slots])


def ahead_of(tx: Transaction, run: str) -> set[str]:
    """The other runs that this one waits for."""
    heads = [head(tx, name) for (name,) in tx.execute("SELECT DISTINCT lane FROM lanes WHERE run = ?", run)]
    return {found[0] for found in heads if found} - {run}
