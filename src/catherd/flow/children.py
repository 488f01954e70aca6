"""Giving out tasks, and collecting their reports."""

from collections.abc import Iterable
from typing import Any

from catherd.bus.post import Post
from catherd.harness.budget import charge
from catherd.harness.messages import Error, Report, Stop, TaskMessage
from catherd.harness.task import Task
from catherd.spec.contract import Contract
from catherd.spec.errors import InputError
from catherd.spec.guards import guarded
from catherd.spec.limits import SIZE
from catherd.spec.values import plain

REPORT, SENT, UNDO = "report:", "sent:", "undo:"


def valid_input(contract: Contract, value: Any) -> Any:
    try:
        value = guarded(contract.guards, "input", plain(value, contract.limits.size or SIZE))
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
        self._ended: set[str] = set()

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
        optional: bool = False,
        tainted: Iterable[str] | None = None,
    ) -> None:
        """Start a task, once. Raises InputError. While undoing, a task is bound by no limit but its own."""
        task = self._task
        if not self.was_sent(name):
            task.guard()
            declared, handler = task.run.definition.resolve(contract, agent)
            message = TaskMessage(
                contract=contract, version=declared.version, agent=handler.name, input=valid_input(declared, value)
            )
            message.optional, message.tentative = optional, task.message.tentative
            message.tools, message.sources = task.message.tools, task.message.sources
            if not task.undoing:
                message.tainted = sorted(task.tainted if tainted is None else tainted)
                message.accounts, message.deadline, message.wait = task.accounts, task.deadline, task.wait_limit
                message.seconds = None if task.time_limit is None else task.time_limit - task.clock
            task.mailbox.write(SENT + name, "sent", None, lambda post: self._open(post, name, message))
        self.open[name] = task.clock

    async def next(self, *, firm: bool = False) -> tuple[str, Report]:
        """The next report, in the journal's order, which is the same on every replay."""
        task, mail = self._task, self._task.mailbox.mail
        while True:
            while self._read < len(mail):
                record, self._read = mail[self._read], self._read + 1
                if record.kind == "report" and (name := record.key.removeprefix(REPORT)) in self.open:
                    report = record.read(Report)
                    # Work is timed along the longest chain of steps, so waiting for a person never counts.
                    task.catch_up(self.open.pop(name) + report.seconds)
                    task.usage += report.usage
                    task.tainted.update(report.tainted)
                    self._ended.add(name)
                    return name, report
            await task.suspend(firm=firm)

    def stop(self, reason: Stop) -> None:
        """Tell all that is below to end. Their reports still come."""
        task = self._task
        # After a crash, more may have been sent than the replay has come to.
        self._read = 0
        for key in task.mailbox.records:
            name = key.removeprefix(SENT)
            if key.startswith(SENT) and not name.startswith(UNDO) and name not in self._ended:
                self.open.setdefault(name, task.clock)
        if self.open and "stopped" not in task.mailbox.records:
            task.mailbox.write("stopped", "stopped", reason, lambda post: stop(post, task.id, reason, skip=task.id))

    def _open(self, post: Post, name: str, message: TaskMessage) -> None:
        task = self._task
        refusal = task.reason_to_end() or charge(post.tx, message.accounts, {"tasks": 1})
        if refusal:
            error = Error(code=refusal.code, message=refusal.message, task=self.id(name), step="its start")
            post.send(task.id, REPORT + name, "report", Report(status="failed", agent=message.agent, error=error))
        else:
            post.open(self.id(name), message.agent, "task", message)


def stop(post: Post, top: str, reason: Stop, *, skip: str | None = None) -> None:
    """In one transaction, so that from now on no task below starts an effect, and no approval of theirs counts."""
    stopped = post.broadcast(top, "stop", "stop", reason, skip=skip)
    void = "UPDATE reviews SET status = 'void' WHERE run = ? AND task = ? AND status = 'open' AND kind <> 'in_doubt'"
    post.tx.execute_many(void, [(post.run, task) for task in stopped])
