"""Replay: the team's files as they are now, over a run's record, with no model and no tool."""

import asyncio
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import msgspec

from catherd.bus.bus import Bus
from catherd.bus.journal import Record, reporter
from catherd.flow.children import stop
from catherd.flow.runs import Result
from catherd.harness.gate import Gate
from catherd.harness.messages import Call, Decision, Rerun, Review, Stop, TaskMessage
from catherd.harness.stand_in import StandIn, error_in, repeat_body, repeat_calls
from catherd.harness.task import Stopped, Task
from catherd.insight.recording import Recording
from catherd.models.base import Reply, Request
from catherd.spec.definition import Definition
from catherd.spec.errors import Failure, UsageError
from catherd.spec.tool import Tool
from catherd.spec.values import as_text, brief, digest

if TYPE_CHECKING:
    from catherd.team import Team

EVERYTHING = 2**62
# Failures that a clock, a provider or other runs brought about, and that the team's files cannot bring about again.
_OUTSIDE = ("model_error", "time_limit", "deadline", "wait_limit", "budget", "circuit_open", "quarantined")
_WHILE_IDLE = ("deadline", "event_timeout")
_STEPS = ("attempt", "attempt_failed", "prompt", "reply", "call", "verdict")
# What is worked out afresh, and the fields in which it must agree with the record.
_COMPARED = {
    "task": ("contract", "agent", "input"),
    "prompt": ("system", "task", "tools"),
    "call": ("tool", "args", "refused", "ok"),
    "verdict": ("output", "failed checks"),
    "report": ("status", "output", "basis", "error code"),
}


class Divergence(msgspec.Struct):
    task: str
    step: str
    what: str
    was: Any = None
    now: Any = None

    def __str__(self) -> str:
        was, now = as_text(self.was), as_text(self.now)
        same = next((at for at, (a, b) in enumerate(zip(was, now, strict=False)) if a != b), min(len(was), len(now)))
        start, where = max(0, same - 60), f"{self.task or 'the run'}, at {self.step}: {self.what}"
        shown = [
            f"\n  {word} {'…' * bool(start)}{brief(text[start:], 300)!r}" for word, text in (("was", was), ("now", now))
        ]
        return where + "".join(shown) * (was != now)


class Replay(msgspec.Struct):
    result: Result
    divergence: Divergence | None  # the first


class _Absent:
    name = "absent"

    async def complete(self, request: Request) -> Reply:
        raise AssertionError("a replay calls no model")


class _NoModels:
    """A replay needs neither the models nor their keys."""

    def get(self, wanted: object) -> _Absent:
        return _Absent()


async def replay(team: Team, recording: Recording) -> Replay:
    was, request = recording.result, recording.request
    if was.status == "running":
        raise UsageError(f"run {was.run_id} is still running; let it end, or cancel it")
    if not request.event:
        team.definition.resolve(request.name)
    request.rerun, request.accounts = Rerun(), []
    with tempfile.TemporaryDirectory(prefix="catherd-") as folder:
        twin = team.apart(Path(folder, "store.db"), replace(team.definition, resources={}))
        async with twin.opened() as engine:
            replayer = _Replayer(recording, twin.definition, engine.bus)
            engine.stand_ins[was.run_id], engine.bus.tap = replayer, replayer.hear
            engine.models = _NoModels()  # type: ignore[assignment]
            conducting = engine.bus.spawn(replayer.conduct())
            result = await engine.drive(await engine.submit(was.run_id, request, None, sync=False))
            if result.status == "waiting" and was.status == "cancelled":
                await replayer.cancel()
                result = await engine.drive(was.run_id)
            conducting.cancel()
    if request.event and result.output and was.output:  # other runs are no part of a replay
        result.output["woke"] = was.output["woke"]
    return Replay(result, replayer.first_divergence(result))


