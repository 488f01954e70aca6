"""Whether a team's connections will hold: its files, its variables, and the prices that its limits need."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from catherd.harness.messages import RunMessage
from catherd.harness.routing import wanted
from catherd.models import embeddings
from catherd.models.catalog import Catalog
from catherd.spec.agent import Agent
from catherd.spec.contract import VERIFYING, Contract
from catherd.spec.definition import Definition
from catherd.spec.errors import Fault, NotFoundError, UsageError
from catherd.spec.expression import expression
from catherd.spec.settings import Resource, connect
from catherd.spec.threads import in_thread
from catherd.tools.builtin import require_tool
from catherd.tools.columns import column_faults
from catherd.tools.sources import Shelf


class Readiness:
    def __init__(self, definition: Definition, shelf: Shelf, models: Catalog, env: Mapping[str, str]) -> None:
        self._team, self._shelf, self._models, self._env = definition, shelf, models, env
        self._needs: dict[tuple[str, str | None], set[str]] = {}

    async def require(self, request: RunMessage) -> None:
        """Refuse a run that is sure to fail, before it has cost anything. Raises UsageError."""
        names = set(request.sources)
        for name in [each.name for each in self._team.subscribers(request.name)] if request.event else [request.name]:
            if (key := (name, request.model)) not in self._needs:
                self._require_models(*key)
                self._require_tools(agent for _, agent in self._team.reachable(name))
                self._needs[key] = self._sources_of(name)
            names |= self._needs[key]
        if names:
            sources = self._shelf.open(self._team.sources, request.sources)
            await in_thread(lambda: [sources[name].table_or_none for name in sorted(names)])

    def faults(self) -> Iterator[Fault]:
        team, found = self._team, list[Fault]()

        @contextmanager
        def at(*where: str) -> Iterator[None]:
            try:
                yield
            except UsageError as error:
                found.append(Fault(where, str(error)))

        for name, files in self._shelf.open(team.sources, {}).items():
            with at("sources", name):
                found += column_faults(team, name, table) if (table := files.table_or_none) else ()
        for name in team.models:
            with at("models", name):
                self._models.get(name)
        for name, agent in team.agents.items():
            if not agent.body and not (isinstance(agent.model, str) and agent.model in team.models):
                with at("agents", name, "model"):
                    self._models.get(agent.model)
        for name, contract in team.contracts.items():
            if contract.model and contract.model not in team.models:
                with at("contracts", name, "model"):
                    self._models.get(contract.model)
            with at("contracts", name, "cache"):
                _require_cache(contract)
        for name, resource in team.resources.items():
            with at("resources", name):
                connect(dict(resource.args) if isinstance(resource, Resource) else None, self._env)
        for name, agent in team.agents.items():
            with at("agents", name, "tools"):
                self._require_tools([agent])
        yield from found
        for name in team.runnable if all(each.is_advice for each in found) else ():
            try:
                self._require_models(name, None)
            except NotFoundError, KeyError:
                continue  # lint names what is unknown
            except UsageError as error:
                yield Fault(("contracts" if name in team.contracts else "workflows", name, "limits"), str(error))

    def _require_models(self, name: str, default: str | None) -> None:
        team, reached = self._team, self._team.reachable(name)
        limits = [team.limits.run, team.limits.session, team.limits.user, reached[0][0].limits, reached[0][1].limits]
        for contract, agent in reached:
            _require_cache(contract)
            if isinstance(agent, Agent) and not agent.body:
                model = self._models.get(wanted(contract, agent, default))
                if getattr(model, "price", None) is None and any(
                    e.cost is not None for e in (*limits, contract.limits, agent.limits)
                ):
                    raise UsageError(
                        f"there is a limit on cost, and model '{model.name}' has no known price; set its `price`"
                    )

    def _require_tools(self, handlers: Iterable[object]) -> None:
        names = {name for agent in handlers if isinstance(agent, Agent) for name in agent.tool_names}
        for tool in self._team.matching(sorted(names - {"*"})).values():
            require_tool(tool, self._env)

    def _sources_of(self, name: str) -> set[str]:
        names: set[str] = set()
        for contract, handler in self._team.reachable(name):
            names.update(self._team.granted_sources(handler, contract) if isinstance(handler, Agent) else ())
            texts = [
                *(check.cel for check in contract.checks if check.cel),
                *(g.text for g in contract.grounding.values()),
            ]
            names.update(*(expression(text, VERIFYING).members("sources") for text in texts))
        return names


def _require_cache(contract: Contract) -> None:
    if contract.cache and contract.cache.match == "semantic":
        embeddings.require()
