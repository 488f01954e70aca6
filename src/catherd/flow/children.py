"""Giving out tasks, and collecting their reports."""

from collections.abc import Iterable, Mapping
from typing import Any

from catherd.bus.journal import Record
from catherd.bus.post import Post
from catherd.flow.registry import route
from catherd.harness.budget import charge
from catherd.harness.messages import REPORT, Error, Report, Stop, TaskMessage
from catherd.harness.task import Task
from catherd.spec.contract import Contract
from catherd.spec.errors import InputError
from catherd.spec.guards import guarded
from catherd.spec.limits import SIZE
from catherd.spec.values import plain

SENT, UNDO = "sent:", "undo:"


def valid_input(contract: Contract, value: Any, env: Mapping[str, str]) -> Any:
    try:
        value = guarded(contract.guards, "input", plain(value, contract.limits.size or SIZE), env)
    except ValueError as error:
        raise InputError([f"input: {error}"]) from None
    if problems := contract.input.problems(value, "input"):
        raise InputError(problems)
    return contract.input.defaults | value if contract.input.defaults and isinstance(value, dict) else value


class Children:
    """The tasks under one task. A child's id is its parent's, a slash, and its own name."""

    def __init__(self, task: Task) -> None:
        self._task, self._read = task, 0
        self.open: dict[str, float] = {}  # each with the parent's clock when it was sent

    def id(self, name: str) -> str:
        return f"{self._task.id}/{name}" if self._task.id else name

    def was_sent(self, name: str) -> bool:
        return SENT + name in self._task.mailbox.records

    def send(
        self,
        name: str,
        contract: str,
        agent: str | None,
        value: Any,
        *,
        tainted: Iterable[str] | None = None,
        is_valid: bool = False,
        **fields: Any,
    ) -> None:
        """Start a task, once, with any other `fields` of its message. Raises InputError.

        It inherits this task's rights and limits, except that no limit stops an undo. With no agent, it is routed.
        """
        task, above = self._task, self._task.message
        if not self.was_sent(name):
            task.guard()
            declared, handler = task.run.definition.resolve(contract, agent)
            fields = {
                "tentative": above.tentative,
                "tools": above.tools,
                "sources": above.sources,
                "ceilings": above.ceilings,
                "forbidden": above.forbidden,
                "ancestry": above.ancestry,
            } | fields
            value = value if is_valid else valid_input(declared, value, task.run.env)
            message = TaskMessage(
                contract=contract, version=declared.version, agent=handler.name, input=value, **fields
            )
            message.tainted = sorted(task.tainted if tainted is None else tainted)
            if not task.undoing:
                message.accounts, message.deadline, message.wait = task.accounts, task.deadline, task.wait_limit
                message.seconds = None if task.time_limit is None else task.time_limit - task.clock
            is_routed = not agent and contract in task.run.definition.contracts and not declared.arbitration
            task.mailbox.write(SENT + name, "sent", None, lambda post: self._open(post, name, message, is_routed))
        self.open[name] = task.clock

    async def next(self, *, firm: bool = False) -> tuple[str, Report]:
        """The next report, in the journal's order, which is the same on every replay."""
        mail = self._task.mailbox.mail
        while True:
            while self._read < len(mail):
                record, self._read = mail[self._read], self._read + 1
                if record.kind == "report" and (name := record.key.removeprefix(REPORT)) in self.open:
                    return name, self.receive(name, record)
            await self._task.suspend(firm=firm)

    def receive(self, name: str, record: Record) -> Report:
        task, report = self._task, record.read(Report)
        if name in self.open:
            # Work is timed along the longest chain of steps, so waiting for a person never counts.
            task.catch_up(self.open.pop(name) + report.seconds)
        if name not in task.heard:
            task.heard.add(name)
            task.usage += report.usage
            task.tainted.update(report.tainted)
        return report

    async def end(self, reason: Stop) -> list[tuple[str, Report]]:
        """Stop all that is below, and give the reports that had not been heard. No child outlives its parent."""
        task, self._read = self._task, 0
        # After a crash, more may have been sent than the replay has come to.
        names = [key.removeprefix(SENT) for key in task.mailbox.records if key.startswith(SENT)]
        self.open = {name: task.clock for name in names if not name.startswith(UNDO) and name not in task.heard}
        if self.open and "stopped" not in task.mailbox.records:
            task.mailbox.write("stopped", "stopped", reason, lambda post: stop(post, task.id, reason, skip=task.id))
        return [await self.next(firm=True) for _ in range(len(self.open))]

    def _open(self, post: Post, name: str, message: TaskMessage, is_routed: bool) -> None:
        task = self._task
        if refusal := task.reason_to_end() or charge(post.tx, message.accounts, {"tasks": 1}):
            error = Error(code=refusal.code, message=refusal.message, task=self.id(name), step="its start")
            return post.send(
                task.id, REPORT + name, "report", Report(status="failed", agent=message.agent, error=error)
            )
        if is_routed:
            route(post, task.run.definition, message)
        return post.open(self.id(name), message.agent, "task", message)


def stop(post: Post, top: str, reason: Stop, *, skip: str | None = None) -> None:
    """In one transaction, so that from now on no task below starts an effect, and no approval of theirs counts."""
    stopped = post.broadcast(top, "stop", "stop", reason, skip=skip)
    void = "UPDATE reviews SET status = 'void' WHERE run = ? AND task = ? AND status = 'open' AND kind <> 'in_doubt'"
    post.tx.execute_many(void, [(post.run, task) for task in stopped])
