"""Undoing: settle what is in doubt, then take the effects back, newest first."""

import copy
from functools import partial
from typing import Any

from catherd.bus.post import Post
from catherd.flow.children import UNDO, Children
from catherd.harness import effects, ledger
from catherd.harness.gate import bind
from catherd.harness.ledger import Entry
from catherd.harness.reviews import decision, raise_review
from catherd.harness.task import Task
from catherd.spec.errors import InputError
from catherd.spec.threads import is_async
from catherd.spec.tool import Tool
from catherd.spec.values import brief, digest


async def settle_doubts(task: Task) -> None:
    """Leave no effect of a task, or of those below it, in doubt. They must have ended."""
    was_undoing, task.undoing = task.undoing, True
    for entry in await task.mailbox.commit(lambda post: _entries(post, task)):
        tool = _tool(task, entry)
        if entry.state == "started" and entry.idempotent and not (tool and tool.undo):
            await task.mailbox.commit(partial(ledger.move, by=task.id, entry=entry, state="unknown"))
        elif entry.state == "started" or (entry.state == "unknown" and tool and tool.undo):
            reconcile = tool and tool.reconcile and bind(task, tool.reconcile, {}, copy.deepcopy(entry.args))
            await effects.settle(task, entry, reconcile, tool.timeout if tool else None)
    task.undoing = was_undoing


async def undo(task: Task) -> None:
    """Undo the effects of a task and of all below it, which must have ended. Safe to run again after a crash."""

    def claim(post: Post) -> list[Entry]:
        # From here on, another task that wants one of these effects waits, and is not told that it is done.
        found = [entry for entry in _entries(post, task) if entry.state in ("done", "undoing")]
        for entry in found:
            entry.state = "undoing"
            ledger.save(post, entry)
        return found

    task.undoing = True
    await settle_doubts(task)
    compensated: dict[str, bool] = {}
    for entry in reversed(await task.mailbox.commit(claim)):
        # A step's own compensation stands in for the undos of the effects inside it.
        if outer := [compensated[top] for top in _lineage(entry.task) if top in compensated]:
            await _mark(task, entry, outer[0])
        elif entry.kind == "step":
            compensated[entry.task] = await _compensate(task, entry)
            await _mark(task, entry, compensated[entry.task])
        else:
            tool = _tool(task, entry)
            await _mark(task, entry, bool(tool and tool.undo and await _take_back(task, entry, tool)))


def standing(entries: list[Entry]) -> list[dict[str, Any]]:
    """The effects that have happened, or may have, and have not been undone."""
    return [
        {
            "tool": e.name,
            "args": e.args,
            "result": e.result,
            "task": e.task,
            "state": "done" if e.state == "done" else "unknown",
        }
        if e.kind == "tool"
        else {"agent": e.name, "task": e.task, "state": "done" if e.state == "done" else "unknown"}
        for e in entries
        if e.kind in ("tool", "agent") and e.state in ("done", "started", "unknown") and not _is_compensating(e)
    ]


def _is_compensating(entry: Entry) -> bool:
    return entry.kind == "undo" or any(part.startswith(UNDO) for part in entry.task.split("/"))


def _entries(post: Post, task: Task) -> list[Entry]:
    found = ledger.entries(post.tx, post.run, task.id)
    found = [entry for entry in found if not entry.inherited]
    is_inside = UNDO in task.id  # a compensating task that fails takes back its own part
    return [entry for entry in found if entry.kind != "undo" and (is_inside or not _is_compensating(entry))]


def _tool(task: Task, entry: Entry) -> Tool | None:
    return task.run.definition.tools.get(entry.name) if entry.kind == "tool" else None


def _lineage(task_id: str) -> list[str]:
    parts = task_id.split("/")
    return ["/".join(parts[:length]) for length in range(1, len(parts) + 1)]


async def _take_back(task: Task, entry: Entry, tool: Tool) -> bool:
    if task.run.stand_in and not task.run.stand_in.rerun.effects:
        return True
    function: Any = tool.undo
    act = bind(task, function, {}, copy.deepcopy(entry.args), copy.deepcopy(entry.result))
    key = digest("undo", entry.key, entry.round)
    effect = effects.Effect(key, "undo", tool.name, entry.args, act, tool.timeout, cancellable=is_async(function))
    return (await effects.perform(task, UNDO + key, effect)).state == "done"


async def _compensate(task: Task, entry: Entry) -> bool:
    children, name, problem = (
        Children(task),
        f"{UNDO}{entry.task.removeprefix(task.id + '/').replace('/', '.')}",
        entry.error,
    )
    if not problem:
        try:
            children.send(name, entry.name, None, entry.args, optional=True, tainted=entry.tainted)
            error = (await children.next(firm=True))[1].error
            problem = error.message if error else None
        except InputError as invalid:
            problem = str(invalid)
    if not problem:
        return True
    question = (
        f"Undoing step {entry.task} with {entry.name} failed: {brief(problem, 500)}. Has it been undone some other way?"
    )
    return (await decision(task, raise_review(task, f"{UNDO}{entry.key}", "in_doubt", question, args=entry.args))).yes


async def _mark(task: Task, entry: Entry, is_undone: bool) -> None:
    def work(post: Post) -> None:
        current = ledger.find(post.tx, post.run, entry.key) or entry
        for each in ledger.entries(post.tx, post.run, entry.task) if entry.kind == "step" and is_undone else [current]:
            if each.state == "undoing":
                ledger.move(post, task.id, each, "undone" if is_undone else "done")

    await task.mailbox.commit(work, sync=is_undone)
