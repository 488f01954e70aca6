"""What a period's runs cost, and why they failed."""

import re
import time
from itertools import pairwise
from typing import Literal

import msgspec

from catherd.insight.facts import Fact, Reader
from catherd.spec.values import brief
from catherd.store.database import Database

By = Literal["contract", "agent", "model", "tool", "day"]
EXAMPLES = 3
_PARTICULAR = re.compile(r"""(["']).*?\1|\w*\d[\w.,:-]*""")


class Spent(msgspec.Struct):
    model_calls: float = 0
    tokens: float = 0
    cost: float = 0.0
    unpriced: float = 0  # the calls whose cost is unknown, and so not in `cost`


class Spending(msgspec.Struct):
    name: str
    now: Spent = msgspec.field(default_factory=Spent)
    before: Spent = msgspec.field(default_factory=Spent)  # in the period before, or on the day before


class Cause(msgspec.Struct):
    code: str
    contract: str
    agent: str
    message: str  # of the newest
    count: int = 0
    runs: list[str] = []  # the newest few


async def cost(database: Database, by: By, seconds: float) -> list[Spending]:
    """A model call counts for the tools that it asked for, in equal parts."""
    since, rows = time.time() - seconds, dict[str, Spending]()
    async for fact in Reader(database).facts(since - seconds * (by != "day"), kinds=["reply"]):
        for name in (names := _groups(fact, by)):
            row = rows.setdefault(name, Spending(name))
            spent, share = row.now if fact.at >= since else row.before, 1 / len(names)
            spent.model_calls += share
            spent.tokens += share * (fact.input_tokens + fact.output_tokens)
            spent.cost += share * (fact.cost or 0)
            spent.unpriced += share * (fact.cost is None)
    if by != "day":
        return sorted(rows.values(), key=lambda row: (-row.now.cost, -row.now.tokens, row.name))
    days = [rows[name] for name in sorted(rows)]
    for earlier, later in pairwise(days):
        later.before = earlier.now
    return days


def _groups(fact: Fact, by: By) -> list[str]:
    if by == "tool":
        return [brief(name, 64) for name in fact.tools] or ["(no tool)"]
    day = time.strftime("%Y-%m-%d", time.gmtime(fact.at))
    return [{"contract": fact.contract, "agent": fact.agent, "model": fact.name, "day": day}[by]]


async def failures(database: Database, seconds: float) -> list[Cause]:
    """Counted in the task where each began, even if a default or a coordinator made up for it. The commonest first."""
    found: dict[object, Cause] = {}
    async for fact in Reader(database).facts(time.time() - seconds, kinds=["failed"]):
        if (error := fact.error) and error.task == fact.task and error.code != "cancelled" and not fact.is_rerun:
            checks = [result.check for result in fact.checks if not result.ok and error.code == "check_failed"]
            key = error.code, fact.contract, fact.agent, *(checks or [_PARTICULAR.sub("…", error.message)[:80]])
            cause = found.setdefault(key, Cause(error.code, fact.contract, fact.agent, ""))
            cause.count, cause.message = cause.count + 1, error.message
            cause.runs = [fact.run, *(each for each in cause.runs if each != fact.run)][:EXAMPLES]
    return sorted(found.values(), key=lambda cause: -cause.count)
