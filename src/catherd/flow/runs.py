"""A run: its row, its result, and the handler of its own mailbox."""

import getpass
import os
import time
from typing import Any, Literal

import msgspec

from catherd.bus.mailbox import Mailbox
from catherd.bus.post import Post
from catherd.flow import lanes, saga
from catherd.flow.children import stop
from catherd.flow.deliveries import Deliveries, first_slots
from catherd.flow.tasks import limit
from catherd.harness import entries, ledger
from catherd.harness.messages import (
    Account,
    Basis,
    Error,
    Replied,
    Report,
    Review,
    RunMessage,
    Stop,
    TaskMessage,
    Usage,
)
from catherd.harness.task import Passed, Run, Task
from catherd.spec.definition import Definition
from catherd.spec.errors import Failure, NotFoundError, UsageError
from catherd.spec.limits import RUN_DEFAULTS
from catherd.spec.values import digest, encode
from catherd.store.database import Transaction

Status = Literal["running", "waiting", "succeeded", "failed", "cancelled"]
QUEUE = ""
# Waiting is not stored: it is what a run does when only a person or an event can move it on.
STATUS = """CASE WHEN status = 'running'
    AND NOT EXISTS (SELECT 1 FROM mailboxes WHERE run = runs.id AND (busy = 1 OR due <= ?))
    THEN 'waiting' ELSE status END"""


class Result(msgspec.Struct, kw_only=True):
    """Where a run stands."""

    run_id: str
    status: Status
    output: Any = None
    basis: Basis | None = None
    error: Error | None = None
    reviews: list[Review] = []
    usage: Usage = msgspec.field(default_factory=Usage)
    effects: list[dict[str, Any]] = []  # those that still stand, where the result is not a verified one
    report: Report | None = None
    simulated: bool = False  # its effects did not really happen


class Summary(msgspec.Struct):
    run_id: str
    name: str
    status: Status
    user: str
    session: str | None
    created: float
    finished: float | None


def new_id() -> str:
    """Sorts by time, so that the rows of a run are neighbours in every index."""
    return f"{int(time.time() * 1000):011x}{os.urandom(5).hex()[:9]}"


def login() -> str:
    """The user of a run that names none."""
    try:
        return getpass.getuser()
    except OSError:  # a container's user can have no name
        return "unknown"


def fingerprint(request: RunMessage) -> str:
    return digest(request.name, request.input, request.sources, request.session)


def accounts(definition: Definition, run_id: str, request: RunMessage) -> list[Account]:
    """The accounts of a run, the widest first, which is the order in which they are locked."""
    limits, found = definition.limits, []
    if limits.user.caps:
        found.append(
            Account(id=f"user:{request.user}", label=f"user {request.user}", caps=limits.user.caps, per=limits.user.per)
        )
    if limits.session.caps and request.session:
        key = f"session:{digest(request.user, request.session)}"
        found.append(
            Account(id=key, label=f"session {request.session}", caps=limits.session.caps, per=limits.session.per)
        )
    # The defaults are a net for runs that set no limit, and give way to any that is set.
    own = [] if request.event else [each.limits.caps for each in definition.resolve(request.name)]
    defaults = {name: max([cap, *(caps.get(name, 0) for caps in own)]) for name, cap in RUN_DEFAULTS.items()}
    return [*request.accounts, *found, Account(id=f"{run_id}/", label="the run", caps=defaults | limits.run.caps)]


def create(post: Post, definition: Definition, request: RunMessage, key: str | None) -> str:
    """Start a run and give its id, or give the id of the one that this user has already started under `key`."""
    tx, mark = post.tx, fingerprint(request)
    if key is not None:
        tx.lock(f"key:{request.user}:{key}")
        for run_id, earlier in tx.execute(
            "SELECT id, request FROM runs WHERE owner = ? AND key = ?", request.user, key
        ):
            if earlier != mark:
                raise UsageError(f"the key '{key}' belongs to run {run_id}, which was asked for something else")
            return str(run_id)
    row = post.run, request.name, request.user, request.session, key, mark, definition.id, tx.now
    tx.execute("INSERT INTO runs VALUES (?, ?, ?, ?, ?, ?, ?, 'running', ?, NULL, NULL)", *row)
    lanes.join(post, first_slots(definition, request))
    post.open("", QUEUE, "run", request)
    return post.run


def cancel(post: Post, by: str) -> None:
    """Stop a run. One that is already undoing is left to finish that."""
    if not post.tx.execute(
        "SELECT 1 FROM journal WHERE run = ? AND task = '' AND key IN ('stop', 'undoing')", post.run
    ):
        stop(post, "", Stop(code="cancelled", message=f"cancelled by {by}"))


