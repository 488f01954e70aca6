"""Which agents there are, how well they are, and which of them gets a task."""

from collections.abc import Mapping
from typing import Any

import msgspec

from catherd.bus.post import Post
from catherd.harness import entries
from catherd.harness.messages import TaskMessage
from catherd.spec.agent import Agent
from catherd.spec.definition import Definition
from catherd.spec.errors import NotFoundError, UsageError, unknown
from catherd.spec.together import is_compatible
from catherd.spec.values import digest
from catherd.store.database import Transaction

AGENTS, HEALTH = "agents", "health"
STRIKES = 3
REST = 30.0


class Offered(msgspec.Struct):
    version: str
    weight: float
    input: Any
    output: Any


class Listing(msgspec.Struct):
    """An agent in the registry."""

    name: str
    kind: str  # model, python or remote
    joined: bool  # at run time, and not in the team's files
    contracts: dict[str, Offered]
    healthy: bool
    load: int  # its open tasks


def join(tx: Transaction, team: Definition, agent: Agent, versions: Mapping[str, str], lasts: float | None) -> None:
    if agent.name in team.agents or agent.name in team.workflows:
        raise UsageError(f"the team's files already declare '{agent.name}'")
    for name in versions.keys() - team.contracts.keys():
        raise NotFoundError(unknown("contract", name, team.contracts))
    if agent.token and "${{" not in agent.token:
        raise UsageError("the store holds no secrets; give the token as ${{ env.NAME }}")
    remote = {"url": agent.url, "token": agent.token, "effect": agent.effect}
    entries.put(tx, AGENTS, agent.name, {"remote": remote, "versions": dict(versions)}, lasts=lasts)


def leave(tx: Transaction, name: str) -> None:
    if not entries.delete(tx, AGENTS, name):
        raise NotFoundError(unknown("joined agent", name, [item.id for item in entries.listed(tx, AGENTS, "")]))


def weigh(tx: Transaction, team: Definition, contract: str, weights: Mapping[str, float]) -> None:
    """Share a contract's new runs out. No weights at all sends everything back to its first agent."""
    if contract not in team.contracts:
        raise NotFoundError(unknown("contract", contract, team.contracts))
    able = _able(team, contract, entries.listed(tx, AGENTS))
    for name in weights.keys() - able.keys():
        raise NotFoundError(f"for '{contract}' {team.contracts[contract].version}: " + unknown("agent", name, able))
    if weights and not (all(0 <= weight < 1e12 for weight in weights.values()) and any(weights.values())):
        raise UsageError("weights are numbers from 0 up, and one must be above 0")
    entries.put(tx, AGENTS, f"/{contract}", dict(weights), label="weights")


def route(post: Post, team: Definition, message: TaskMessage) -> None:
    """Give a task to a healthy agent of a compatible version: the one that this run chose before, if it still is."""
    tx, contract = post.tx, message.contract
    known = entries.listed(tx, AGENTS)
    if (not known and len(team.handlers[contract]) == 1) or len(able := _able(team, contract, known)) == 1:
        return
    healthy = [name for name in able if _is_healthy(tx, name)] or list(able)
    earlier, weights = entries.get(tx, f"{post.run}/routes", contract), _weights(contract, able, known)
    if earlier and earlier.value in healthy:
        message.agent = earlier.value
    else:
        message.agent = _draw(digest(post.run, contract), {name: weights[name] for name in healthy})
        entries.put(tx, f"{post.run}/routes", contract, message.agent)
    message.remote = able[message.agent]


def note_health(tx: Transaction, agent: str, is_well: bool) -> None:
    if is_well:
        entries.delete(tx, HEALTH, agent)
    else:
        entries.put(tx, HEALTH, agent, None)


def listing(tx: Transaction, team: Definition) -> list[Listing]:
    known = entries.listed(tx, AGENTS)
    load: dict[str, int] = dict(tx.execute("SELECT queue, count(*) FROM mailboxes GROUP BY queue"))
    weights = {name: _weights(name, _able(team, name, known), known) for name in team.contracts}

    def listed(name: str, kind: str, versions: Mapping[str, str]) -> Listing:
        handled = {c: team.contracts[c] for c in versions if c in team.contracts}
        offers = {
            n: Offered(versions[n], weights[n].get(name, 0), c.input.json, c.output.json) for n, c in handled.items()
        }
        return Listing(name, kind, name not in team.agents, offers, _is_healthy(tx, name), load.get(name, 0))

    declared = [
        listed(
            name,
            "remote" if a.url else "python" if a.body else "model",
            {c: team.contracts[c].version for c in a.handles},
        )
        for name, a in team.agents.items()
    ]
    return declared + [listed(item.id, "remote", item.value["versions"]) for item in known if not item.label]


def _able(team: Definition, name: str, known: list[entries.Item]) -> dict[str, dict[str, Any] | None]:
    """Who can take a contract, each with its address if it has joined."""
    contract, (first, *others) = team.contracts[name], team.handlers[name]
    declared = [first, *(each for each in others if each.name != contract.recovery.fallback)]
    joined = [item for item in known if not item.label and name in item.value["versions"]]
    return dict.fromkeys(each.name for each in declared) | {
        item.id: item.value["remote"]
        for item in joined
        if is_compatible(item.value["versions"][name], contract.version)
    }


def _weights(contract: str, able: Mapping[str, Any], known: list[entries.Item]) -> dict[str, float]:
    given = next((item.value for item in known if item.id == f"/{contract}"), None) or {next(iter(able)): 100}
    return {name: given.get(name, 0) for name in able}


def _draw(seed: str, weights: Mapping[str, float]) -> str:
    """An agent with no weight stands by, and is drawn only when no other is healthy."""
    point = int(seed[:8], 16) / 16**8 * sum(weights.values())
    for name, weight in weights.items():
        if (point := point - weight) < 0:
            return name
    return next(iter(weights))


def _is_healthy(tx: Transaction, name: str) -> bool:
    # Each failure in a row raises the entry's version.
    item = entries.get(tx, HEALTH, name)
    return item is None or item.version < STRIKES or tx.now - item.at > REST
