"""Effects. The start is on the disk before the call, and where the outcome cannot be known, a person is asked."""

import asyncio
import posixpath
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

from catherd.bus.mailbox import Fenced
from catherd.bus.post import Post
from catherd.harness import ledger
from catherd.harness.ledger import Entry
from catherd.harness.reviews import decision, raise_review, was_raised
from catherd.harness.task import Overrun, Stopped, Task
from catherd.spec.code import own_line
from catherd.spec.errors import Failure, NotDone, StoreError, UsageError, describe
from catherd.spec.values import brief, decode, digest, lenient

MAX_RESULT = 64_000_000
GRACE = 30.0  # for a Python agent to finish, once its task has been stopped

# Calls that overran their timeout and may still be going on in this process.
_lingering: dict[tuple[str, str], asyncio.Future[Any]] = {}


@dataclass(frozen=True)
class Effect:
    """Something to do to the world. `act` and `reconcile` are given the idempotency key."""

    key: str
    kind: Literal["tool", "agent", "undo"]
    name: str
    args: Any
    act: Callable[[str], Awaitable[Any]]
    timeout: float | None
    idempotent: bool = False
    reconcile: Callable[[str], Awaitable[Any]] | None = None
    proposed: tuple[str, Any] | None = None  # the key and the arguments before a person's edit
    cancellable: bool = True  # a thread is not


def as_result(value: Any) -> Any:
    data = lenient(value)
    return decode(data) if len(data) <= MAX_RESULT else f"(a result of {len(data):,} bytes, too large to keep)"


def explain(error: BaseException) -> str:
    if isinstance(error, NotDone | UsageError | Overrun) and str(error):
        return str(error)
    is_bug = isinstance(error, LookupError | AttributeError | TypeError | NameError | ArithmeticError)
    return describe(error) + (f" (at {line})" if is_bug and (line := own_line(error)) else "")


async def already_done(task: Task, key: str) -> Entry | None:
    """An effect that is done, and that will now stay done for as long as this task counts on it."""

    def work(post: Post) -> Entry | None:
        entry = _look_up(post, key)
        return _share(post, task, entry) if entry and entry.state == "done" else None

    return await task.mailbox.commit(work)


async def perform(task: Task, step: str, effect: Effect) -> Entry:
    """Bring an effect about unless it has been. The entry's `step` differs from ours if another call did it."""
    step = f"{task.id}#{step}"
    while True:
        with task.mailbox.uninterrupted():
            entry, is_ours = await task.mailbox.commit(lambda post: _start(post, task, step, effect), sync=True)
            if entry is None:
                task.guard()
                continue
            if is_ours:
                await _act(task, entry, effect)
        if _is_with_another(task, entry):
            await task.suspend()
        elif entry.state == "started":
            happened = await settle(task, entry, effect.reconcile, effect.timeout)
            # A call that a crash cut off is made again. One that failed is the caller's to deal with.
            if happened or (entry.error and entry.step == step):
                return entry
        else:
            return entry


async def settle(
    task: Task, entry: Entry, reconcile: Callable[[str], Awaitable[Any]] | None, timeout: float | None
) -> bool:
    """Find out whether an effect in doubt happened: from its `reconcile` if that can tell, else from a person."""
    subject = f"doubt:{entry.key}:{entry.tries}"
    happened: bool | None = None
    if reconcile and not was_raised(task, subject):
        happened = await _reconcile(task, entry, reconcile, timeout or 0.0)
    if happened is None:
        about: dict[str, Any] = {"tool": entry.name, "args": entry.args}
        if entry.kind == "agent" and not task.undoing:  # its result is the task's output
            about["schema"] = task.run.definition.resolve(task.message.contract)[0].output.json
        review = raise_review(task, subject, "in_doubt", _question(task, entry), **about)
        made = await decision(task, review)
        happened, entry.result, entry.settled = made.yes, made.value, True
    if (call := _lingering.get((task.run.id, entry.key))) and not happened:
        # The call is still going on here, so it has the last word.
        with task.paused():
            await asyncio.wait([call], timeout=timeout)
        if not call.done():
            entry.tries += 1
            await task.mailbox.commit(lambda post: _finish(post, task, entry, "started"))
            return await settle(task, entry, None, timeout)
        if happened := not call.cancelled() and not call.exception():
            entry.result, entry.settled = as_result(call.result()), False
    _lingering.pop((task.run.id, entry.key), None)
    entry.error = None if happened else entry.error
    await task.mailbox.commit(lambda post: _finish(post, task, entry, "done" if happened else "not_done"), sync=True)
    return happened


def _look_up(post: Post, key: str) -> Entry | None:
    entry = ledger.find(post.tx, post.run, key)
    return ledger.find(post.tx, post.run, entry.result) if entry and entry.state == "alias" else entry


def _share(post: Post, task: Task, entry: Entry) -> Entry:
    """Both tasks count on the effect, so only the failure of one above both may undo it."""
    if not task.undoing and (above := posixpath.commonpath([entry.task, task.id])) != entry.task:
        entry.task = above
        ledger.save(post, entry)
    return entry


def _is_with_another(task: Task, entry: Entry) -> bool:
    return entry.state in ("started", "undoing") and entry.task != task.id and not task.undoing


