"""The faults that only show when a team's declarations are read together."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

from catherd.spec.agent import Agent
from catherd.spec.code import signature
from catherd.spec.contract import EVIDENCE, VERIFYING, Contract
from catherd.spec.definition import SECTIONS, Definition
from catherd.spec.errors import Fault, Where, unknown
from catherd.spec.expression import ExpressionError, templates
from catherd.spec.fields import NAME
from catherd.spec.limits import Spending
from catherd.spec.lint_models import lint_models
from catherd.spec.paths import field_schema, parse_path
from catherd.spec.schema import Schema, is_closed
from catherd.spec.together import PARENT, PERSON, matches
from catherd.spec.values import strings
from catherd.spec.workflow import STEP, Step, Workflow, compiled

Faults = Iterator[Fault]
Members = Mapping[str, tuple[str, Iterable[str] | None]]
_STEP_FIELD = re.compile(r"(?<![\w.'\"])steps\.\w+\.(\w+)\b(?!\s*\()")
_OUTPUT_FIELD = re.compile(r"(?<![\w.'\"])(steps\.\w+\.output)\.(\w+)\b(?!\s*\()")
_LOOKALIKE = re.compile(r"((?<!\$)\{\{|\$\{) *(input|steps|item)\b[\w.]*|^steps\.\w+\.output[\w.]*$")
_STEP_FIELDS = ("output", "status", "summary", "error")


def lint(team: Definition) -> Faults:
    for section in SECTIONS:
        yield from _names(getattr(team, section), (section,))
    for name, agent in team.agents.items():
        yield from _agent(team, agent, ("agents", name))
    for name, contract in team.contracts.items():
        yield from _contract(team, contract, ("contracts", name))
    for name, workflow in team.workflows.items():
        yield from _workflow(team, workflow, ("workflows", name))
    for scope in ("run", "session", "user"):
        yield from _quotas(team, getattr(team.limits, scope), ("limits", scope))
    yield from _nesting(team)
    yield from lint_models(team)


def _agent(team: Definition, agent: Agent, at: Where) -> Faults:
    yield from _known("contract", agent.handles, team.contracts, (*at, "handles"))
    yield from _known("source", agent.sources, team.sources, (*at, "sources"))
    yield from _tools(team, agent.tool_names, (*at, "tools"))
    yield from _tools(team, agent.forbidden_tools, (*at, "forbidden_tools"))
    yield from _cel(agent.instructions, ("input",), True, {}, (*at, "instructions"))
    yield from _lookalikes(agent.instructions, (*at, "instructions"))
    yield from _quotas(team, agent.limits, (*at, "limits"))
    yield from _known("contract", agent.delegates, {*team.contracts, *team.workflows}, (*at, "delegates"))
    yield from _known("granted source", agent.preload, agent.sources, (*at, "preload"))
    yield from _cel(f"{agent.url or ''} {agent.token or ''}", ("env",), True, {}, (*at, "url"))
    if agent.body and not inspect.isclass(agent.body) and not _takes_one(agent.body):
        yield Fault((*at, "run"), "should take exactly one argument, the task")
    if agent.delegates and agent.tools:
        yield Fault((*at, "tools"), "a coordinator has no working tools; give them to the agents that it delegates to")
    if agent.delegates and agent.body and agent.effect != "read":
        yield Fault((*at, "delegates"), "a Python agent that delegates has to wait, so declare it `effect: read`")
    if agent.url and (agent.tools or agent.own_tools):
        yield Fault(at, "a remote agent only takes a task and returns a report, and so has no tools or events here")
    for name in set(agent.own_tools) & team.matching(agent.tool_names).keys():
        yield Fault((*at, "tools"), f"the harness gives this agent a tool called '{name}' too; rename yours")
    if agent.name in team.workflows:
        yield Fault(at, "a workflow has the same name; rename one of them")


def _contract(team: Definition, contract: Contract, at: Where) -> Faults:
    handlers, recovery = team.handlers[contract.name], contract.recovery
    agents = [handler for handler in handlers if isinstance(handler, Agent)]
    if not handlers:
        yield Fault(at, f"no agent handles it; add `handles: [{contract.name}]` to an agent or a workflow")
    if not contract.objective.strip() and any(not agent.body for agent in agents):
        yield Fault((*at, "objective"), "is required, because a model handles this contract")
    members: Members = {
        "input": ("input field", _fields(contract.input)),
        "output": ("output field", _fields(contract.output)),
        "sources": ("source", team.sources),
        "results": ("tool", team.tool_names),
    }
    for side, schema in (("input", contract.input), ("output", contract.output)):
        yield from (Fault((*at, side, *where), message) for where, message in schema.typos())
    yield from _cel(contract.objective, ("input",), True, members, (*at, "objective"))
    yield from _lookalikes(contract.objective, (*at, "objective"))
    for index, check in enumerate(contract.checks):
        if check.cel is not None:
            yield from _cel(check.cel, VERIFYING, False, members, (*at, "checks", index))
    for path, ground in contract.grounding.items():
        is_output = path.partition(".")[0].removesuffix("[]") == "output"
        variables = VERIFYING if is_output else EVIDENCE
        yield from _cel(ground.text, variables, False, members, (*at, "grounding", path))
        yield from _grounded(team, contract, path, (*at, "grounding", path))
    yield from _known("source", contract.sources or (), team.sources, (*at, "sources"))
    yield from _tools(team, contract.tools or (), (*at, "tools"))
    yield from _tools(team, contract.forbidden_tools, (*at, "forbidden_tools"))
    yield from _known("tool", contract.must_call, team.tool_names, (*at, "must_call"))
    yield from _quotas(team, contract.limits, (*at, "limits"))
    yield from _together(team, contract, members, at)
    if recovery.fallback is not None:
        if recovery.fallback not in team.agents:
            yield Fault((*at, "recovery", "fallback"), unknown("agent", recovery.fallback, team.agents))
        elif team.agents[recovery.fallback] not in agents:
            agents.append(team.agents[recovery.fallback])
    for index, name in enumerate(contract.must_call):
        for agent in agents:
            if name in team.tool_names and name not in (*team.granted_tools(agent, contract), *agent.own_tools):
                yield Fault((*at, "must_call", index), f"agent '{agent.name}' may not use '{name}' here; grant it")
    if any(isinstance(handler, Workflow) for handler in handlers):
        if contract.must_call:
            yield Fault((*at, "must_call"), "a workflow calls no tools; put this on the contract of one of its steps")
        if recovery.retries or recovery.fallback:
            yield Fault((*at, "recovery"), "a workflow is not tried again; put this on the contracts of its steps")
    for index, example in enumerate(contract.examples):
        problems = contract.input.problems(example.input, "input") + contract.output.problems(example.output, "output")
        yield from (Fault((*at, "examples", index), problem) for problem in problems)
    if recovery.default is not None:
        where = (*at, "recovery", "default")
        yield from (Fault(where, problem) for problem in contract.output.problems(recovery.default, "output"))
        if recovery.escalate:
            yield Fault(where, "choose between a default and `escalate`: each is a last resort")


def _together(team: Definition, contract: Contract, members: Members, at: Where) -> Faults:
    handlers = {each.name: each for each in team.handlers[contract.name] if isinstance(each, Agent)}
    for topic, condition in contract.must_emit.items():
        yield from _cel(condition, VERIFYING, False, members, (*at, "must_emit", topic))
        for agent in handlers.values():
            if not matches(topic, agent.emits) or not matches(topic, contract.emits or [topic]):
                yield Fault((*at, "must_emit", topic), f"agent '{agent.name}' may not emit it here; add it to `emits`")
    if (by := contract.accept.by) not in (PARENT, PERSON, *team.agents):
        yield Fault((*at, "accept"), unknown("acceptor", by, (PARENT, PERSON, *team.agents)))
    if contract.accept.when:
        yield from _cel(contract.accept.when, VERIFYING, False, members, (*at, "accept", "when"))
    if rules := contract.arbitration:
        at = (*at, "arbitration")
        yield from _known("agent of this contract", rules.agents, handlers, (*at, "agents"))
        yield from _known("source", rules.sources or (), team.sources, (*at, "sources"))
        yield from _known("agent", [rules.arbiter] if rules.arbiter else [], team.agents, (*at, "arbiter"))
        yield from _cel(rules.freshness or "0", ("output",), False, members, (*at, "freshness"))
        for name in rules.agents:
            if name in handlers and handlers[name].body and handlers[name].effect != "read":
                yield Fault((*at, "agents"), f"a rival's work may be thrown away, so declare '{name}' `effect: read`")


def _grounded(team: Definition, contract: Contract, path: str, at: Where) -> Faults:
    try:
        root, *rest = parse_path(path)
        if root != "output" and root not in team.tool_names:
            raise ValueError("a path starts with `output` or a tool: " + unknown("tool", root, team.tools))
        if root == "output" or root in team.tools:
            field_schema((contract.output if root == "output" else team.tools[root].arguments).json, rest)
        if contract.grounding[path].copy and (not rest or "[]" in rest):
            raise ValueError("`copy` fills one named field, outside any list")
    except ValueError as error:
        yield Fault(at, str(error))


def _workflow(team: Definition, workflow: Workflow, at: Where) -> Faults:
    yield from _known("contract", workflow.handles, team.contracts, (*at, "handles"))
    yield from _names(workflow.steps, (*at, "steps"))
    yield from _quotas(team, workflow.limits, (*at, "limits"))
    if not workflow.steps:
        yield Fault(at, "a workflow needs `steps`")
    if workflow.name in team.contracts and workflow.name not in workflow.handles:
        yield Fault(at, f"a contract has the same name; rename one, or add `handles: [{workflow.name}]`")
    members: dict[str, tuple[str, Iterable[str] | None]] = {"steps": ("step", workflow.steps)}
    for name, step in workflow.steps.items():
        if step.contract in team.contracts and not step.for_each:
            members[f"steps.{name}.output"] = "output field", _fields(team.contracts[step.contract].output)
    yield from _lookalikes(workflow.output, (*at, "output"))
    for name, step in workflow.steps.items():
        yield from _step(team, step, members, (*at, "steps", name))
        yield from _known("step", step.needs, workflow.steps, (*at, "steps", name, "needs"))
    for where, text in templates(workflow.output, (*at, "output")):
        yield from _cel(text, STEP, True, members, where)
    if loop := cycle({name: step.waits_for for name, step in workflow.steps.items()}):
        yield Fault((*at, "steps", loop[0]), f"these steps wait for each other in a cycle: {' → '.join(loop)}")


def _step(team: Definition, step: Step, members: Members, at: Where) -> Faults:
    names = {*team.contracts, *team.workflows}
    if bool(step.wait) == bool(step.contract):
        yield Fault((*at, "contract"), "a step has either `contract` or `wait`")
    elif step.wait:
        pass
    elif step.contract not in names:
        yield Fault((*at, "contract"), unknown("contract", step.contract, names))
    elif step.agent and step.agent not in (able := [each.name for each in team.handlers.get(step.contract, ())]):
        yield Fault((*at, "agent"), f"for '{step.contract}': " + unknown("agent", step.agent, able))
    if step.undo and step.undo.contract not in names:
        yield Fault((*at, "undo", "contract"), unknown("contract", step.undo.contract, names))
    yield from _lookalikes([step.input, step.undo and step.undo.input], (*at, "input"))
    for where, text, variables, is_template in step.texts():
        yield from _cel(text, variables, is_template, members, (*at, *where))


def _nesting(team: Definition) -> Faults:
    def inner(step: Step) -> str:
        return step.agent or (team.runnable[step.contract][1].name if step.contract in team.runnable else "")

    graph = {name: {inner(step) for step in workflow.steps.values()} for name, workflow in team.workflows.items()}
    if loop := cycle(graph):
        yield Fault(("workflows", loop[0]), f"these workflows contain each other in a cycle: {' → '.join(loop)}")


def _cel(text: str, variables: tuple[str, ...], is_template: bool, members: Members, at: Where) -> Faults:
    try:
        for found in compiled(text, variables, is_template):
            for name in _STEP_FIELD.findall(found.text) if "steps" in found.reads else ():
                if name not in _STEP_FIELDS:
                    yield Fault(at, unknown("field of a step", name, _STEP_FIELDS))
            named = [(variable, name) for variable in found.reads for name in sorted(found.members(variable))]
            for holder, name in (*named, *dict.fromkeys(_OUTPUT_FIELD.findall(found.text))):
                kind, known = members.get(holder, ("", None))
                if known is not None and name not in known:
                    yield Fault(at, unknown(kind, name, known))
    except ExpressionError as error:
        hint = "only connection settings can read `env`" if "unknown name 'env'" in str(error) else None
        yield Fault(at, hint or str(error))


def _lookalikes(value: Any, at: Where) -> Faults:
    """Text that was meant as a template would reach a model or a tool as it stands."""
    for found in filter(None, map(_LOOKALIKE.search, strings(value))):
        yield Fault(at, f"`{found[0]}` is plain text; a template is written ${{{{ … }}}}, with the dollar sign")


def _takes_one(function: Callable[..., Any]) -> bool:
    try:
        signature(function).bind(None)
    except TypeError:
        return False
    except ValueError:  # not written in Python, and so without a signature
        pass
    return True


def _fields(schema: Schema) -> Iterable[str] | None:
    return schema.json.get("properties", {}) if is_closed(schema.json) else None


def _names(names: Iterable[str], at: Where) -> Faults:
    for name in names:
        if not NAME.fullmatch(name):
            yield Fault((*at, name), "a name is up to 64 letters, digits, `_` and `-`")


def _known(kind: str, names: Iterable[str], known: Iterable[str], at: Where) -> Faults:
    for index, name in enumerate(names):
        if not isinstance(name, str) or name not in known:
            yield Fault((*at, index), unknown(kind, name, known))


def _tools(team: Definition, patterns: Iterable[str], at: Where) -> Faults:
    for index, pattern in enumerate(patterns):
        if not team.matching([pattern]) and (at[0] == "agents" or pattern not in team.tool_names):
            yield Fault((*at, index), unknown("tool", pattern, team.tools))


def _quotas(team: Definition, limits: Spending, at: Where) -> Faults:
    for name in ("repairs", "size") if at[0] != "contracts" else ():
        if getattr(limits, name, None) is not None:
            yield Fault((*at, name), "holds only on a contract; move it there")
    for name in limits.calls:
        if name not in team.tool_names and name not in team.agents:
            yield Fault((*at, "calls", name), unknown("tool or agent", name, (*team.tools, *team.agents)))


def cycle(graph: Mapping[str, Iterable[str]]) -> list[str]:
    try:
        TopologicalSorter({name: sorted(needs) for name, needs in graph.items()}).prepare()
    except CycleError as error:
        return list(reversed(error.args[1]))
    return []
