"""The design review: what is allowed, and probably not what its author wants."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from catherd.spec.agent import Agent
from catherd.spec.definition import Definition
from catherd.spec.errors import Fault, Where
from catherd.spec.lint import cycle
from catherd.spec.schema import Json, is_closed
from catherd.spec.together import PARENT, overlap
from catherd.spec.workflow import Workflow

MAX_KINDS = 3


def advice(team: Definition) -> Iterator[Fault]:
    """For a team in which lint has found nothing."""
    for fault in (*_contracts(team), *(each for agent in team.agents.values() for each in _agent(team, agent))):
        yield replace(fault, is_advice=True)
    for workflow in team.workflows.values():
        yield from _hand_offs(team, workflow)


def _contracts(team: Definition) -> Iterator[Fault]:
    causes, delegates = {}, {}
    for name, contract in team.contracts.items():
        agents = [each for each in team.handlers[name] if isinstance(each, Agent)]
        is_checked = contract.checks or contract.grounding or contract.must_emit or contract.accept.by != PARENT
        if not is_checked and any(not agent.body for agent in agents):
            yield Fault(("contracts", name), "has no checks, so any output that fits its schema succeeds")
        emitted = [
            topic
            for agent in agents
            for topic in agent.emits
            if contract.emits is None or overlap([topic], contract.emits)
        ]
        causes[name] = [other.name for other in team.subscribing if overlap(emitted, other.on)]
        delegates[name] = [other for agent in agents for other in agent.delegates]
    if found := cycle(causes):
        yield Fault(("contracts", found[0], "on"), f"its events can go round in a cycle: {' → '.join(found)}")
    if found := cycle(delegates):
        yield Fault(("contracts", found[0]), f"can be delegated in a cycle, which fails the run: {' → '.join(found)}")


def _agent(team: Definition, agent: Agent) -> Iterator[Fault]:
    at, granted = ("agents", agent.name), team.matching(agent.tool_names)
    usable = {name for handled in agent.handles for name in team.granted_tools(agent, team.contracts[handled])}
    for name in sorted(granted.keys() - usable) if agent.handles else ():
        yield Fault((*at, "tools"), f"none of its contracts allows '{name}'; take the grant away")
    if len(kinds := {tag.partition(":")[0] for tool in granted.values() for tag in tool.tags}) > MAX_KINDS:
        yield Fault((*at, "tools"), f"spans {len(kinds)} kinds of tools ({', '.join(sorted(kinds))}); split it")
    for name in (n for n, tool in granted.items() if tool.approval and agent.body and agent.effect == "once"):
        yield Fault((*at, "tools"), f"'{name}' can need approval, for which it can wait only if it is `effect: read`")
    for name in agent.delegates:
        contract, handler = team.resolve(name)
        if isinstance(handler, Agent) and (lost := set(team.granted_sources(handler, contract)) - set(agent.sources)):
            yield Fault(
                (*at, "delegates"),
                f"'{name}' gets only the coordinator's sources, and so not {', '.join(sorted(lost))}",
            )


def _hand_offs(team: Definition, workflow: Workflow) -> Iterator[Fault]:
    """Inputs that are sure to be refused. These are faults: the run would fail at that step."""

    def shape(template: Any) -> Json:
        if isinstance(template, dict):
            fields = {key: shape(item) for key, item in template.items()}
            return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
        text = template.strip() if isinstance(template, str) else ""
        path = text.removeprefix("${{").removesuffix("}}").strip().split(".") if text.startswith("${{") else []
        step = workflow.steps.get(path[1]) if path[:1] == ["steps"] and path[2:3] == ["output"] else None
        if not step or step.for_each or step.wait:
            return {}
        node = team.resolve(step.contract, step.agent)[0].output.json
        for part in path[3:]:
            node = node.get("properties", {}).get(part, {}) if isinstance(node, dict) else {}
        return node if isinstance(node, dict) else {}

    for name, step in workflow.steps.items():
        if not step.wait and (step.input is not None or not step.for_each):
            at: Where = ("workflows", workflow.name, "steps", name, "input")
            wanted = team.resolve(step.contract, step.agent)[0].input.json
            for problem in _misfits(shape({} if step.input is None else step.input), wanted, "input"):
                yield Fault(at, f"cannot fit the input of '{step.contract}': {problem}")


def _misfits(given: Any, wanted: Any, path: str) -> Iterator[str]:
    if not isinstance(given, dict) or not isinstance(wanted, dict):
        return
    have, want = _types(given), _types(wanted)
    if have and want and not have & want:
        yield f"{path} is {given['type']}, and must be {wanted['type']}"
        return
    fields, allowed = given.get("properties", {}), wanted.get("properties", {})
    if is_closed(given):
        yield from (f"{path}.{name} is required" for name in wanted.get("required", ()) if name not in fields)
    for name in given.get("required", ()):
        if name not in allowed and is_closed(wanted):
            yield f"{path}.{name} is not a declared field"
        yield from _misfits(fields.get(name), allowed.get(name), f"{path}.{name}")


def _types(schema: Json) -> set[str]:
    kinds = schema.get("type", ())
    return {"number" if kind == "integer" else kind for kind in ([kinds] if isinstance(kinds, str) else kinds)}