def _start(post: Post, task: Task, step: str, effect: Effect) -> tuple[Entry | None, bool]:
    """The effect's entry, and whether this call is to act. No entry means that the task must end."""
    found = _look_up(post, effect.key)
    if not found and effect.kind == "agent":
        found = ledger.adopt(post, effect.key, task.id)
    if found and found.key != effect.key and found.state not in ("started", "done", "undoing"):
        found = None  # the edited call no longer stands for this one
    if found and found.state == "done" and (found.step == step or not effect.idempotent):
        return _share(post, task, found), False
    if found and found.state == "started" and found.task == task.id and not effect.idempotent:
        return found, False
    if found and _is_with_another(task, found):
        if task.id not in found.waiting:
            found.waiting.append(task.id)
            ledger.save(post, found)
        return found, False
    if found and found.state == "not_done" and found.step == step and found.error:
        return found, False
    if task.reason_to_end():
        return None, False
    entry = Entry(key=effect.key, kind=effect.kind, name=effect.name, args=effect.args, task=task.id, step=step)
    entry.idempotent, entry.worker, entry.at = effect.idempotent, post.bus.worker, post.tx.now
    if found:
        entry.tries, entry.round, entry.waiting = (
            found.tries + 1,
            found.round + (found.state == "undone"),
            found.waiting,
        )
        entry.origin = found.origin
        if found.state in ("done", "unknown", "started"):
            entry.inherited = found.inherited
            entry.result, entry.before = found.result, found.before if found.state == "started" else found.task
    if effect.proposed:
        alias, entry.proposed = effect.proposed
        if alias != effect.key and not ledger.find(post.tx, post.run, alias):
            pointer = Entry(key=alias, kind="tool", name=effect.name, args=entry.proposed, task=task.id, step=step)
            pointer.state, pointer.result = "alias", effect.key
            ledger.save(post, pointer)
    ledger.move(post, task.id, entry, "started")
    return entry, True


def idempotency_key(task: Task, entry: Entry) -> str:
    run, key = (entry.origin.run, entry.origin.key) if entry.origin else (task.run.id, entry.key)
    return digest(run, key, entry.round)


async def _outcome(task: Task, call: asyncio.Future[Any], effect: Effect) -> Any:
    """An effect in flight is let finish. A Python agent has no timeout of its own, so its task's limits end it."""
    try:
        try:
            return await task.attend(asyncio.shield(call), effect.timeout, firm=effect.timeout is not None)
        except Stopped:
            return await task.attend(asyncio.shield(call), GRACE, firm=True)
    finally:
        if effect.cancellable:
            call.cancel()


async def _act(task: Task, entry: Entry, effect: Effect) -> None:
    state: ledger.State
    call = asyncio.ensure_future(effect.act(idempotency_key(task, entry)))
    try:
        entry.result, state = as_result(await _outcome(task, call, effect)), "done"
    except StoreError, Fenced:
        raise
    except NotDone as error:
        # An earlier try of an idempotent effect may have happened, and an undo that did not must be looked at.
        entry.error = explain(error)
        state = "started" if effect.kind == "undo" else "unknown" if effect.idempotent and entry.tries else "not_done"
    except Exception as error:
        entry.error = error.message if isinstance(error, Failure) else explain(error)
        state = "unknown" if effect.idempotent else "started"
        if isinstance(error, Overrun | Failure) and not call.done() and not effect.idempotent:
            _lingering[task.run.id, entry.key] = call
            call.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
    await task.mailbox.commit(lambda post: _finish(post, task, entry, state), sync=True)


def _finish(post: Post, task: Task, entry: Entry, state: ledger.State) -> None:
    entry.waiting = current.waiting if (current := ledger.find(post.tx, post.run, entry.key)) else []
    if state == "started":
        ledger.save(post, entry)
    else:
        if entry.before is not None:
            entry.task = posixpath.commonpath([entry.before, entry.task])
            state = "unknown" if state == "not_done" else state
        ledger.move(post, task.id, entry, state)


async def _reconcile(
    task: Task, entry: Entry, reconcile: Callable[[str], Awaitable[Any]], timeout: float
) -> bool | None:
    """True or False where the user's function can tell. Its no is believed only if the call cannot be alive."""
    alive = None if entry.error else task.mailbox.bus.is_alive(entry.worker)
    if not entry.error and alive is None:
        with task.paused():
            await asyncio.sleep(entry.at + timeout - time.time())
    try:
        found = await task.attend(reconcile(idempotency_key(task, entry)), timeout, firm=True)
    except NotDone:
        found = None
    except Exception:
        return None
    if found is not None and found is not False:
        entry.result = as_result(found)
        return True if entry.result else None  # an empty list may well be a query that found nothing
    return None if alive or (entry.error or "").startswith("no result within") else False


def _question(task: Task, entry: Entry) -> str:
    what = {
        "tool": f"The call {entry.name}({brief(entry.args, 2000)})",
        "undo": f"Undoing {entry.name}({brief(entry.args, 2000)})",
    }.get(entry.kind, f"The Python agent '{entry.name}'")
    how = f"ended with: {brief(entry.error, 500)}" if entry.error else "was cut off before its result was recorded"
    tool = task.run.definition.tools.get(entry.name)
    is_declared = tool and (tool.undo or tool.reconcile or tool.approval or tool.key)
    hints = {
        "tool": ' If this tool changes nothing, declare it @tool(effect="read"), and you will not be asked.'
        * (not is_declared),
        "agent": " If this agent acts only through task.call, declare it `effect: read`, and you will not be asked.",
    }
    return f"{what} {how}. Did it take effect?{hints.get(entry.kind, '')}"
