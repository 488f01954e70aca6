"""A team as a graph."""

from collections.abc import Iterator
from dataclasses import dataclass

from catherd.spec.definition import Definition
from catherd.spec.together import PARENT, PERSON, overlap

_SHAPES = {
    "agent": "([{}])",
    "contract": "[{}]",
    "workflow": "[[{}]]",
    "step": "({})",
    "topic": "{{{{{}}}}}",
    "source": "[({})]",
}


@dataclass(frozen=True)
class Node:
    kind: str
    name: str


@dataclass(frozen=True)
class Edge:
    start: Node
    label: str
    end: Node


@dataclass(frozen=True)
class Graph:
    nodes: list[Node]
    edges: list[Edge]

    def mermaid(self) -> str:
        ids = {node: f"n{at}" for at, node in enumerate(self.nodes)}
        lines = [f"  {ids[node]}" + _SHAPES[node.kind].format(_quoted(node.name)) for node in self.nodes]
        lines += [f"  {ids[edge.start]} -- {edge.label} --> {ids[edge.end]}" for edge in self.edges]
        return "\n".join(["flowchart LR", *lines])


def graph(team: Definition) -> Graph:
    edges = list(dict.fromkeys(_edges(team)))
    declared = [Node(kind, name) for kind in ("workflow", "contract", "agent") for name in getattr(team, f"{kind}s")]
    return Graph(list(dict.fromkeys([*declared, *(node for edge in edges for node in (edge.start, edge.end))])), edges)


def _edges(team: Definition) -> Iterator[Edge]:
    def work(name: str) -> Node:
        return Node("contract" if name in team.contracts else "workflow", name)

    topics = [topic for agent in team.agents.values() for topic in agent.emits]

    def heard(pattern: str) -> list[Node]:
        return [Node("topic", topic) for topic in [t for t in topics if overlap([t], [pattern])] or [pattern]]

    for agent in team.agents.values():
        node = Node("agent", agent.name)
        yield from (Edge(work(name), "handled by", node) for name in agent.handles)
        yield from (Edge(node, "reads", Node("source", name)) for name in agent.sources)
        yield from (Edge(node, "emits", Node("topic", topic)) for topic in agent.emits)
        yield from (Edge(node, "delegates", work(name)) for name in agent.delegates)
    for name, contract in team.contracts.items():
        yield from (Edge(topic, "starts", work(name)) for pattern in contract.on for topic in heard(pattern))
        others = {
            "falls back on": contract.recovery.fallback,
            "accepted by": None if contract.accept.by in (PARENT, PERSON) else contract.accept.by,
            "arbitrated by": contract.arbitration and contract.arbitration.arbiter,
        }
        yield from (Edge(work(name), label, Node("agent", who)) for label, who in others.items() if who)
    for name, workflow in team.workflows.items():
        yield from (Edge(work(handled), "handled by", Node("workflow", name)) for handled in workflow.handles)
        for step_name, step in workflow.steps.items():
            node = Node("step", f"{name}.{step_name}")
            before = [Node("step", f"{name}.{other}") for other in sorted(step.waits_for)] or [Node("workflow", name)]
            yield from (Edge(other, "then", node) for other in before)
            if step.wait:
                yield from (Edge(topic, "ends", node) for topic in heard(step.wait.topic))
            else:
                yield Edge(node, "runs", work(step.contract))


def _quoted(text: str) -> str:
    return '"' + "".join(c if c.isalnum() or c in " ._-*" else f"#{ord(c)};" for c in text) + '"'
