"""What answers for the outside world when a run is run again: in a fork, an evaluation or a replay.

The loop, the gate and the checks work as ever. A step that is in the record is answered from it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from catherd.bus.journal import Record, reporter
from catherd.harness.messages import Call, Decision, Error, Replied, Rerun, Review, TaskMessage, Verdict
from catherd.harness.task import Task
from catherd.spec.errors import Failure
from catherd.spec.tool import Tool
from catherd.spec.values import digest, encode

if TYPE_CHECKING:
    from catherd.harness.gate import Gate

RECORDED = "recorded"  # the model of a reply that a fork took from another run, which cost nothing
# What a task was told by a model, the store or another run. All else is worked out afresh.
_TOLD = ("ask", "reply", "briefing", "route", "cache", "awaited", "given")
_FROM_THE_STORE = ("get_context", "put_context", "recall", "read_facts")


class _Ending(msgspec.Struct):
    error: Error | None = None
    report: _Ending | None = None


class StandIn:
    is_exact = False  # the record, and not the ledger, says which effects had been done before

    def __init__(self, rerun: Rerun, records: Iterable[Record] = ()) -> None:
        self.rerun, records = rerun, list(records)
        self.whole: dict[str, dict[str, Record]] = defaultdict(dict)
        self._results: dict[str, Any] = {}
        for record in records:
            self.whole[record.task][record.key] = record
            if record.kind == "call" and (call := record.read(Call)).ok:
                self._results[digest(call.tool, call.args)] = call.result
        # Tasks that were at work beside the chosen one start afresh, so no approval is parted from its call.
        ended = {reporter(r) for r in records if r.kind == "report" and r.id < rerun.position and not _is_cut_short(r)}
        self.past = {
            task: {key: record for key, record in own.items() if record.id < rerun.position}
            for task, own in self.whole.items()
            if task in ended or f"{rerun.task}/".startswith(f"{task}/")
        }

    def begin(self, task: Task) -> None:
        own = self.past.get(task.id, {})
        if "task" in own and request_of(own["task"].read(TaskMessage)) == request_of(task.message):
            task.mailbox.borrow = partial(self._lend, task, own)
            task.taint(origin for record in own.values() if record.kind == "tainted" for origin in record.value)
        else:
            self.past[task.id] = {}

    async def end(self, task: Task) -> None:
        """A task is about to report."""

    async def ask(self, task: Task, key: str) -> None:
        """A model is about to be called."""

    async def call(self, task: Task, key: str, tool: Tool, args: dict[str, Any]) -> Call | None:
        """What a call gives, or None if it is really to be made."""
        made = self.recorded(task, key, Call)
        made = made if made and made.tool == tool.name and not made.refused else None
        if tool.effect == "read":
            return None if tool.scratch else made
        if self.rerun.effects:
            return None
        result = self._results.get(digest(tool.name, args), self.rerun.results.get(tool.name))
        return made or Call(tool=tool.name, args=args, ok=True, result=result)

    async def body(self, gate: Gate, attempt: str) -> dict[str, Any] | None:
        """How a Python agent's body ends, or None if it is really to be run."""
        task, agent = gate.task, gate.agent
        if agent.effect == "read" or self.rerun.effects:
            return None
        own = self.whole.get(task.id, {})
        is_same = "task" in own and request_of(own["task"].read(TaskMessage)) == request_of(task.message)
        if is_same and (ended := await repeat_body(gate, attempt, own)):
            return ended
        # An evaluation that made an answer up would count it as the agent's.
        if agent.name not in self.rerun.results and (not self.rerun.of or gate.contract.output.problems({}, "")):
            raise Failure(
                "not_simulated",
                f"the agent '{agent.name}' has effects, and no result is on record for this input;"
                " declare it `effect: read`, give its result, or allow effects",
            )
        return {"output": self.rerun.results.get(agent.name, {})}

    def decision(self, task: Task, review: Review) -> Decision | None:
        """The reply to a question that need not be put to anyone."""
        tool = task.run.definition.tools.get(review.tool or "")
        is_for_effect = review.kind != "escalation" and not (tool and tool.effect == "read")
        if is_for_effect and self.rerun.effects:
            return None
        if made := self.earlier_decision(task, review):
            return made
        return Decision(yes=True, by="the simulation") if is_for_effect else None

    def earlier_decision(self, task: Task, review: Review) -> Decision | None:
        """The nth question of a task gets the nth recorded reply, if it is the same question."""

        def alike(records: Mapping[str, Record]) -> list[Review]:
            asked = (record.read(Review) for record in records.values() if record.kind == "review")
            return [each for each in asked if (each.question, each.args) == (review.question, review.args)]

        earlier = alike(self.past.get(task.id, {}))[len(alike(task.mailbox.records)) :]
        return self.recorded(task, f"decision:{earlier[0].id}", Decision) if earlier else None

    def recorded(self, task: Task, key: str, kind: type[Any]) -> Any:
        record = self.past.get(task.id, {}).get(key)
        return record and record.read(kind)

    def is_lent(self, record: Record) -> bool:
        if record.kind != "call":
            return record.kind in _TOLD
        call = record.read(Call)
        return call.tool in _FROM_THE_STORE or (not self.rerun.effects and (call.edited or call.again))

    def _lend(self, task: Task, own: Mapping[str, Record], key: str) -> Record | None:
        if not (record := own.get(key)) or not self.is_lent(record):
            return None
        if record.kind == "reply" and self.rerun.of:
            replied = record.read(Replied)
            replied.reply.model, replied.reply.cost = RECORDED, 0.0
            return msgspec.structs.replace(record, body=encode(replied))
        return record


def request_of(message: TaskMessage) -> str:
    return digest(message.contract, message.input)


def error_in(record: Record | None) -> Error | None:
    """Of a failed attempt, a failed task or a report."""
    ending = record.read(_Ending) if record else _Ending()
    return (ending.report or ending).error


def _is_cut_short(report: Record) -> bool:
    return (error := error_in(report)) is not None and error.code == "cancelled"


async def repeat_body(gate: Gate, attempt: str, own: Mapping[str, Record]) -> dict[str, Any] | None:
    """Make a body's recorded calls, so that its events and delegations follow, and end as it ended."""
    verdict, error = own.get(f"{attempt}.verdict"), error_in(own.get(f"{attempt}.ended") or own.get("failed"))
    if not verdict and (not error or error.code == "cancelled"):
        return None
    await repeat_calls(gate, attempt, own)
    if verdict:
        said = verdict.read(Verdict)
        return {"output": said.output, "summary": said.summary, "confidence": said.confidence}
    return {"failure": (error.code, error.message)} if error else None


async def repeat_calls(gate: Gate, attempt: str, own: Mapping[str, Record]) -> None:
    for key, record in own.items():
        if record.kind == "call" and key.startswith(f"{attempt}."):
            call = record.read(Call)
            await gate.call([(key, call.tool, call.args)])
