"""The run's ledger of effects. Each move of an effect's state is journaled in the same transaction."""

from typing import Any, Literal

import msgspec

from catherd.bus import journal
from catherd.bus.post import Post
from catherd.harness.messages import Value
from catherd.spec.values import encode
from catherd.store.database import Transaction

State = Literal["started", "done", "not_done", "unknown", "undoing", "undone", "alias"]


class Origin(Value):
    """Where an inherited effect first happened."""

    run: str
    key: str
    task: str


class Entry(Value):
    key: str
    kind: Literal["tool", "agent", "step", "undo"]
    name: str
    args: Any
    task: str  # the task whose failure undoes it
    step: str  # the call that started it
    state: State = "started"
    result: Any = None
    error: str | None = None
    idempotent: bool = False
    proposed: Any = None  # the model's arguments, where a person changed them
    before: str | None = None  # the task that counts on an earlier try of this idempotent effect
    settled: bool = False  # the result came from a person
    inherited: bool = False  # from the run that this one revises, and not this one's to undo
    origin: Origin | None = None
    tainted: list[str] = []  # of a step, whose compensation takes its output
    worker: str = ""
    at: float = 0.0
    tries: int = 0
    round: int = 0  # how often it has been undone
    waiting: list[str] = []  # tasks that want the same effect


def find(tx: Transaction, run: str, key: str) -> Entry | None:
    rows = tx.execute("SELECT body FROM ledger WHERE run = ? AND key = ?", run, key)
    return msgspec.json.decode(rows[0][0], type=Entry) if rows else None


def spare_key(key: str, mark: str) -> str:
    """A body's key is `work:task`. One that is inherited waits as `work:~mark` for whichever task has that work."""
    return f"{key.partition(':')[0]}:~{mark}"


def adopt(post: Post, key: str, task: str) -> Entry | None:
    rows = post.tx.execute(
        "SELECT body FROM ledger WHERE run = ? AND key > ? AND key < ? AND state <> 'undone'"
        " ORDER BY task <> ?, position LIMIT 1",
        *(post.run, spare_key(key, ""), spare_key(key, "~"), task),
    )
    if not rows:
        return None
    entry = msgspec.json.decode(rows[0][0], type=Entry)
    post.tx.execute("DELETE FROM ledger WHERE run = ? AND key = ?", post.run, entry.key)
    entry.key, entry.task = key, task
    save(post, entry)
    return entry


def entries(tx: Transaction, run: str, task: str = "") -> list[Entry]:
    """The effects of a task and of those below it, oldest first."""
    below, parameters = journal.under(task)
    rows = tx.execute(f"SELECT body FROM ledger WHERE run = ? AND {below} ORDER BY position", run, *parameters)
    return [msgspec.json.decode(body, type=Entry) for (body,) in rows]


def save(post: Post, entry: Entry, *, to_end: bool = False) -> None:
    post.tx.execute(
        "INSERT INTO ledger VALUES (?, ?, ?, ?, (SELECT coalesce(max(position), 0) + 1 FROM ledger WHERE run = ?), ?)"
        " ON CONFLICT (run, key) DO UPDATE SET task = excluded.task, state = excluded.state, body = excluded.body"
        + (", position = excluded.position" if to_end else ""),
        *(post.run, entry.key, entry.task, entry.state, post.run, encode(entry)),
    )


def move(post: Post, by: str, entry: Entry, state: State) -> None:
    """Change an effect's state, on behalf of the task `by`, and wake the tasks that wait for its outcome."""
    waiting, entry.state, entry.waiting = entry.waiting, state, []
    save(post, entry, to_end=state == "started" or (entry.kind == "step" and state == "done"))
    key = f"effect:{entry.key}:{entry.tries}:{state}"
    note = {"effect": entry.key, "kind": entry.kind, "name": entry.name, "state": state, "error": entry.error}
    world_changed(post)
    post.append(by, key, "effect", note)
    for task in waiting:
        post.send(task, key, "wake", None)


def changes(post: Post) -> float:
    """Goes up whenever the world may have changed, so that no read from before is taken for a fresh one."""
    rows = post.tx.execute("SELECT used FROM counters WHERE account = ? AND name = 'changes'", f"{post.run}/")
    return float(rows[0][0]) if rows else 0.0


def world_changed(post: Post) -> None:
    post.tx.execute(
        "INSERT INTO counters VALUES (?, 'changes', 1, 0)"
        " ON CONFLICT (account, name) DO UPDATE SET used = counters.used + 1",
        f"{post.run}/",
    )
