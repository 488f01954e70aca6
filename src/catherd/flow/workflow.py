"""Runs a workflow's steps. Its state follows from the reports in its journal, and from nothing else."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from catherd.flow.children import Children
from catherd.flow.early import EarlyChildren
from catherd.harness import ledger
from catherd.harness.messages import Basis, Error, Report, Stop, weakest
from catherd.harness.task import Passed, Task
from catherd.spec.errors import Failure, InputError
from catherd.spec.expression import ExpressionError, expression, fill
from catherd.spec.limits import SIZE
from catherd.spec.roles import WAIT
from catherd.spec.values import as_text, digest, plain
from catherd.spec.workflow import STEP, Step, Workflow

MAX_ITEMS = 100_000


@dataclass
class Progress:
    """A step that has begun."""

    step: Step
    items: list[Any]
    outputs: list[Any]
    waiting: deque[int]
    tainted: set[str]
    running: int = 0
    reports: list[Report] = field(default_factory=list)


class Flow:
    def __init__(self, task: Task, workflow: Workflow) -> None:
        self.task, self.workflow = task, workflow
        self.basis: Basis = "verified"
        self.ended: dict[str, dict[str, Any]] = {}
        self.begun: dict[str, Progress] = {}
        self.variables = {"input": task.message.input, "steps": self.ended}
        is_streamed = any(step.stream for step in workflow.steps.values())
        self.children = EarlyChildren(task, workflow, self.variables) if is_streamed else Children(task)
        self._unbegun = dict(workflow.steps)
        self._taints = {name: set(task.tainted) for name in workflow.steps}

    async def run(self) -> Any:
        try:
            self._begin_ready()
            while self._send_waiting():
                self._receive(*await self.children.next())
        except Failure as failure:
            reason = Stop(code="cancelled", message=f"stopped, because {self.task.id} failed: {failure.code}")
            for name, report in await self.children.end(reason):
                if report.status == "succeeded":
                    self._enter_compensation(name, report)
            raise
        with self._evaluating("the workflow's output"):
            return self._output()

    def _begin_ready(self) -> None:
        while ready := [name for name, step in self._unbegun.items() if step.waits_for <= self.ended.keys()]:
            for name in ready:
                with self._evaluating(f"step {name}"):
                    self._begin(name, self._unbegun.pop(name))

    def _begin(self, name: str, step: Step) -> None:
        # A step is tainted only by the steps that it derives from.
        self._taints[name].update(
            *(self._taints[other] for other in (self.ended if step.reads_all else step.waits_for))
        )
        # What follows a skipped step is skipped too, unless it has a condition of its own.
        follows_skip = any(self.ended[other]["status"] == "skipped" for other in step.waits_for)
        if not (expression(step.when, STEP).holds(self.variables) if step.when else not follows_skip):
            self.ended[name] = {"status": "skipped", "output": None, "summary": "", "error": None}
            return
        items = expression(step.for_each, STEP).evaluate(self.variables) if step.for_each else [None]
        if not isinstance(items, list) or len(items) > MAX_ITEMS:
            raise ExpressionError(f"`for_each` must give a list, of {MAX_ITEMS:,} items at most")
        self.begun[name] = Progress(step, items, [None] * len(items), deque(range(len(items))), set(self._taints[name]))
        self._end_if_done(name)

    def _send_waiting(self) -> bool:
        """Fill the free places, and say whether any task is out."""
        for name, progress in self.begun.items():
            step = progress.step
            width = max(self.workflow.parallel, step.parallel or 0)
            while progress.waiting and len(self.children.open) < width and progress.running < (step.parallel or width):
                index = progress.waiting.popleft()
                child = f"{name}[{index}]" if step.for_each else name
                with self._evaluating(f"step {child}"):
                    value = None if self.children.was_sent(child) else self._input(step, progress.items[index], index)
                    self.children.send(
                        child,
                        step.contract or WAIT,
                        step.agent,
                        value,
                        optional=step.optional,
                        tainted=progress.tainted,
                    )
                progress.running += 1
        return bool(self.children.open)

    def _scope(self, step: Step, item: Any, index: int) -> dict[str, Any]:
        return self.variables | {"item": item, "index": index} if step.for_each else self.variables

    def _input(self, step: Step, item: Any, index: int) -> Any:
        if wait := step.wait:
            key = fill(wait.key, self._scope(step, item, index))
            about = {"topic": wait.topic, "timeout": wait.timeout, "users": list(wait.users)}
            return about | {"key": None if key is None else as_text(key)}
        if step.input is None:
            return item if step.for_each else {}
        return fill(step.input, self._scope(step, item, index))

    def _receive(self, child: str, report: Report) -> None:
        name, index = _parts(child)
        progress = self.begun[name]
        self._taints[name].update(report.tainted)
        if report.error and not progress.step.optional:
            raise Passed(report.error)
        self.basis = weakest([self.basis, report.basis or "degraded"])
        if not report.error:
            self._enter_compensation(child, report)
        progress.outputs[index], progress.running = report.output, progress.running - 1
        progress.reports = progress.reports if progress.reports and progress.reports[0].error else [report]
        if self._end_if_done(name):
            self._begin_ready()

    def _end_if_done(self, name: str) -> bool:
        progress = self.begun[name]
        if progress.waiting or progress.running:
            return False
        error: Error | None = progress.reports[0].error if progress.reports else None
        self.ended[name] = {
            "status": "failed" if error else "succeeded",
            "output": progress.outputs if progress.step.for_each else progress.outputs[0],
            "summary": "" if progress.step.for_each else progress.reports[0].summary,
            "error": error and {"code": error.code, "message": error.message},
        }
        return True

    def _enter_compensation(self, child: str, report: Report) -> None:
        """A finished step with an `undo` is an effect, and takes its place in the ledger."""
        name, index = _parts(child)
        task, step, key = self.task, self.workflow.steps[name], f"compensation:{child}"
        if step.undo is None or report.undone or key in task.mailbox.records:
            return
        child_id = self.children.id(child)
        entry = ledger.Entry(
            key=digest("step", child_id), kind="step", name=step.undo.contract, args=None, task=child_id, step=child_id
        )
        entry.tainted = sorted({*self._taints[name], *report.tainted})
        try:
            item = self.begun[name].items[index] if name in self.begun else None
            entry.args = plain(fill(step.undo.input, self._scope(step, item, index) | {"output": report.output}), SIZE)
        except ValueError as error:
            entry.error = str(error)  # it matters only if the step comes to be undone, and then a person is asked
        task.mailbox.write(key, "compensation", None, lambda post: ledger.move(post, task.id, entry, "done"))

    def _output(self) -> Any:
        if self.workflow.output is not None:
            return fill(self.workflow.output, self.variables)
        needed = {name for step in self.workflow.steps.values() for name in step.waits_for}
        last = {name: self.ended[name]["output"] for name in self.workflow.steps if name not in needed}
        return next(iter(last.values())) if len(last) == 1 else last

    @contextmanager
    def _evaluating(self, step: str) -> Iterator[None]:
        self.task.step = step
        try:
            yield
        except ExpressionError as error:
            raise Failure("bad_expression", f"{step}: {error}") from None
        except InputError as error:
            raise Failure("invalid_input", f"{step}: {error}") from None


def _parts(child: str) -> tuple[str, int]:
    name, _, index = child.partition("[")
    return name, int(index[:-1] or 0)
