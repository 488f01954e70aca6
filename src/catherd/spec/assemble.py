"""From objects built in Python to a team's definition."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from typing import Any

from pydantic import ValidationError

from catherd.spec.access import Access
from catherd.spec.agent import Agent
from catherd.spec.definition import SECTIONS, Definition, adapter
from catherd.spec.errors import Fault, TeamError, Where
from catherd.spec.guards import Guards
from catherd.spec.limits import TeamLimits
from catherd.spec.models import DeclaredModel
from catherd.spec.oversight import Channel
from catherd.spec.schema import Schema
from catherd.spec.settings import DeclaredSource
from catherd.spec.tool import Tool, tool


def assemble(
    entries: list[Any], tools: Iterable[Callable[..., Any]], builtins: Mapping[str, Tool], settings: Mapping[str, Any]
) -> Definition:
    own = [each if isinstance(each, Tool) else tool(each) for each in tools]
    own += [each for agent in entries if isinstance(agent, Agent) for each in agent.tools if isinstance(each, Tool)]
    named: dict[str, Any] = {
        section: _by_name(section, [entry for entry in entries if isinstance(entry, SECTIONS[section])])
        for section in ("agents", "contracts", "workflows")
    }
    models, sources = settings["models"] or {}, settings["sources"] or {}
    return Definition(
        **named,
        tools={**builtins, **_by_name("tools", own)},
        sources={name: _valid(DeclaredSource, entry, ("sources", name)) for name, entry in sources.items()},
        models={n: m if hasattr(m, "complete") else _valid(DeclaredModel, m, ("models", n)) for n, m in models.items()},
        resources=settings["resources"] or {},
        notify={name: _valid(Channel, entry, ("notify", name)) for name, entry in (settings["notify"] or {}).items()},
        access=_valid(Access, settings["access"] or {}, ("access",)),
        limits=_valid(TeamLimits, settings["limits"] or {}, ("limits",)),
        guards=_valid(Guards, list(settings.get("guards", ())), ("guards",)),
    )


def _by_name(section: str, entries: list[Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for entry in entries:
        first = found.setdefault(entry.name, entry)
        # One plain function that is given to two agents is still one tool.
        if first is not entry and not (section == "tools" and _options(first) == _options(entry)):
            raise TeamError([Fault((section, entry.name), "is declared twice")])
    return found


def _options(each: Tool) -> list[Any]:
    values = (getattr(each, field.name) for field in fields(each))
    return [value.json if isinstance(value, Schema) else value for value in values]


def _valid(kind: Any, entry: Any, where: Where) -> Any:
    try:
        return adapter(kind).validate_python(entry)
    except ValidationError as invalid:
        raise TeamError([Fault((*where, *error["loc"]), error["msg"]) for error in invalid.errors()]) from None
