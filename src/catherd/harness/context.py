"""Context: labelled entries in a tree of session, run and tasks. A task sees its own branch, under its labels."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from catherd.bus.post import Post
from catherd.harness import entries
from catherd.harness.entries import Item, Whose
from catherd.harness.gate import Gate, Refused
from catherd.harness.own import OwnTool, once, own_tool
from catherd.harness.task import Task
from catherd.spec.together import matches
from catherd.spec.values import digest, encode
from catherd.store.database import Transaction

MAX_ENTRY = 100_000
MAX_ENTRIES = 1000
NAME = {"type": "string", "minLength": 1, "maxLength": 200}


def session_scope(user: str, session: str) -> str:
    return f"context:{digest(user, session)}"


def write(
    tx: Transaction,
    scope: str,
    whose: Whose,
    id: str,
    value: Any,
    label: str,
    version: int,
    lasts: float | None,
    tainted: Iterable[str] = (),
) -> int | str:
    """Give the new version, or the reason why not. `version` is the one that the writer read, and 0 for a new entry."""
    tx.lock(scope)
    current = entries.get(tx, scope, id)
    if version != (current.version if current else 0):
        return f"'{id}' is at version {current.version if current else 0}; read it again, and name that version"
    if current and current.label != label:
        return f"'{id}' has another label"
    if len(encode(value)) > MAX_ENTRY:
        return f"an entry can hold {MAX_ENTRY:,} bytes at most"
    if not current:
        tx.execute("DELETE FROM entries WHERE scope = ? AND expires <= ?", scope, tx.now)
        if tx.execute("SELECT count(*) FROM entries WHERE scope = ?", scope)[0][0] >= MAX_ENTRIES:
            return f"a context can hold {MAX_ENTRIES:,} entries at most"
    return entries.put(tx, scope, id, value, label=label, lasts=lasts, whose=whose, tainted=tainted)


def view(tx: Transaction, task: Task, labels: Sequence[str]) -> list[Item]:
    """What a task can see under some labels. An entry hides one of the same id further up the tree."""
    found: dict[str, Item] = {}
    for scope in _scopes(task):
        found |= {item.id: item for item in entries.listed(tx, scope) if _may(task, item.label, labels)}
    return list(found.values())


def context_tools(gate: Gate) -> Iterator[OwnTool]:
    task, granted, request = gate.task, gate.agent.context, gate.task.run.request
    readable = granted.labels

    async def get_context(key: str, args: dict[str, Any]) -> Any:
        seen = await task.mailbox.commit(lambda post: view(post.tx, task, readable))
        seen = [item for item in seen if all(getattr(item, name) == value for name, value in args.items())]
        task.taint(origin for item in seen for origin in item.tainted)
        fields = ("id", "label", "version", "value") if args else ("id", "label", "version")
        return [{name: getattr(item, name) for name in fields} for item in seen]

    async def put_context(key: str, args: dict[str, Any]) -> Any:
        if not _may(task, args["label"], granted.write):
            raise Refused(f"this task may not write the label '{args['label']}'")
        scopes = list(_scopes(task))
        # A rerun leaves no trace outside its own run.
        within = "run" if request.rerun and args.get("within") == "session" else args.get("within", "run")
        scope = {"session": scopes[0], "run": _branch(task, ""), "task": scopes[-1]}[within]

        def work(post: Post) -> Any:
            whose = Whose(None, request.user, request.session)
            given = args["id"], args["value"], args["label"], args.get("version", 0), args.get("expires")
            outcome = write(post.tx, scope, whose, *given, task.tainted)
            return Refused(outcome) if isinstance(outcome, str) else {"version": outcome}

        return await once(task, key, work)

    if readable:
        description = f"Get context by id or label, or list it. The labels: {', '.join(readable)}."
        yield own_tool(get_context, "get_context", description, {}, {"id": NAME, "label": NAME})
    if granted.write:
        description = (
            f"Save context, under one of the labels {', '.join(granted.write)}. To change an entry, give its version."
        )
        optional = {
            "version": {"type": "integer", "minimum": 0},
            "within": {"enum": ["task", "run", "session"]},
            "expires": {"type": "number", "exclusiveMinimum": 0, "description": "In seconds."},
        }
        yield own_tool(
            put_context, "put_context", description, {"id": NAME, "label": NAME, "value": {}}, optional, acts=True
        )


def _may(task: Task, label: str, labels: Sequence[str]) -> bool:
    limit = task.run.request.labels
    return matches(label, labels) and (limit is None or matches(label, limit))


def _branch(task: Task, path: str) -> str:
    return f"{task.run.id}/context/{path}"


def _scopes(task: Task) -> Iterator[str]:
    """From the top of the tree down to the task."""
    request, parts = task.run.request, task.id.split("/")
    if request.session:
        yield session_scope(request.user, request.session)
    yield from (_branch(task, "/".join(parts[:length])) for length in range(len(parts) + 1))
