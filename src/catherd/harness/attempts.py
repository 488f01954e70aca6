"""The one policy for attempts: retries with back-off, then the fallback agent, under a circuit breaker."""

import time

from catherd.harness.budget import Budget
from catherd.harness.code import run_code
from catherd.harness.gate import Gate
from catherd.harness.loop import Loop
from catherd.harness.messages import Call, Error, Replied, Usage, Value, Verdict
from catherd.harness.task import Stopped, Task
from catherd.spec.agent import Agent
from catherd.spec.contract import Contract
from catherd.spec.errors import Failure
from catherd.spec.limits import TASK_DEFAULTS

MAX_BACKOFF = 300.0
# Trying the same agent again would end in the same way.
FINAL = (
    "budget",
    "time_limit",
    "deadline",
    "declined",
    "missing_information",
    "bad_source",
    "bad_expression",
    "diverged",
    "circuit_open",
)
# These say that the agent is unwell, and not that the task was hard.
UNWELL = ("model_error", "agent_error")


class Attempt(Value):
    agent: str
    allowed: bool = True  # by its circuit breaker


class Ended(Value):
    """How an attempt failed, and when the next may start."""

    error: Error
    clock: float
    again_at: float


async def attempts(task: Task, contract: Contract, first: Agent) -> Verdict:
    recovery, agents = contract.recovery, task.run.definition.agents
    queue = [first] * (1 + recovery.retries) + ([agents[recovery.fallback]] if recovery.fallback else [])
    budget, number = Budget(task), 0
    while True:
        agent, number = queue.pop(0), number + 1
        task.agent, key = agent.name, f"{number}.ended"
        budget.caps = _caps(agent, contract)
        gate = Gate(task, agent, contract, budget)
        if ended := task.mailbox.get(key, Ended):
            _recount(gate, f"{number}.")
            task.catch_up(ended.clock)
        else:
            try:
                return await _attempt(gate, str(number))
            except Stopped:
                raise
            except Failure as failure:
                pause = min(recovery.backoff * 2 ** (number - 1), MAX_BACKOFF)
                error = Error(code=failure.code, message=failure.message, task=task.id, step=task.step)
                task.mailbox.write(
                    key, "attempt_failed", ended := Ended(error=error, clock=task.clock, again_at=time.time() + pause)
                )
        task.step = ended.error.step
        queue = [other for other in queue if other is not agent] if ended.error.code in FINAL else queue
        if not queue or ended.error.code in ("time_limit", "deadline", "diverged"):
            raise Failure(ended.error.code, ended.error.message)
        while (
            queue[0] is agent and f"{number + 1}.attempt" not in task.mailbox.records and time.time() < ended.again_at
        ):
            await task.suspend(ended.again_at, busy=True)
        # What an earlier attempt saw is not the next one's evidence. Its effects stay in the ledger.
        task.calls = {}


async def _attempt(gate: Gate, number: str) -> Verdict:
    task, agent, breakers = gate.task, gate.agent, gate.task.run.breakers
    if (attempt := task.mailbox.get(f"{number}.attempt", Attempt)) is None:
        task.guard()
        task.mailbox.write(
            f"{number}.attempt", "attempt", attempt := Attempt(agent=agent.name, allowed=breakers.allows(agent.name))
        )
    if not attempt.allowed:
        raise Failure("circuit_open", f"agent '{agent.name}' has failed many times in a row, and is resting")
    try:
        verdict = await (run_code(gate, number) if agent.body else Loop(gate, task.run.model(agent), number).run())
    except Failure as failure:
        if failure.code in UNWELL:
            breakers.record(agent.name, ok=False)
        raise
    breakers.record(agent.name, ok=True)
    return verdict


def _caps(agent: Agent, contract: Contract) -> dict[str, float]:
    own, other = agent.limits.caps, contract.limits.caps
    return {**TASK_DEFAULTS, **own, **other} | {name: min(own[name], other[name]) for name in own.keys() & other.keys()}


def _recount(gate: Gate, prefix: str) -> None:
    """Charge a failed attempt from its records, since its failure may not come again on a replay."""
    for record in gate.task.mailbox.mail:
        if record.key.startswith(prefix) and record.kind == "call":
            gate.recall(record.key, record.read(Call))
        elif record.key.startswith(prefix) and record.kind == "reply":
            gate.budget.count(Usage.of(record.read(Replied).reply))
