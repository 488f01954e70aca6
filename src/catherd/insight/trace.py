"""A run as a tree of tasks, read from its journal."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import msgspec

from catherd.bus.journal import Record, reporter
from catherd.harness.messages import Report, TaskMessage
from catherd.harness.task import State

SHOWN = ("prompt", "reply", "call", "verdict", "attempt_failed", "review", "decision", "effect", "event", "override")


class Event(msgspec.Struct):
    key: str
    kind: str
    at: float
    value: Any


class TaskTrace(msgspec.Struct):
    id: str
    contract: str
    agent: str
    input: Any
    began: float
    state: State = "ready"
    ended: float | None = None
    report: Report | None = None
    events: list[Event] = []


class Trace:
    """Grows as records are added. The run's own steps, such as undoing, belong to the task with the empty id."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.tasks: dict[str, TaskTrace] = {}
        self.position = 0
        self._asking: dict[str, int] = {}
        for record in records:
            self.add(record)

    def in_order(self) -> list[TaskTrace]:
        """The tasks as a tree reads: each is followed by those below it."""
        order = {name: at for at, name in enumerate(self.tasks)}
        return sorted(
            (task for task in self.tasks.values() if task.id),
            key=lambda task: [order.get(top, 0) for top in accumulate(task.id.split("/"), "{}/{}".format)],
        )

    def add(self, record: Record) -> None:
        self.position = record.id
        if record.kind == "run":
            request = record.value
            self.tasks[""] = TaskTrace("", request["name"], "", request["input"], record.at, "working")
        elif record.kind == "task":
            message = record.read(TaskMessage)
            self.tasks[record.task] = TaskTrace(record.task, message.contract, message.agent, message.input, record.at)
        elif record.kind == "report":
            if child := self.tasks.get(reporter(record)):
                child.report, child.ended = record.read(Report), record.at
                child.state, child.agent = "failed" if child.report.error else "closed", child.report.agent
        elif (task := self.tasks.get(record.task)) and not task.report:
            asking = self._asking.get(task.id, 0) + {"review": 1, "decision": -1}.get(record.kind, 0)
            self._asking[task.id], task.state = asking, "waiting" if asking else "working"
            if record.kind in SHOWN:
                task.events.append(Event(record.key, record.kind, record.at, record.value))
