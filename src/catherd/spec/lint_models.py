"""The faults of caches, attachments, routing rules and streamed steps."""

import re
from collections.abc import Iterator

from catherd.spec.agent import Agent
from catherd.spec.code import signature
from catherd.spec.contract import VERIFYING, Check, Contract
from catherd.spec.definition import Definition
from catherd.spec.errors import Fault, NotFoundError, Where, unknown
from catherd.spec.expression import ExpressionError, expression, inside
from catherd.spec.models import ROUTING
from catherd.spec.workflow import Step, Workflow

Faults = Iterator[Fault]
_LIST = re.compile(r"\s*(?:\$\{\{)?\s*steps\.(\w+)\.output((?:\.\w+)*)\s*(?:\}\})?\s*")


def streamed_list(step: Step) -> tuple[str, list[str]] | None:
    """The step whose list a streamed step follows, and the path of that list in its output."""
    found = _LIST.fullmatch(step.for_each or "") if step.stream else None
    return (found[1], found[2].split(".")[1:]) if found else None


def lint_models(team: Definition) -> Faults:
    for name, settings in team.models.items():
        for index, rule in enumerate(getattr(settings, "rules", ())):
            yield from _rule(team, rule.when, ("models", name, "rules", index, "when")) if rule.when else ()
    for name, contract in team.contracts.items():
        yield from _cache(team, contract, ("contracts", name, "cache")) if contract.cache else ()
        yield from _attach(team, contract, ("contracts", name, "attach"))
    for name, workflow in team.workflows.items():
        for key, step in workflow.steps.items():
            yield from _stream(team, workflow, step, ("workflows", name, "steps", key, "stream")) if step.stream else ()


def _rule(team: Definition, text: str, at: Where) -> Faults:
    try:
        found = expression(text, ROUTING)
    except ExpressionError as error:
        yield Fault(at, str(error))
        return
    known = {"left": ("amount", {"model_calls", "tokens", "cost"}), "load": ("model", {"default", *team.models})}
    for variable, (kind, names) in known.items():
        yield from (Fault(at, unknown(kind, name, names)) for name in sorted(found.members(variable) - names))


def _cache(team: Definition, contract: Contract, at: Where) -> Faults:
    for handler in team.handlers[contract.name]:
        if isinstance(handler, Workflow):
            yield Fault(at, "a workflow is not cached; put this on the contracts of its steps")
        elif effect := _effect(team, handler, contract):
            yield Fault(at, f"a cached answer would skip {effect}; cache only work that reads")
        elif handler.own_tools:
            yield Fault(
                at, f"agent '{handler.name}' has `{handler.own_tools[0]}`, so its answers depend on more than the input"
            )
    if contract.cache and contract.cache.match == "semantic":
        if not any(map(_reads_input, contract.checks)):
            yield Fault(at, "similar is not the same, so a semantic cache needs a check that reads `input`")
        if contract.must_call or contract.attach:
            yield Fault(at, "a semantic hit has called no tool and seen no file for this input; use `exact`")


def _reads_input(check: Check) -> bool:
    if check.python:
        return "input" in signature(check.python).parameters
    try:
        return "input" in expression(str(check.cel), VERIFYING).reads
    except ExpressionError:
        return True  # it is reported in its own place


def _attach(team: Definition, contract: Contract, at: Where) -> Faults:
    for index, text in enumerate(contract.attach):
        try:
            inside(text, ("input",))
        except ExpressionError as error:
            yield Fault((*at, index), str(error))
        for agent in (each for each in team.handlers[contract.name] if isinstance(each, Agent) and not each.body):
            granted = team.granted_sources(agent, contract)
            if not granted or (text in team.sources and text not in granted):
                yield Fault((*at, index), f"agent '{agent.name}' is not granted the source to attach; see `sources`")


def _stream(team: Definition, workflow: Workflow, step: Step, at: Where) -> Faults:
    if not (found := streamed_list(step)):
        yield Fault(at, "needs a `for_each` that only names a list, such as steps.find.output.items")
    elif found[0] in workflow.steps and workflow.steps[found[0]].for_each:
        yield Fault(at, f"step '{found[0]}' is many tasks; a streamed step follows the answer of one")
    if step.when or step.undo:
        yield Fault(at, "a streamed step starts before its list is verified, so it takes no `when` and no `undo`")
    try:
        reached = [*team.reachable(step.contract), team.resolve(step.contract, step.agent)]
    except NotFoundError, KeyError:
        return  # lint names what is unknown
    for effect in sorted(
        {_effect(team, each, contract) for contract, each in reached if isinstance(each, Agent)} - {""}
    ):
        yield Fault(at, f"streamed work may be thrown away, so it cannot have {effect}")


def _effect(team: Definition, agent: Agent, contract: Contract) -> str:
    if agent.body and agent.effect != "read":
        return f"the effect of agent '{agent.name}', which is not declared `effect: read`"
    for name in (name for name in agent.own_tools if name in ("emit", "put_context", "remember", "publish_fact")):
        return f"the effect of the tool '{name}'"
    for name, tool in team.granted_tools(agent, contract).items():
        if tool.effect != "read" or tool.approval:
            return f"the {'approval' if tool.effect == 'read' else 'effect'} of the tool '{name}'"
    return ""
