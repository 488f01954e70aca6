"""Starts a step on the items of a list while the task above it is still writing that list.

Such a task is tentative. It stands in for the real one only if the verified list gives that the very same input.
"""

from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from catherd.flow.children import Children, stop
from catherd.harness.listening import Item
from catherd.harness.messages import REPORT, Report, Stop
from catherd.harness.task import Task
from catherd.spec.errors import InputError
from catherd.spec.expression import ExpressionError, fill
from catherd.spec.lint_models import streamed_list
from catherd.spec.paths import values_at
from catherd.spec.values import digest
from catherd.spec.workflow import Workflow

_DISCARDED = Stop(code="cancelled", message="discarded, because the verified list does not have its item")


@dataclass
class Early:
    step: str
    item: Item
    input: str  # its digest
    report: Report | None = None
    stands_for: str | None = None


class EarlyChildren(Children):
    """An early task is called `step[+n]`. To the workflow, one that is taken up is the task that it asked for."""

    def __init__(self, task: Task, workflow: Workflow, variables: Mapping[str, Any]) -> None:
        super().__init__(task)
        self._workflow, self._variables = workflow, variables
        self._lists = {name: found for name, step in workflow.steps.items() if (found := streamed_list(step))}
        self._waiting: dict[str, deque[Item]] = defaultdict(deque)
        self._running: dict[str, dict[str, float]] = defaultdict(dict)  # by step, each with the clock when it was sent
        self._early: dict[str, Early] = {}
        self._free: dict[tuple[str, str], deque[str]] = defaultdict(deque)  # by step and input
        self._ready: deque[Early] = deque()
        self._is_over = False

    def send(self, name: str, contract: str, agent: str | None, value: Any, **fields: Any) -> None:
        step = name.partition("[")[0]
        if step in self._lists and not self.was_sent(name) and (free := self._free[step, digest(value)]):
            early = self._early[free.popleft()]
            early.stands_for, self.open[name] = name, self._task.clock
            self._ready += [early] * (early.report is not None)
        else:
            paths = sorted({tuple(path) for above, path in self._lists.values() if above == name})
            super().send(name, contract, agent, value, lists=[list(path) for path in paths], **fields)

    async def next(self, *, firm: bool = False) -> tuple[str, Report]:
        """Items and reports are taken in the journal's order, so a replay starts the same tasks."""
        if self._is_over:
            return await super().next(firm=firm)
        mail = self._task.mailbox.mail
        while not self._ready:
            if self._read == len(mail):
                await self._task.suspend(firm=firm)
                continue
            record, self._read = mail[self._read], self._read + 1
            name = record.key.removeprefix(REPORT)
            if record.kind == "item":
                self._arrived(record.read(Item))
            elif record.kind == "report" and (early := self._early.get(name)):
                self.open[name] = self._running[early.step].pop(name)
                early.report = self.receive(name, record)
                self._ready += [early] * (early.stands_for is not None)
                self._start(early.step)
            elif record.kind == "report" and name in self.open:
                self._sift(name, report := self.receive(name, record))
                return name, report
        early = self._ready.popleft()
        del self.open[name := str(early.stands_for)]
        return name, early.report  # type: ignore[return-value]

    async def end(self, reason: Stop) -> list[tuple[str, Report]]:
        self._is_over = True
        return await super().end(reason)

    def _arrived(self, item: Item) -> None:
        for step in (step for step, found in self._lists.items() if found == (item.child, item.path)):
            self._waiting[step].append(item)
            self._start(step)

    def _sift(self, above: str, report: Report) -> None:
        """A task has ended: discard what was started on items that its output does not have."""
        for step, path in ((step, path) for step, (name, path) in self._lists.items() if name == above):
            self._waiting[step].clear()
            final = {digest(item) for _, item in values_at(report.output, [*path, "[]"])}
            for name, early in self._early.items():
                if early.step == step and digest(early.item.value) not in final:
                    self._discard(name)

    def _start(self, name: str) -> None:
        step, waiting, running = self._workflow.steps[name], self._waiting[name], self._running[name]
        others = [self._variables["steps"].get(each) for each in step.waits_for - {self._lists[name][0]}]
        if any(other is None or other["status"] == "skipped" for other in others):
            return
        while waiting and len(running) < (step.parallel or self._workflow.parallel):
            item, child = waiting.popleft(), f"{name}[+{len(self._early)}]"
            with suppress(ExpressionError, InputError):  # the real task will say what is wrong, if it still is
                scope = {**self._variables, "item": item.value, "index": item.index}
                value = item.value if step.input is None else fill(step.input, scope)
                tainted = {*self._task.tainted, *item.tainted}
                super().send(child, step.contract, step.agent, value, tentative=True, tainted=tainted)
                running[child], self._early[child] = self.open.pop(child), Early(name, item, digest(value))
                self._free[name, digest(value)].append(child)

    def _discard(self, name: str) -> None:
        early, mailbox, child = self._early[name], self._task.mailbox, self.id(name)
        with suppress(ValueError):
            self._free[early.step, early.input].remove(name)
        if (key := f"discarded:{name}") not in mailbox.records:
            mailbox.write(key, "discarded", {"task": child}, lambda post: stop(post, child, _DISCARDED))
