"""Untrusted content taints a task, and a tainted task has no effect that its contract or a person has not allowed."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from catherd.harness.reviews import decision, raise_review
from catherd.harness.task import Task
from catherd.spec.agent import Agent
from catherd.spec.contract import Contract
from catherd.spec.errors import Failure
from catherd.spec.values import brief


def warning(origins: Iterable[str]) -> str:
    return f" The task has seen untrusted content, from {brief(', '.join(sorted(origins)), 300)}."


async def clear_body(task: Task, agent: Agent, contract: Contract) -> None:
    """A Python agent's body is an effect too, which tainted input must not steer unseen."""
    origins = {*task.message.tainted, *[f"the input of {contract.name}"] * contract.untrusted_input}
    if not origins or any(fnmatchcase(agent.name, pattern) for pattern in contract.when_tainted):
        return
    question = f"May {agent.name} act on {brief(task.message.input, 2000)}?{warning(origins)}"
    # No argument can be edited: the input has been validated and journaled as it is.
    fixed = {"args": {}, "schema": {"type": "object", "maxProperties": 0}}
    made = await decision(
        task, raise_review(task, f"taint:{task.id}:{agent.name}", "approval", question, None, **fixed)
    )
    if not made.yes:
        raise Failure("declined", f"it was not approved: {made.reason or 'no reason was given'}")
