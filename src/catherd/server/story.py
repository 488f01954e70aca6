"""One page of a run's tasks, in the order of their tree, and placed on a timeline."""

import time
from collections.abc import Sequence

from catherd.bus.journal import Record
from catherd.flow.runs import Summary
from catherd.insight.trace import TaskTrace, Trace
from catherd.spec.definition import Definition

PAGE = 40
MAX_EVENTS = 300


class Story:
    def __init__(self, records: Sequence[Record], definition: Definition, run: Summary, page: int) -> None:
        trace, self._definition = Trace(records), definition
        self._all, self.position, self.page = trace.tasks, trace.position, page
        tasks = trace.in_order()
        self.root, self.count, self.more = trace.tasks[""], len(tasks), len(tasks) > (page + 1) * PAGE
        self.tasks = tasks[page * PAGE : (page + 1) * PAGE]
        self.began, self.ended = run.created, run.finished or time.time()
        self.links = {r.kind: r.value for r in records if r.kind in ("revision", "revised")}
        self.reused = {r.task for r in records if r.kind == "given"}
        self.alerts = [r.value for r in records if r.kind == "alert"]
        self.deliveries = list({r.task: r.value for r in records if r.kind == "delivery"}.values())
        self.max_events = MAX_EVENTS

    def bar(self, task: TaskTrace) -> tuple[float, float]:
        """Where it starts and how wide it is, in per cent."""
        whole = max(self.ended - self.began, 1e-6)
        start = min((task.began - self.began) / whole * 100, 99)
        return round(start, 2), round(max(((task.ended or self.ended) - task.began) / whole * 100, 1), 2)

    def is_step(self, task: TaskTrace) -> bool:
        parent = self._all.get(task.id.rpartition("/")[0])
        return parent is not None and parent.agent in self._definition.workflows and "undo:" not in task.id
