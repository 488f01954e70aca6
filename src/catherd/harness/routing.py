"""Which models a task is given to, cheapest first."""

from typing import Any

from catherd.harness.gate import Gate
from catherd.harness.messages import Value
from catherd.models.base import Model, estimate
from catherd.models.catalog import Choice
from catherd.spec.agent import Agent
from catherd.spec.contract import Contract
from catherd.spec.errors import Failure, UsageError
from catherd.spec.expression import ExpressionError, expression
from catherd.spec.models import ROUTING


class Route(Value):
    """Journaled, since the load and the budget will have changed by the time of a replay."""

    models: list[str]


def wanted(contract: Contract, agent: Agent, default: str | None) -> Any:
    """The contract's model, or else the agent's. A run can swap the default."""
    own = contract.model or agent.model
    return default or own if own == "default" else own


def named(gate: Gate) -> Model:
    run = gate.task.run
    return run.models.get(wanted(gate.contract, gate.agent, run.request.model))


async def route(gate: Gate, key: str) -> list[tuple[str | None, Model]]:
    """Each model to try in turn, with its name if it was chosen."""
    task, model = gate.task, named(gate)
    if (chosen := task.mailbox.get(key, Route)) is None:
        if not isinstance(model, Choice):
            return [(None, model)]
        names = await _choose(gate, model, "")
        # A cheap model's work may be thrown away, and an effect cannot be.
        acts = gate.agent.delegates or any(tool.effect != "read" for tool in gate.tools.values())
        task.mailbox.write(key, "route", chosen := Route(models=names[-1:] if acts else names))
    try:
        return [(name, task.run.models.get(name)) for name in chosen.models]
    except UsageError as error:
        raise UsageError(f"the run was routed to a model that the team no longer has: {error}") from None


async def _choose(gate: Gate, model: Model, name: str) -> list[str]:
    if not isinstance(model, Choice):
        return [name]
    names = model.cascade or [await _by_rule(gate, model)]
    return [found for each in names for found in await _choose(gate, model.models[each], each)]


async def _by_rule(gate: Gate, choice: Choice) -> str:
    task, agent, contract = gate.task, gate.agent, gate.contract
    variables = {
        "input": task.message.input,
        "agent": agent.name,
        "contract": contract.name,
        "tokens": estimate((agent.instructions, contract.objective, task.message.input)),
        "left": await gate.budget.left(),
        "load": task.run.models.load(),
    }
    for rule in choice.rules[:-1]:
        try:
            if expression(str(rule.when), ROUTING).holds(variables):
                return rule.model
        except ExpressionError as error:
            raise Failure("bad_expression", f"model '{choice.name}': `{rule.when}`: {error}") from None
    return choice.rules[-1].model
