"""The one policy for attempts: up a cascade, then retries, then the fallback agent, under a circuit breaker."""

import time
from dataclasses import dataclass
from itertools import count

from catherd.harness.budget import Budget
from catherd.harness.code import run_code
from catherd.harness.gate import Gate
from catherd.harness.loop import Loop
from catherd.harness.messages import Call, Error, Replied, Usage, Value, Verdict
from catherd.harness.routing import route
from catherd.harness.task import Stopped, Task
from catherd.models.base import Model
from catherd.spec.agent import Agent
from catherd.spec.contract import Contract
from catherd.spec.errors import Failure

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
    model: str | None = None  # where a cascade or a rule chose it
    allowed: bool = True  # by its circuit breaker


class Ended(Value):
    """How an attempt failed, and when the next may start."""

    error: Error
    clock: float
    again_at: float


@dataclass(frozen=True)
class Try:
    """An attempt that may come. A `cheap` one has a better model after it."""

    agent: Agent
    model: Model | None = None
    name: str | None = None
    cheap: bool = False


async def attempts(task: Task, contract: Contract, first: Agent) -> Verdict:
    budget = Budget(task)
    if contract.cache is None:
        return await _attempts(task, contract, first, budget)
    from catherd.harness.caching import cached

    return await cached(Gate(task, first, contract, budget), lambda: _attempts(task, contract, first, budget))


async def _attempts(task: Task, contract: Contract, first: Agent, budget: Budget) -> Verdict:
    recovery, queue, waits = contract.recovery, list[Try](), 0
    agents = [first, *([task.run.definition.agents[recovery.fallback]] if recovery.fallback else [])]
    for number in count(1):
        agent = queue[0].agent if queue else agents.pop(0)
        task.agent, key = agent.name, f"{number}.ended"
        budget.assign(agent, contract)
        gate = Gate(task, agent, contract, budget)
        queue = queue or await _tries(gate, f"{number}.route", recovery.retries if number == 1 else 0)
        this = queue.pop(0)
        if ended := task.mailbox.get(key, Ended):
            _recount(gate, f"{number}.")
            task.catch_up(ended.clock)
        else:
            try:
                return await _attempt(gate, this, str(number))
            except Stopped:
                raise
            except Failure as failure:
                pause = min(recovery.backoff * 2**waits, MAX_BACKOFF)
                error = Error(code=failure.code, message=failure.message, task=task.id, step=task.step)
                task.mailbox.write(
                    key, "attempt_failed", ended := Ended(error=error, clock=task.clock, again_at=time.time() + pause)
                )
        task.step, waits = ended.error.step, waits + (not this.cheap)
        queue = [] if ended.error.code in FINAL and not this.cheap else queue
        if not (queue or agents) or ended.error.code in ("time_limit", "deadline", "diverged"):
            raise Failure(ended.error.code, ended.error.message)
        is_retry = bool(queue) and not this.cheap and not task.run.stand_in
        while is_retry and f"{number + 1}.attempt" not in task.mailbox.records and time.time() < ended.again_at:
            await task.suspend(ended.again_at, busy=True)
        # What an earlier attempt saw is not the next one's evidence. Its effects stay in the ledger.
        task.calls = {}
    raise AssertionError("unreachable")


async def _tries(gate: Gate, key: str, retries: int) -> list[Try]:
    """One agent's attempts: each cheaper model of a cascade once, then the last with its retries."""
    if gate.agent.body:
        return [Try(gate.agent)] * (1 + retries)
    *cheaper, (name, model) = await route(gate, key)
    return [*(Try(gate.agent, m, n, cheap=True) for n, m in cheaper), *[Try(gate.agent, model, name)] * (1 + retries)]


async def _attempt(gate: Gate, this: Try, number: str) -> Verdict:
    task, agent, breakers = gate.task, gate.agent, gate.task.run.breakers
    # A chosen model that is down must not put its agent to rest, nor the agent's other models.
    breaker = f"{agent.name} on {this.name}" if this.name else agent.name
    if (attempt := task.mailbox.get(f"{number}.attempt", Attempt)) is None:
        task.guard()
        attempt = Attempt(
            agent=agent.name, model=this.name, allowed=bool(task.run.stand_in) or breakers.allows(breaker)
        )
        task.mailbox.write(f"{number}.attempt", "attempt", attempt)
    if not attempt.allowed:
        raise Failure("circuit_open", f"agent '{agent.name}' has failed many times in a row, and is resting")
    try:
        verdict = await (run_code(gate, number) if this.model is None else _loop(gate, this.model, number, this.cheap))
    except Failure as failure:
        if not isinstance(failure, Stopped):
            breakers.record(breaker, ok=failure.code not in UNWELL or getattr(failure, "bad_request", False))
        raise
    breakers.record(breaker, ok=True)
    return verdict


async def _loop(gate: Gate, model: Model, number: str, is_cheap: bool) -> Verdict:
    loop, used, caps = Loop(gate, model, number), gate.task.usage, gate.budget.caps
    if is_cheap:
        # The next model is its repair, and keeps at least half of the calls and tokens that the task has left.
        spent = {"model_calls": used.model_calls, "tokens": used.input_tokens + used.output_tokens}
        loop.repairs, gate.budget.caps = 0, {**caps, **{n: (caps[n] + spent[n]) // 2 for n in spent if n in caps}}
    try:
        return await loop.run()
    finally:
        gate.budget.caps = caps


def _recount(gate: Gate, prefix: str) -> None:
    """Charge a failed attempt from its records, since its failure may not come again on a replay."""
    for record in gate.task.mailbox.mail:
        if record.key.startswith(prefix) and record.kind == "call":
            gate.recall(record.key, record.read(Call))
        elif record.key.startswith(prefix) and record.kind == "reply":
            gate.budget.count(Usage.of(record.read(Replied).reply))
