"""A whole team as one value. A run stores it, and finishes on it whatever the files become."""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

from pydantic import TypeAdapter

from catherd.spec.access import Access
from catherd.spec.agent import Agent
from catherd.spec.code import surroundings
from catherd.spec.contract import Contract
from catherd.spec.errors import NotFoundError, UsageError, unknown
from catherd.spec.grants import denies, grants
from catherd.spec.guards import Guard
from catherd.spec.limits import TeamLimits
from catherd.spec.oversight import Channel
from catherd.spec.roles import ACCEPT, ARBITRATE, ROLES, WAIT, role
from catherd.spec.schema import Schema
from catherd.spec.settings import Source
from catherd.spec.together import PARENT, PERSON, matches, overlap
from catherd.spec.tool import Tool
from catherd.spec.values import digest
from catherd.spec.workflow import Workflow

SECTIONS: dict[str, type] = {"agents": Agent, "contracts": Contract, "workflows": Workflow, "sources": Source}
ANYTHING = Schema({})


@cache
def adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def keys(kind: Any) -> dict[str, str]:
    """The keys of a declaration, each with the attribute that holds it."""
    return {info.alias or name: name for name, info in kind.__pydantic_fields__.items()}


@dataclass(frozen=True, eq=False)
class Definition:
    agents: Mapping[str, Agent] = field(default_factory=dict)
    contracts: Mapping[str, Contract] = field(default_factory=dict)
    workflows: Mapping[str, Workflow] = field(default_factory=dict)
    sources: Mapping[str, Source] = field(default_factory=dict)
    tools: Mapping[str, Tool] = field(default_factory=dict)
    limits: TeamLimits = field(default_factory=TeamLimits)
    # Connections can hold secrets, so they are never stored: a run uses those of the process that works on it.
    models: Mapping[str, Any] = field(default_factory=dict)
    resources: Mapping[str, Any] = field(default_factory=dict)
    notify: Mapping[str, Channel] = field(default_factory=dict)
    access: Access = field(default_factory=Access)
    profile: str | None = None
    guards: Sequence[Guard] = ()  # not stored either, so that a new one holds for waiting runs too

    @cached_property
    def handlers(self) -> dict[str, list[Agent | Workflow]]:
        """Who handles each contract, in the order of declaration. A contract's fallback agent comes last."""
        found: dict[str, list[Agent | Workflow]] = {}
        everyone: list[Agent | Workflow] = [*self.agents.values(), *self.workflows.values()]
        for handler in everyone:
            for name in handler.handles:
                found.setdefault(name, []).append(handler)
        for name, contract in self.contracts.items():
            found.setdefault(name, []).sort(key=lambda handler: handler.name == contract.recovery.fallback)
        return found

    @cached_property
    def runnable(self) -> dict[str, tuple[Contract, Agent | Workflow]]:
        """What each name runs. A workflow that is run by its own name keeps the contract that it handles."""
        found: dict[str, tuple[Contract, Agent | Workflow]] = {}
        for name, workflow in self.workflows.items():
            own = self.contracts.get(workflow.handles[0]) if len(workflow.handles) == 1 else None
            found[name] = own or Contract(name, input=ANYTHING, output=ANYTHING), workflow
        found |= {name: (c, self.handlers[name][0]) for name, c in self.contracts.items() if self.handlers[name]}
        return {name: (self._guarded(contract), handler) for name, (contract, handler) in found.items()}

    def _guarded(self, contract: Contract) -> Contract:
        """The contract with the team's guards before its own."""
        if self.guards:
            object.__setattr__(contract := copy.copy(contract), "guards", [*self.guards, *contract.guards])
        return contract

    def resolve(self, name: str, handler: str | None = None) -> tuple[Contract, Agent | Workflow]:
        if name not in self.runnable:
            kind, is_role, agent = name.partition(":")
            if name == WAIT:
                return role(kind, ""), Agent("")
            if is_role and kind in ROLES:
                if agent not in self.agents:
                    raise NotFoundError(unknown("agent", agent, self.agents))
                return self._guarded(role(kind, agent)), self.agents[agent]
            raise NotFoundError(unknown("contract or workflow", name, self.runnable))
        contract, first = self.runnable[name]
        return contract, (self.agents.get(handler) or self.workflows[handler]) if handler else first

    @cached_property
    def subscribing(self) -> list[Contract]:
        return [contract for name, (contract, _) in self.runnable.items() if contract.on and name == contract.name]

    def subscribers(self, topic: str) -> list[Contract]:
        return [contract for contract in self.subscribing if matches(topic, contract.on)]

    @cached_property
    def recurring(self) -> frozenset[str]:
        """The contracts of which one run can have several tasks."""
        steps = [step for workflow in self.workflows.values() for step in workflow.steps.values()]
        uses = Counter(step.contract for step in steps for _ in range(2 if step.for_each else 1))
        uses.update(2 * [*(c.name for c in self.subscribing), *(n for a in self.agents.values() for n in a.delegates)])
        found = {name for name, count in uses.items() if count > 1}
        inner = {contract.name for name in found & self.runnable.keys() for contract, _ in self.reachable(name)}
        return frozenset(found | inner)

    @cached_property
    def tool_names(self) -> set[str]:
        """All that a contract can name as a tool, the harness's own among them."""
        return {*self.tools, *(name for agent in self.agents.values() for name in agent.own_tools)}

    def granted_tools(self, agent: Agent, contract: Contract) -> dict[str, Tool]:
        """The tools that both the agent and the contract allow. A denial beats a grant."""
        return {
            name: tool
            for name, tool in self.matching(agent.tool_names).items()
            if (contract.tools is None or grants(tool, contract.tools))
            and not denies(tool, (*agent.forbidden_tools, *contract.forbidden_tools))
        }

    def granted_sources(self, agent: Agent, contract: Contract) -> list[str]:
        return [name for name in agent.sources if contract.sources is None or name in contract.sources]

    def matching(self, patterns: Any) -> dict[str, Tool]:
        found: dict[str, Tool] = {}
        for pattern in patterns:
            if pattern in self.tools:
                found[pattern] = self.tools[pattern]
            else:
                found |= {name: tool for name, tool in self.tools.items() if grants(tool, [pattern])}
        return found

    def reachable(self, name: str) -> list[tuple[Contract, Agent | Workflow]]:
        """Every contract that a run of `name` can come to, with each handler that it can be given to."""
        seen: dict[tuple[str, str], tuple[Contract, Agent | Workflow]] = {}
        todo = [self.resolve(name)]
        while todo:
            contract, handler = todo.pop()
            if (contract.name, handler.name) in seen:
                continue
            seen[contract.name, handler.name] = contract, handler
            if contract.recovery.fallback:
                todo.append((contract, self.agents[contract.recovery.fallback]))
            if contract.accept.by not in (PARENT, PERSON):
                todo.append(self.resolve(f"{ACCEPT}:{contract.accept.by}"))
            if rivals := contract.arbitration:
                todo += [(contract, self.agents[agent]) for agent in rivals.agents]
                todo += [self.resolve(f"{ARBITRATE}:{rivals.arbiter}")] if rivals.arbiter else []
            if isinstance(handler, Agent):
                heard = [other.name for other in self.subscribing if overlap(handler.emits, other.on)]
                todo += map(self.resolve, [*handler.delegates, *heard])
            for step in handler.steps.values() if isinstance(handler, Workflow) else ():
                todo += [] if step.wait else [self.resolve(step.contract, step.agent)]
                todo += [self.resolve(step.undo.contract)] if step.undo else []
        return list(seen.values())

    @cached_property
    def code(self) -> dict[str, str]:
        """A hash of each piece of Python that acts."""
        tools = {f"tool {name}": tool.fingerprint for name, tool in self.tools.items()}
        return tools | {f"agent {name}": agent.fingerprint for name, agent in self.agents.items() if agent.body}

    @cached_property
    def stored(self) -> dict[str, Any]:
        def dump(kind: type, value: Any) -> Any:
            return adapter(kind).dump_python(value, mode="json", exclude_none=True, by_alias=True)

        declared = {
            section: {name: dump(kind, entry) for name, entry in getattr(self, section).items()}
            for section, kind in SECTIONS.items()
        }
        modules = surroundings(agent.body for agent in self.agents.values() if agent.body and agent.effect == "read")
        rest = {"limits": dump(TeamLimits, self.limits), "profile": self.profile, "code": self.code, "modules": modules}
        return declared | rest

    @cached_property
    def id(self) -> str:
        return digest(self.stored)

    def restored(self, stored: dict[str, Any]) -> Definition:
        """An earlier definition, bound to this one's Python code and connections."""
        if stored["profile"] != self.profile:
            was = f"the profile '{stored['profile']}'" if stored["profile"] else "no profile"
            raise UsageError(f"the run was started with {was}; carry it on with the same")
        try:
            sections = {
                section: {name: self._restore(section, kind, name, entry) for name, entry in stored[section].items()}
                for section, kind in SECTIONS.items()
            }
        except ValueError as error:
            raise UsageError(f"the run needs Python code that the team no longer has: {error}") from None
        return replace(self, **sections, limits=adapter(TeamLimits).validate_python(stored["limits"]))  # type: ignore[arg-type]

    def _restore(self, section: str, kind: type, name: str, entry: dict[str, Any]) -> Any:
        now, entry = getattr(self, section).get(name), dict(entry)
        if now is None:
            return adapter(kind).validate_python(entry)
        # A field that has not changed keeps its Python objects, which JSON holds only the names of.
        current = self.stored[section][name]
        entry |= {key: getattr(now, name) for key, name in keys(kind).items() if entry.get(key) == current.get(key)}
        if isinstance(now, Contract) and entry["checks"] is not now.checks:
            known = {str(check): check.python for check in now.checks if check.python}
            entry["checks"] = [
                c | {"python": known[c["python"]]} if c.get("python") in known else c for c in entry["checks"]
            ]
        return adapter(kind).validate_python(entry)
