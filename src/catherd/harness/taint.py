"""Untrusted content taints a task, and a tainted task has no effect that its contract or a person has not allowed."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from catherd.harness.reviews import decision, raise_review, was_raised
from catherd.harness.task import Task
from catherd.spec.agent import Agent
from catherd.spec.contract import Contract
from catherd.spec.errors import Failure
from catherd.spec.values import brief


def warning(origins: Iterable[str]) -> str:
    return f" The task has seen untrusted content, from {brief(', '.join(sorted(origins)), 300)}."


async def clear_body(task: Task, agent: Agent, contract: Contract) -> None:
    """A Python agent's body is an effect too, which tainted input must not steer unseen."""
    origins = _of_input(task, contract)
    if not origins or any(fnmatchcase(agent.name, pattern) for pattern in contract.when_tainted):
        return
    question = f"May {agent.name} act on {brief(task.message.input, 2000)}?{warning(origins)}"
    # No argument can be edited: the input has been validated and journaled as it is.
    fixed = {"args": {}, "schema": {"type": "object", "maxProperties": 0}}
    made = await decision(task, raise_review(task, _subject(task, agent), "approval", question, None, **fixed))
    if not made.yes:
        raise Failure("declined", f"it was not approved: {made.reason or 'no reason was given'}")


def cleared(task: Task, agent: Agent, contract: Contract) -> set[str]:
    """What a person knew of when they let a body run. It cannot wait, so their yes holds for its calls."""
    return _of_input(task, contract) if was_raised(task, _subject(task, agent)) else set()


def _of_input(task: Task, contract: Contract) -> set[str]:
    return {*task.message.tainted, *[f"the input of {contract.name}"] * contract.untrusted_input}


def _subject(task: Task, agent: Agent) -> str:
    return f"taint:{task.id}:{agent.name}"