class _Replayer(StandIn):
    is_exact = True

    def __init__(self, recording: Recording, definition: Definition, bus: Bus) -> None:
        super().__init__(Rerun(position=EVERYTHING), records := recording.records)
        self.past = dict(self.whole)
        self._was, self._bus, self._definition, self._stored = recording.result, bus, definition, recording.definition
        self._reports = {reporter(record): record for record in records if record.kind == "report"}
        self._unmet = {(r.task, r.key): r for r in records if r.kind in _COMPARED}
        self._found: list[tuple[float, Divergence]] = []
        self._reached: dict[str, int] = {}
        self._held: dict[str, asyncio.Event] = {}
        self._stop = self.whole[""].get("stop")

    def begin(self, task: Task) -> None:
        own, mailbox, message = self.whole.get(task.id, {}), task.mailbox, task.message
        if (
            "task" in own
            and (first := own["task"].read(TaskMessage)).agent != message.agent
            and self._was_routed(first)
        ):
            message.agent = task.agent = first.agent
            message.remote = first.remote
        super().begin(task)
        if not self.past[task.id]:
            return
        report, error = self._reports.get(task.id), error_in(own.get("failed"))
        if report and report.value.get("same_as"):
            mailbox.write("given", "given", report.value)
        elif error and error.code in _WHILE_IDLE and not any(r.kind == "sent" for r in own.values()):
            for record in (each for each in own.values() if each.kind in (*_COMPARED, "reply", "failed")):
                if record.key != "task":
                    mailbox.write(record.key, record.kind, record.value)
        elif "leads" in own:
            mailbox.write("leads", "leads", own["leads"].value)
        parent, _, name = task.id.rpartition("/")
        for item in self.whole[parent].values() if message.lists else ():
            if item.kind == "item" and item.value["child"] == name:
                mailbox.write(item.key, "item_sent", None, lambda p, r=item: p.send(parent, r.key, "item", r.value))  # type: ignore[misc]

    async def end(self, task: Task) -> None:
        """Reports are given in the recorded order, which decides what a failure cuts short."""
        await task.mailbox.flush()
        self._held[task.id] = turn = asyncio.Event()
        try:
            await turn.wait()
        finally:
            self._held.pop(task.id, None)

    async def conduct(self) -> None:
        """Whenever all tasks have gone as far as they can, let the one go on that came next in the record."""
        while True:
            await asyncio.sleep(0.0005)
            if self._held and self._bus.count_awake(self._was.run_id) == len(self._held):
                task = min(self._held, key=lambda each: self._reports[each].id if each in self._reports else EVERYTHING)
                if self._stop and (task not in self._reports or self._stop.id < self._reports[task].id):
                    await self.cancel()
                else:
                    self._held.pop(task).set()

    async def cancel(self) -> None:
        if record := self._stop:
            self._stop = None
            await self._bus.post(self._was.run_id, lambda post: stop(post, "", record.read(Stop)))

    async def ask(self, task: Task, key: str) -> None:
        await self._run_out(task, key, "it calls the model again")

    async def call(self, task: Task, key: str, tool: Tool, args: dict[str, Any]) -> Call:
        made: Call | None = self.recorded(task, key, Call)
        if not made or made.refused or made.tool != tool.name:
            await self._run_out(task, key, f"it calls {tool.name}({brief(args)})")
        return made

    async def body(self, gate: Gate, attempt: str) -> dict[str, Any] | None:
        """A body that has no effects of its own is run again if its code has changed."""
        task, agent, own = gate.task, gate.agent, self.past[gate.task.id]
        can_run = agent.effect == "read" and not agent.url
        is_same = self._stored["code"].get(f"agent {agent.name}") == agent.fingerprint
        if can_run and not (is_same and self._stored["modules"] == self._definition.stored["modules"]):
            return None
        if can_run and f"{attempt}.verdict" not in own and any(r.kind in ("review", "sent") for r in own.values()):
            return None  # the call in which it waited or ended may have no record
        if ended := await repeat_body(gate, attempt, own):
            return ended
        await repeat_calls(gate, attempt, own)
        await self._run_out(task, attempt, f"it runs the agent '{agent.name}'")

    def decision(self, task: Task, review: Review) -> Decision | None:
        own = self.past.get(task.id, {})
        if f"review:{review.id}" not in own and not task.undoing:
            self._leave(task, "a review", f"it asks a person: {brief(review.question)}")
        return self.earlier_decision(task, review)

    def is_lent(self, record: Record) -> bool:
        is_over_quota = record.kind == "call" and (record.value.get("error") or "").startswith("the limit on")
        is_resting = record.kind == "attempt" and record.value.get("allowed") is False
        return is_over_quota or is_resting or super().is_lent(record)

    def _lend(self, task: Task, own: Mapping[str, Record], key: str) -> Record | None:
        """A task that was stopped hears of it once it has done all that it had done."""
        if key != "stop" or key not in own or any(each.kind in ("sent", "review") for each in own.values()):
            return super()._lend(task, own, key)
        is_over = all(each.key in task.mailbox.records for each in own.values() if each.kind in _STEPS)
        error = error_in(own.get("failed"))
        return own[key] if is_over and error and error.code == "cancelled" else None

    def hear(self, run: str, records: Sequence[Record]) -> None:
        for record in (each for each in records if each.kind in _COMPARED):
            task = reporter(record) if record.kind == "report" else record.task
            if (was := self._unmet.pop((record.task, record.key), None)) is None:
                self._diverge(task, _step(record), "the record has no such step", None, _fields(record))
                continue
            self._reached[task], before, now = was.id, _fields(was), _fields(record)
            if record.kind == "task" and self._was_routed(was.read(TaskMessage)):
                now["agent"] = before["agent"]
            for name in (name for name in before if digest(before[name]) != digest(now[name])):
                self._diverge(task, _step(record), f"`{name}` differs", before[name], now[name])

    def first_divergence(self, result: Result) -> Divergence | None:
        for record in self._unmet.values():
            task = reporter(record) if record.kind == "report" else record.task
            self._found.append((record.id + 0.75, Divergence(task, _step(record), "the replay does not come to it")))
        before, now = map(_outcome, (self._was, result))
        is_overridden = any(record.kind == "override" for record in self.whole[""].values())
        for name in (name for name in before if digest(before[name]) != digest(now[name]) and not is_overridden):
            self._found.append((EVERYTHING, Divergence("", "its end", f"`{name}` differs", before[name], now[name])))
        return min(self._found, key=lambda each: each[0])[1] if self._found else None

    def _was_routed(self, first: TaskMessage) -> bool:
        """Whether the registry may have chosen its agent, where the files have not changed their choice."""
        handlers = [each.name for each in self._definition.handlers.get(first.contract, ())]
        is_same = self._stored["workflows"] == self._definition.stored["workflows"]
        return is_same and bool(first.remote or first.agent in handlers)

    def _diverge(self, task: str, step: str, what: str, was: Any = None, now: Any = None) -> None:
        position = self._reached.get(task) or self._reached.get(task.rpartition("/")[0], 0)
        self._found.append((position + 0.5, Divergence(task, step, what, was, now)))

    def _leave(self, task: Task, step: str, what: str) -> None:
        """It comes after all that the task has done, some of which has not been committed and heard yet."""
        own = self.whole.get(task.id, {})
        position = max((own[key].id for key in task.mailbox.records if key in own), default=EVERYTHING - 1)
        self._found.append((position + 0.6, Divergence(task.id, step, what)))

    async def _run_out(self, task: Task, key: str, doing: str) -> NoReturn:
        """The record has no more. Either the task ended here for a cause from outside, or the replay has diverged."""
        own, attempt = self.past[task.id], key.partition(".")[0]
        error = error_in(own.get(f"{attempt}.ended") or own.get("failed"))
        doubts = [r.read(Review) for r in own.values() if r.kind == "review" and f"decision:{r.key[7:]}" not in own]
        if doubts and doubts[-1].kind == "in_doubt":
            await _rest(task)
        if error and error.code == "cancelled":
            await self.end(task)
            await task.mailbox.commit()
        if error and error.code in (*_OUTSIDE, "cancelled"):
            task.step = error.step
            raise (Stopped if error.code in ("cancelled", "quarantined") else Failure)(error.code, error.message)
        self._leave(task, f"step {key}", f"{doing}, which the record does not have")
        raise Stopped("diverged", "the replay has left the record")


async def _rest(task: Task) -> None:
    """The recorded run came to rest here, until it was stopped or for good."""
    with suppress(Stopped):
        while True:
            await task.suspend()


def _fields(record: Record) -> dict[str, Any]:
    value = record.value
    derived = {
        "failed checks": [check["check"] for check in value.get("checks", ()) if not check["ok"]],
        "error code": record.kind == "report" and value.get("error", {}).get("code"),
    }
    return {name: derived[name] if name in derived else value.get(name) for name in _COMPARED[record.kind]}


def _outcome(result: Result) -> dict[str, Any]:
    found = {name: getattr(result, name) for name in ("status", "output", "basis", "usage")}
    return dict(msgspec.to_builtins(found | {"error": result.error and (result.error.code, result.error.message)}))


def _step(record: Record) -> str:
    named = {"task": "its start", "prompt": "its prompt", "report": "its report", "verdict": "its checks"}
    return named.get(record.kind) or f"its call of {record.value['tool']} ({record.key})"
