"""The audit trail: who did what, when, and through which agent."""

import msgspec

from catherd.harness.messages import Call, Decision
from catherd.insight.overview import where
from catherd.insight.trace import Trace
from catherd.spec.values import brief
from catherd.store.database import Transaction


class Act(msgspec.Struct):
    id: int
    at: float
    who: str
    key: str
    action: str
    run_id: str | None
    agent: str | None
    detail: str


def write(tx: Transaction, who: str, key: str, action: str, run: str | None, agent: str | None, detail: str) -> None:
    sql = "INSERT INTO audit (at, who, key, action, run, agent, detail) VALUES (?, ?, ?, ?, ?, ?, ?)"
    tx.execute(sql, tx.now, who, key, action, run, agent, brief(detail, 1000))


def listed(tx: Transaction, limit: int, before: int | None, who: str | None) -> list[Act]:
    tests, values = where({"id < ?": before, "who = ?": who})
    sql = f"SELECT id, at, who, key, action, run, agent, detail FROM audit WHERE {tests} ORDER BY id DESC LIMIT ?"  # noqa: S608
    return [Act(*row) for row in tx.execute(sql, *values, limit)]


def of_run(trace: Trace, run_id: str, user: str) -> list[Act]:
    """From the journal: each call that an agent made for the run's user, and each person's decision."""
    found = []
    for task in trace.tasks.values():
        for event in task.events:
            if event.kind == "call":
                call = msgspec.convert(event.value, Call)
                outcome = "refused" if call.refused else "ok" if call.ok else "failed"
                found.append((event.at, user, "call", task.agent, f"{call.tool}({brief(call.args)}): {outcome}"))
            elif event.kind in ("decision", "override"):
                made = msgspec.convert(event.value, Decision)
                said = ("yes" if made.yes else "no", "" if made.value is None else brief(made.value), made.reason)
                found.append((event.at, made.by, event.kind, task.agent, "; ".join(filter(None, said))))
    return [
        Act(number, at, who, "", action, run_id, agent or None, detail)
        for number, (at, who, action, agent, detail) in enumerate(sorted(found, key=lambda row: row[0]), 1)
    ]