async def handle_run(run: Run, mailbox: Mailbox) -> None:
    request = run.request
    message = TaskMessage(
        contract=request.name, version="", agent="", input=None, accounts=accounts(run.definition, run.id, request)
    )
    task = Task(run, mailbox, message)
    limit(task, mailbox.records["run"].at, run.definition.limits.run)
    task.move("working")
    deliveries, result = Deliveries(task), Result(run_id=run.id, status="succeeded", simulated=_is_simulated(request))
    if "revision" in mailbox.records and not deliveries.children.was_sent(request.name):
        await saga.undo(task)  # the effects that a reviewer chose to redo
        task.undoing = False
    try:
        await deliveries.run()
        result.output, result.basis = deliveries.outcome()
    except Failure as failure:
        result.error = (
            failure.error if isinstance(failure, Passed) else Error(code=failure.code, message=failure.message)
        )
    result.report = deliveries.reports.get(request.name)
    if cancelled := mailbox.get("stop", Stop):
        result.error = Error(
            code=cancelled.code, message=cancelled.message, task=result.error.task if result.error else ""
        )
    if result.error:
        result.status, result.output, result.basis = "cancelled" if cancelled else "failed", None, None
        if "undoing" not in mailbox.records:
            mailbox.write("undoing", "undoing", None)
        await saga.undo(task)
    await deliveries.finish()
    task.move("reporting")

    def finish(post: Post) -> None:
        tx = post.tx
        result.usage = usage(tx, run.id)
        if result.basis != "verified" and not result.simulated:
            result.effects = saga.standing(ledger.entries(tx, run.id))
        tx.execute(
            "UPDATE runs SET status = ?, finished = ?, result = ? WHERE id = ?",
            result.status,
            tx.now,
            encode(result),
            run.id,
        )
        tx.execute("UPDATE reviews SET status = 'void' WHERE run = ? AND status = 'open'", run.id)
        entries.clear_run(tx, run.id)
        tx.execute("DELETE FROM counters WHERE account >= ? AND account < ?", f"{run.id}/", f"{run.id}0")

    await mailbox.close(finish, sync=True)


class _Call(msgspec.Struct):
    refused: bool = False
    again: bool = False


def usage(tx: Transaction, run_id: str) -> Usage:
    """Summed from the run's own records."""
    total = Usage()
    for kind, body in tx.execute("SELECT kind, body FROM journal WHERE run = ? AND kind IN ('reply', 'call')", run_id):
        if kind == "reply":
            total += Usage.of(msgspec.json.decode(body, type=Replied).reply)
        else:
            call = msgspec.json.decode(body, type=_Call)
            total.tool_calls += not (call.refused or call.again)
    return total


def find(tx: Transaction, run_id: str) -> str:
    """A run's whole id, from the id or from its start."""
    rows = (
        tx.execute("SELECT id FROM runs WHERE id >= ? AND id < ? ORDER BY id LIMIT 2", run_id, run_id + "z")
        if run_id
        else []
    )
    if len(rows) != 1:
        raise NotFoundError(
            f"several runs start with '{run_id}'" if rows else f"there is no run '{run_id}'; `catherd runs` lists them"
        )
    return str(rows[0][0])


def name_of(tx: Transaction, run_id: str) -> str:
    return str(tx.execute("SELECT name FROM runs WHERE id = ?", run_id)[0][0])


def result(tx: Transaction, run_id: str, *, brief: bool = False) -> Result:
    """With `brief`, a run that is at work is not asked what it has used so far."""
    [(status, stored)] = tx.execute(f"SELECT {STATUS}, result FROM runs WHERE id = ?", tx.now, run_id)
    if stored:
        return msgspec.json.decode(stored, type=Result)
    if brief and status == "running":
        return Result(run_id=run_id, status=status)
    [(request,)] = tx.execute("SELECT body FROM journal WHERE run = ? AND task = '' AND key = 'run'", run_id)
    simulated = _is_simulated(msgspec.json.decode(request, type=RunMessage))
    reviews = open_reviews(tx, run_id)
    return Result(run_id=run_id, status=status, reviews=reviews, usage=usage(tx, run_id), simulated=simulated)


def _is_simulated(request: RunMessage) -> bool:
    return bool(request.rerun and not request.rerun.effects)


def open_reviews(tx: Transaction, run_id: str | None = None) -> list[Review]:
    only = "AND run = ?" if run_id else ""
    sql = f"SELECT body FROM reviews WHERE status = 'open' AND (expires IS NULL OR expires > ?) {only} ORDER BY created"
    return [msgspec.json.decode(body, type=Review) for (body,) in tx.execute(sql, tx.now, *filter(None, [run_id]))]
