"""Prometheus metrics on three planes: messages, agents and decisions.

They are read from the store when they are scraped. So they cover every process, and cost the loop nothing.
"""

import asyncio
import time
from typing import TYPE_CHECKING, Any, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from catherd.harness.messages import Basis
from catherd.insight import drift
from catherd.insight.facts import SLACK, Fact, Reader
from catherd.insight.hindsight import DRIFT_EVERY
from catherd.insight.load import STATES, Count, Load, load
from catherd.spec.access import ReviewKind
from catherd.spec.values import brief

if TYPE_CHECKING:
    from catherd.team import Team

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 30, 60, 120, 300, 900, 3600, 86400)


def process_text() -> bytes:
    """This process's memory and CPU: all that a worker has to add to what the server reads from the store."""
    ProcessCollector(registry=(registry := CollectorRegistry()))
    return generate_latest(registry)


class Metrics:
    """Counts from the moment that it is made."""

    def __init__(self, team: Team) -> None:
        self._team, self._lock, self._registry = team, asyncio.Lock(), CollectorRegistry()
        self._since, self._drift_at = time.time(), 0.0
        self._seen: set[tuple[int, float]] = set()

        def metric(kind: Any, name: str, meaning: str, *labels: str) -> Any:
            more = {"buckets": SECONDS} if kind is Histogram else {}
            return kind(name, meaning, labels, namespace="catherd", registry=self._registry, **more)

        self._messages = metric(Counter, "messages", "Tasks, reports and events sent.", "contract", "kind")
        self._failures = metric(Counter, "task_failures", "Failures, where they began.", "contract", "cause")
        self._task_time = metric(Histogram, "task_duration_seconds", "From a task to its report.", "contract")
        self._run_time = metric(Histogram, "run_duration_seconds", "From a request to its report.", "name")
        self._unfinished = metric(Gauge, "unfinished_runs", "Runs that have not ended.", "status")

        self._tasks = metric(Gauge, "agent_tasks", "Open tasks. The queued ones are the backlog.", "agent", "state")
        self._backlog_age = metric(Gauge, "agent_backlog_age_seconds", "The longest wait in the queue.", "agent")
        self._models = metric(Counter, "model_calls", "Model calls.", "agent", "model", "outcome")
        self._model_time = metric(Histogram, "model_duration_seconds", "The time of a model call.", "agent", "model")
        self._tokens = metric(Counter, "tokens", "Tokens used.", "agent", "model", "direction")
        self._cost = metric(Counter, "cost_dollars", "Money spent on models with a known price.", "agent", "model")
        self._tools = metric(Counter, "tool_calls", "Tool calls.", "agent", "tool", "outcome")
        self._tool_time = metric(Histogram, "tool_duration_seconds", "The time of a tool call.", "tool")

        self._outcomes = metric(Counter, "task_outcomes", "Reports, by basis or failed.", "contract", "outcome")
        self._runs = metric(Counter, "run_outcomes", "Runs, by basis or failed.", "name", "outcome")
        self._checks = metric(Counter, "checks", "Checks made.", "contract", "check", "outcome")
        self._attempts = metric(Counter, "failed_attempts", "Attempts that failed.", "agent", "cause")
        self._reviews = metric(Counter, "reviews", "Reviews opened.", "kind")
        self._decisions = metric(Counter, "decisions", "Reviews decided or expired.", "kind", "outcome")
        self._open = metric(Gauge, "open_reviews", "Reviews that wait for a person.", "kind")
        self._open_age = metric(Gauge, "open_review_age_seconds", "The longest wait for a person.", "kind")
        self._drift = metric(Gauge, "drift", "1 while a watched field has shifted.", "contract", "field")

        # Prometheus sees no increase in a series that is born at 1.
        for name, (contract, _) in team.definition.runnable.items():
            for outcome in (*get_args(Basis), "failed"):
                self._outcomes.labels(contract.name, outcome)
                self._runs.labels(name, outcome)

    async def text(self) -> bytes:
        async with self._lock, self._team.opened() as engine:
            now, seen = await engine.database.read(lambda tx: tx.now), set()
            # The last few seconds are read again, since a record can be committed after a later one.
            fresh: set[tuple[int, float]] = set()
            try:
                async for fact in Reader(engine.database).facts(self._since):
                    if (mark := (fact.id, fact.at)) not in self._seen:
                        self._count(fact)
                        fresh.add(mark)
                    if fact.at >= now - SLACK:
                        seen.add(mark)
            finally:  # a scrape that is given up must not count its records twice
                self._seen |= fresh
            self._since, self._seen = max(self._since, now - SLACK), seen
            self._measure(await engine.database.read(load))
            if now - self._drift_at > DRIFT_EVERY:
                for found in await drift.watch(self._team):
                    self._drift.labels(found.contract, found.field).set(found.shifted)
                self._drift_at = now
        lines = generate_latest(self._registry).splitlines(keepends=True)
        return b"".join(line for line in lines if not _is_birthday(line)) + process_text()

    def _count(self, fact: Fact) -> None:
        agent, outcome = fact.agent, "failed" if fact.error else fact.outcome
        if fact.kind in ("task", "report", "event"):
            self._messages.labels(fact.contract, fact.kind).inc()
        match fact.kind:
            case "report" if not fact.is_rerun:
                self._outcomes.labels(fact.contract, outcome).inc()
                self._task_time.labels(fact.contract).observe(fact.seconds)
                if fact.error and fact.error.task == fact.task:
                    self._failures.labels(fact.contract, fact.outcome).inc()
            case "run" if not fact.is_rerun:
                self._runs.labels(fact.name, outcome).inc()
                self._run_time.labels(fact.name).observe(fact.seconds)
            case "model":
                self._models.labels(agent, fact.name, outcome).inc()
                self._model_time.labels(agent, fact.name).observe(fact.seconds)
                self._tokens.labels(agent, fact.name, "input").inc(fact.input_tokens)
                self._tokens.labels(agent, fact.name, "output").inc(fact.output_tokens)
                self._cost.labels(agent, fact.name).inc(fact.cost or 0)
            case "tool":
                # A model can make up any number of names.
                is_made_up = outcome == "refused" and fact.name not in self._team.definition.tools
                self._tools.labels(agent, "unknown" if is_made_up else fact.name, outcome).inc()
                if outcome in ("ok", "failed"):
                    self._tool_time.labels(fact.name).observe(fact.seconds)
            case "check":
                self._checks.labels(fact.contract, brief(" ".join(fact.name.split()), 100), outcome).inc()
            case "attempt":
                self._attempts.labels(agent, fact.outcome).inc()
            case "review":
                self._reviews.labels(fact.name).inc()
            case "decision":
                self._decisions.labels(fact.name, outcome).inc()

    def _measure(self, now: Load) -> None:
        team = self._team.definition
        self._tasks.clear()
        self._backlog_age.clear()
        for agent in {*team.agents, *team.workflows, *(agent for agent, _ in now.tasks)}:
            for state in STATES:
                self._tasks.labels(agent, state).set(now.tasks.get((agent, state), Count()).number)
            self._backlog_age.labels(agent).set(now.tasks.get((agent, "queued"), Count()).oldest)
        for status in ("running", "waiting"):
            self._unfinished.labels(status).set(now.runs.get(status, Count()).number)
        for kind in get_args(ReviewKind):
            number, oldest = now.reviews.get(kind, Count())
            self._open.labels(kind).set(number)
            self._open_age.labels(kind).set(oldest)


def _is_birthday(line: bytes) -> bool:
    """The client adds a `_created` series to each counter, and can be told not to only for the whole process."""
    name = line.split(b" ")[2] if line.startswith(b"#") else line.partition(b"{")[0]
    return name.endswith(b"_created")
