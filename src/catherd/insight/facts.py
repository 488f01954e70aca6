"""The journal of all runs as flat facts, over a period. Metrics, charts, costs, failures and drift count these."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import partial
from typing import Any, Literal

import msgspec

from catherd.bus.journal import Record, reporter
from catherd.harness.messages import CheckResult, Error, Replied
from catherd.harness.stand_in import RECORDED
from catherd.store.database import Database, Transaction

BATCH = 250
# Transactions can commit in another order than they began in, but not further apart than this.
SLACK = 10.0
MAX_KNOWN = 50_000
KINDS = ("task", "attempt", "report", "reply", "call", "verdict", "attempt_failed", "review", "decision", "event")

Kind = Literal["task", "report", "run", "model", "tool", "check", "attempt", "failure", "review", "decision", "event"]


class Fact(msgspec.Struct, gc=False):
    kind: Kind
    id: int  # of its record
    at: float
    run: str
    task: str
    contract: str
    agent: str
    name: str = ""  # of the model, the tool, the check, the kind of review or the topic
    outcome: str = ""  # of a report: its basis, or the code of its error
    seconds: float = 0.0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = 0.0
    tools: Sequence[str] = ()  # those that a model asked for
    error: Error | None = None
    checks: Sequence[CheckResult] = ()
    output: msgspec.Raw = msgspec.Raw(b"null")
    is_rerun: bool = False


class _Origin(msgspec.Struct):
    """What the first record of a task or a run says. Like the rest below, it leaves the bulk undecoded."""

    contract: str = ""
    name: str = ""
    agent: str = ""
    rerun: Any = None
    began: float = 0.0


class _Body(msgspec.Struct):
    agent: str = ""
    basis: str | None = None
    output: msgspec.Raw = msgspec.Raw(b"null")
    error: Error | None = None
    checks: list[CheckResult] = []
    kind: str = ""
    topic: str = ""
    report: _Body | None = None


class _Call(msgspec.Struct):
    tool: str
    ok: bool
    refused: bool = False
    again: bool = False
    took: float = 0.0


class _Decision(msgspec.Struct):
    yes: bool
    by: str
    value: Any = None


class Reader:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._known: dict[tuple[str, str], _Origin] = {}

    async def facts(self, since: float, until: float = 1e18, kinds: Sequence[str] = KINDS) -> AsyncIterator[Fact]:
        """In the journal's order, from records of these kinds. It reads in short turns, so that runs go on."""
        self._known.clear()
        low, high = await self._database.read(lambda tx: (_before(tx, since - SLACK), _before(tx, until + SLACK)))
        for after in range(low, high, BATCH):
            for fact in await self._database.read(partial(self._batch, after, min(after + BATCH, high), kinds)):
                if since <= fact.at < until:
                    yield fact
            await asyncio.sleep(0)

    def _batch(self, after: int, last: int, kinds: Sequence[str], tx: Transaction) -> list[Fact]:
        if len(self._known) > MAX_KNOWN:
            self._known.clear()
        wanted = {*kinds, "task", "attempt"}
        sql = "SELECT run, id, task, key, kind, at, body FROM journal WHERE id > ? AND id <= ?"
        rows = tx.execute(f"{sql} AND kind IN ({', '.join('?' * len(wanted))}) ORDER BY id", after, last, *wanted)
        return [fact for run, *row in rows for fact in self._read(tx, run, Record(*row)) if row[3] in kinds]

    def _read(self, tx: Transaction, run: str, record: Record) -> Iterator[Fact]:
        task = reporter(record) if record.kind == "report" else record.task
        if record.kind == "task":
            self._known[run, task] = msgspec.structs.replace(record.read(_Origin), began=record.at)
        origin, request = self._origin(tx, run, task, record), self._origin(tx, run, "", record)

        def fact(kind: Kind, name: str = "", outcome: str = "", **more: Any) -> Fact:
            place = record.id, record.at, run, task, origin.contract or request.name, origin.agent
            return Fact(kind, *place, name, outcome, is_rerun=request.rerun is not None, **more)

        match record.kind:
            case "task":
                yield fact("task")
            case "attempt":
                origin.agent = record.read(_Body).agent
            case "report":
                body = record.read(_Body)
                origin.agent, outcome = body.agent, body.error.code if body.error else body.basis or ""
                about = {"error": body.error, "checks": body.checks, "output": body.output}
                yield fact("report", "", outcome, seconds=record.at - origin.began, **about)
                if task == request.name:
                    yield fact("run", request.name, outcome, seconds=record.at - request.began, **about)
            case "reply" if (replied := record.read(Replied)).reply.model != RECORDED:
                reply, outcome = replied.reply, "lost" if replied.lost else "cut" if replied.reply.cut else "ok"
                spent = {"input_tokens": reply.input_tokens, "output_tokens": reply.output_tokens, "cost": reply.cost}
                tools = [call.name for call in reply.calls]
                yield fact("model", reply.model or "unknown", outcome, seconds=replied.took, tools=tools, **spent)
            case "call":
                call = record.read(_Call)
                outcome = "refused" if call.refused else "again" if call.again else "ok" if call.ok else "failed"
                yield fact("tool", call.tool, outcome, seconds=call.took)
            case "verdict":
                for check in record.read(_Body).checks:
                    yield fact("check", check.check, "passed" if check.ok else "failed")
            case "attempt_failed" if error := record.read(_Body).error:
                yield fact("attempt", "", error.code, error=error)
            case "failed" if report := record.read(_Body).report:
                origin.agent = report.agent
                yield fact("failure", error=report.error, checks=report.checks)
            case "review":
                yield fact("review", record.read(_Body).kind)
            case "decision":
                made, review = record.read(_Decision), record.key.removeprefix("decision:")
                outcome = "expired" if not made.by else "yes" if made.yes else "no"
                for kind, created in tx.execute("SELECT kind, created FROM reviews WHERE id = ?", review):
                    is_edit = kind == "approval" and made.yes and made.value is not None
                    yield fact("decision", kind, "edited" if is_edit else outcome, seconds=record.at - created)
            case "event":
                yield fact("event", record.read(_Body).topic)

    def _origin(self, tx: Transaction, run: str, task: str, at: Record) -> _Origin:
        if (run, task) not in self._known:
            sql = "SELECT at, body FROM journal WHERE run = ? AND task = ? AND kind = ? AND id <= ? ORDER BY id"
            origin = _Origin(began=at.at)  # a task that was refused at its start has no records
            for began, body in tx.execute(f"{sql} LIMIT 1", run, task, "task" if task else "run", at.id):
                origin = msgspec.structs.replace(msgspec.json.decode(body, type=_Origin), began=began)
            for _, body in tx.execute(f"{sql} DESC LIMIT 1", run, task, "attempt", at.id) if task else ():
                origin.agent = msgspec.json.decode(body, type=_Body).agent
            self._known[run, task] = origin
        return self._known[run, task]


def _before(tx: Transaction, moment: float) -> int:
    """The position up to which records are older than a moment. Ids rise with time, so this needs no index."""
    [(low, high)] = tx.execute("SELECT (SELECT min(id) - 1 FROM journal), (SELECT max(id) FROM journal)")
    low, high = low or 0, high or 0
    while low < high:
        middle = (low + high) // 2
        [(found, at)] = tx.execute("SELECT id, at FROM journal WHERE id > ? ORDER BY id LIMIT 1", middle) or [
            (0, moment)
        ]
        low, high = (min(found, high), high) if at < moment else (low, middle)
    return int(low)
