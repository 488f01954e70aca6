"""The three planes as series and tables, for charts that need no other service."""

import math
from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Any

from catherd.insight.facts import Fact, Reader
from catherd.insight.load import STATES, Count, load
from catherd.insight.metrics import process_text
from catherd.insight.statistics import quantile
from catherd.spec.errors import UsageError

if TYPE_CHECKING:
    from catherd.team import Team

MAX_SERIES = 8
MAX_BUCKETS = 1000
Row = dict[int, Counter[float]]  # for each bucket, how often each value came
CHARTS = {
    "messages": {"Tasks by contract": "count", "Task time, p95": "seconds", "Failures by cause": "count"},
    "agents": {"Model calls by agent": "count", "Model time, p95": "seconds", "Tokens": "tokens", "Cost": "cost"},
    "decisions": {"Outcomes": "count", "Failed checks": "count", "Reviews": "count"},
}


async def planes(team: Team, seconds: float = 3600, buckets: int = 60) -> dict[str, Any]:
    """The last `seconds`, in equal buckets. A chart in seconds holds each bucket's p95, and any other its sum."""
    if not 0 < seconds < math.inf or not 1 <= buckets <= MAX_BUCKETS:
        raise UsageError(f"a chart covers more than 0 seconds, in 1 to {MAX_BUCKETS:,} buckets")
    points: dict[str, dict[str, Row]] = defaultdict(lambda: defaultdict(lambda: defaultdict(Counter)))
    outcomes: dict[str, Counter[str]] = defaultdict(Counter)
    async with team.opened() as engine:
        now, at_hand = await engine.database.read(lambda tx: (tx.now, load(tx)))
        step = seconds / buckets
        since = (now // step + 1) * step - seconds
        async for fact in Reader(engine.database).facts(since, since + seconds):
            for title, label, value in _points(fact):
                points[title][label][min(int((fact.at - since) / step), buckets - 1)][value] += 1
            if fact.kind == "report" and not fact.is_rerun:
                outcomes[fact.contract]["failed" if fact.error else fact.outcome] += 1

    def p95(title: str, label: str) -> float | None:
        return _p95(sum(points[title].get(label, {}).values(), Counter()))

    kinds = ("verified", "degraded", "person", "failed")
    agents = sorted({*team.definition.agents, *(agent for agent, _ in at_hand.tasks)})
    memory = [line.split()[1] for line in process_text().splitlines() if line.startswith(b"process_resident_memory")]
    tables = {
        "messages": [
            _table(
                "Contracts",
                ("contract", "reports", "failed", "p95 seconds"),
                [(name, n.total(), n["failed"], p95("Task time, p95", name)) for name, n in sorted(outcomes.items())],
            )
        ],
        "agents": [
            _table(
                "Agents now",
                ("agent", *STATES, "model p95 seconds"),
                [
                    (
                        name,
                        *(at_hand.tasks.get((name, s), Count()).number for s in STATES),
                        p95("Model time, p95", name),
                    )
                    for name in agents
                ],
            ),
            _table("This process", ("memory, MB",), [(round(float(size) / 1e6),) for size in memory]),
        ],
        "decisions": [
            _table(
                "Outcomes", ("contract", *kinds), [(c, *(n[k] for k in kinds)) for c, n in sorted(outcomes.items())]
            ),
            _table(
                "Open reviews",
                ("kind", "open", "longest wait, seconds"),
                [(kind, number, round(oldest)) for kind, (number, oldest) in sorted(at_hand.reviews.items())],
            ),
        ],
    }
    return {
        "times": [since + at * step for at in range(buckets)],
        "step": step,
        "planes": [
            {
                "name": name,
                "charts": [
                    {"title": title, "unit": unit, "series": _series(points[title], unit, buckets)}
                    for title, unit in charts.items()
                ],
                "tables": tables[name],
            }
            for name, charts in CHARTS.items()
        ],
    }


def _points(fact: Fact) -> list[tuple[str, str, float]]:
    match fact.kind:
        case "task":
            return [("Tasks by contract", fact.contract, 1)]
        case "report" if not fact.is_rerun:
            began_here = bool(fact.error and fact.error.task == fact.task)
            return [
                ("Task time, p95", fact.contract, round(fact.seconds, 3)),
                ("Outcomes", "failed" if fact.error else fact.outcome, 1),
                *[("Failures by cause", fact.outcome, 1)] * began_here,
            ]
        case "model":
            return [
                ("Model calls by agent", fact.agent, 1),
                ("Model time, p95", fact.agent, fact.seconds),
                ("Tokens", fact.agent, fact.input_tokens + fact.output_tokens),
                *([("Cost", fact.agent, fact.cost)] if fact.cost else []),
            ]
        case "check" if fact.outcome == "failed":
            return [("Failed checks", fact.contract, 1)]
        case "review":
            return [("Reviews", f"{fact.name} opened", 1)]
        case "decision":
            return [("Reviews", f"{fact.name} {fact.outcome}", 1)]
    return []


def _p95(counts: Counter[float]) -> float | None:
    return quantile(counts.elements(), 0.95)


def _series(points: dict[str, Row], unit: str, buckets: int) -> dict[str, list[float | None]]:
    labels = sorted(points, key=lambda label: -sum(map(Counter.total, points[label].values())))
    values: dict[str, list[Counter[float]]] = defaultdict(lambda: [Counter() for _ in range(buckets)])
    for rank, label in enumerate(labels):
        for bucket, counts in points[label].items():
            values[label if rank < MAX_SERIES else "all others"][bucket].update(counts)
    return {
        label: [_p95(each) if unit == "seconds" else sum(v * n for v, n in each.items()) for each in row]
        for label, row in sorted(values.items())
    }


def _table(title: str, columns: tuple[str, ...], rows: list[tuple[Any, ...]]) -> dict[str, Any]:
    return {"title": title, "columns": list(columns), "rows": [list(row) for row in rows]}
