"""Corrections: each output that a person gave, with who, when, what it replaced and why."""

from typing import Any, Literal

import msgspec

from catherd.bus.post import Post
from catherd.harness.messages import Decision, Review, TaskMessage
from catherd.spec.access import Access
from catherd.spec.errors import UsageError
from catherd.spec.values import digest, encode
from catherd.store.database import Transaction

Way = Literal["pause", "takeover", "revision", "override"]


class Correction(msgspec.Struct, kw_only=True):
    run_id: str
    task: str
    contract: str
    agent: str
    way: Way
    by: str
    at: float
    reason: str | None
    input: Any
    was: Any  # None where the task had failed
    output: Any

    @property
    def case(self) -> dict[str, Any]:
        """As an evaluation case."""
        return {"input": self.input, "expected": self.output}


class OwnRequestError(UsageError):
    """The team forbids approving one's own request."""


def refuse_own(tx: Transaction, access: Access, run_id: str, by: str) -> None:
    if not access.self_approval and tx.execute("SELECT 1 FROM runs WHERE id = ? AND owner = ?", run_id, by):
        raise OwnRequestError(f"run {run_id} is {by}'s own request, and this team has someone else decide on it")


def first_message(tx: Transaction, run_id: str, task: str) -> TaskMessage | None:
    rows = tx.execute("SELECT body FROM journal WHERE run = ? AND task = ? AND key = 'task'", run_id, task)
    return msgspec.json.decode(rows[0][0], type=TaskMessage) if rows else None


def record(post: Post, task: str, way: Way, was: Any, made: Decision) -> None:
    if (message := first_message(post.tx, post.run, task)) and digest(was) != digest(made.value):
        correction = Correction(
            run_id=post.run,
            task=task,
            contract=message.contract,
            agent=message.agent,
            way=way,
            by=made.by,
            at=post.tx.now,
            reason=made.reason,
            input=message.input,
            was=was,
            output=made.value,
        )
        [whose] = post.tx.execute("SELECT owner, session FROM runs WHERE id = ?", post.run)
        sql = "INSERT INTO corrections (run, owner, session, contract, body) VALUES (?, ?, ?, ?, ?)"
        post.tx.execute(sql, post.run, *whose, message.contract, encode(correction))


def note_decision(post: Post, review: Review, made: Decision) -> None:
    if made.yes and made.value is not None and review.kind == "escalation":
        record(post, review.task, "takeover" if review.args is None else "pause", review.args, made)


def listed(tx: Transaction, contract: str | None, run_id: str | None, user: str | None, limit: int) -> list[Correction]:
    """The newest ones, oldest first."""
    asked = {"contract = ?": contract, "run = ?": run_id, "owner = ?": user}
    tests = {test: value for test, value in asked.items() if value}
    sql = f"SELECT body FROM corrections WHERE {' AND '.join(tests) or '1 = 1'} ORDER BY id DESC LIMIT ?"  # noqa: S608
    return [msgspec.json.decode(body, type=Correction) for (body,) in tx.execute(sql, *tests.values(), limit)][::-1]
