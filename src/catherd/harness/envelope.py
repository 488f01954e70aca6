"""The one envelope. The journal stores only what a record's place does not already say; this is all of it."""

from catherd.harness.messages import Hop, Message
from catherd.harness.task import Task
from catherd.spec.values import digest


def traceparent(run_id: str, task_id: str) -> str:
    """W3C trace context. It follows from the ids, so it is the same in every process and after any pause."""
    return f"00-{digest(run_id)}-{digest(run_id, task_id)[:16]}-01"


def sealed(task: Task, message: Message) -> Message:
    """Fill in what a message owes to the task that sends it."""
    message.sender, message.parent, message.deadline = task.agent, task.id, task.deadline
    message.run, message.session = task.run.id, task.run.request.session
    message.trace = traceparent(task.run.id, task.id)
    message.tainted = sorted(task.tainted)
    return message


def ancestry(task: Task) -> list[Hop]:
    """The events and delegations that led to a task, and the task itself."""
    own, before = task.message, task.message.ancestry
    if before and before[-1].task == task.id:
        return [
            *before[:-1],
            Hop(task=task.id, contract=own.contract, mark=before[-1].mark, agent=task.agent, via=before[-1].via),
        ]
    return [*before, Hop(task=task.id, contract=own.contract, mark=digest(own.input), agent=task.agent)]


def hops(path: list[Hop]) -> int:
    return sum(1 for hop in path if hop.via)


def shown(path: list[Hop]) -> str:
    return " ".join(f"→ ({hop.via.strip('()')}) → {hop.contract}" if hop.via else hop.contract for hop in path)
