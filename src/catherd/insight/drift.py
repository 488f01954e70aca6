"""Drift: has a field of a contract's output shifted, against a baseline period?"""

import time
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import msgspec

from catherd.flow import runs
from catherd.flow.deliveries import DRIFT
from catherd.harness.messages import Message, RunMessage
from catherd.insight.facts import Reader
from catherd.insight.statistics import fisher, kolmogorov, quantile
from catherd.spec.values import brief, decode
from catherd.spec.watch import Watch

if TYPE_CHECKING:
    from catherd.team import Team

MAX_LABELS = 20
FEWEST = 10  # outputs in each period
MISSING, OTHERS = "(missing)", "(all others)"


class Drift(msgspec.Struct):
    contract: str
    field: str
    before: int  # outputs in the baseline
    after: int
    shifted: bool = False
    p: float | None = None  # corrected for the number of labels and fields; None where there are too few outputs
    change: str = ""


async def watch(team: Team) -> list[Drift]:
    """Test each watched field. Only verified outputs count: a default answer or a person's is not the agent's."""
    watches = {name: each.watch for name, each in team.definition.contracts.items() if each.watch}
    if not watches:
        return []
    now = time.time()
    seen: dict[tuple[str, str], tuple[list[Any], list[Any]]] = {
        (name, field): ([], []) for name, each in watches.items() for field in each.fields
    }
    async with team.opened() as engine:
        since = now - max(each.period + each.baseline for each in watches.values())
        async for fact in Reader(engine.database).facts(since, now, ["report"]):
            each = watches.get(fact.contract)
            is_counted = fact.kind == "report" and fact.outcome == "verified" and not fact.is_rerun
            if each and is_counted and fact.at >= now - each.period - each.baseline:
                output = decode(fact.output)
                for field in each.fields:
                    seen[fact.contract, field][fact.at >= now - each.period].append(pick(output, field))
    return [compare(name, field, *periods, watches[name]) for (name, field), periods in seen.items()]


async def alert(team: Team) -> list[Drift]:
    """A shift is an event, and so a run, which is durable and happens once however many processes keep watch."""
    async with team.opened() as engine:
        found = await watch(team)
        for each in (each for each in found if each.shifted):
            period = time.time() // cast(Watch, team.definition.contracts[each.contract].watch).period
            key, text = (
                f"drift:{each.contract}:{each.field}:{period:.0f}",
                f"{each.contract}.{each.field}: {each.change}",
            )
            about = {"contract": each.contract, "field": each.field}
            event = Message(id=key, kind="event", topic=DRIFT, payload=about | {"message": text}, hops=1)
            request = RunMessage(name=DRIFT, input=about, user="catherd", event=event)
            await engine.drive(await engine.submit(runs.new_id(), request, key, sync=True))
    return found


def pick(output: Any, field: str) -> list[Any]:
    """The values at a dotted path. A list on the way gives all of its items."""
    found = [output]
    for part in filter(None, f".{field}.".removeprefix(".output.").split(".")):
        inner = (item for value in found for item in (value if isinstance(value, list) else [value]))
        found = [item[part] for item in inner if isinstance(item, dict) and part in item]
    return [item for value in found for item in (value if isinstance(value, list) else [value])]


def compare(contract: str, field: str, before: Sequence[list[Any]], after: Sequence[list[Any]], rule: Watch) -> Drift:
    """Each output counts once, however many values it has, since those of one output are not independent."""
    found = Drift(contract, field, len(before), len(after))
    if min(len(before), len(after)) < FEWEST:
        found.change = f"too few outputs to tell; each period needs {FEWEST}"
        return found
    numbers = [[sum(own) / len(own) for own in (_numbers(v) for v in period) if own] for period in (before, after)]
    is_measure = all(numbers) and len({*numbers[0], *numbers[1]}) > MAX_LABELS
    old, new = _labels(before, after, is_measure)
    tests = []
    for label in old.keys() | new.keys():
        was, now = old[label] / len(before), new[label] / len(after)
        chance = fisher(new[label], len(after), old[label], len(before))
        tests.append((chance, abs(now - was), now > was, f"{label} went from {was:.0%} to {now:.0%}"))
    if is_measure:
        gap, chance = kolmogorov(*numbers)
        old_range, new_range = ("/".join(f"{quantile(n, q):.4g}" for q in (0.1, 0.5, 0.9)) for n in numbers)
        tests.append((chance, gap, True, f"p10/median/p90 went from {old_range} to {new_range}"))
    # Bonferroni's correction, so that `alpha` holds for the contract as a whole.
    count = len(tests) * len(rule.fields)
    chance, size, _, found.change = min(tests, key=lambda t: (t[1] < rule.least, float(f"{t[0]:.6g}"), not t[2], t[3]))
    found.p = min(1.0, chance * count)
    found.shifted = found.p < rule.alpha and size >= rule.least
    return found


def _numbers(values: list[Any]) -> list[float]:
    return [value for value in values if isinstance(value, int | float) and not isinstance(value, bool)]


def _labels(before: Sequence[list[Any]], after: Sequence[list[Any]], is_measure: bool) -> list[Counter[str]]:
    """How many outputs of each period have each label."""

    def of(values: list[Any]) -> set[str]:
        if is_measure and _numbers(values):
            return set()
        whole = (int(v) if isinstance(v, float) and v.is_integer() else v for v in values)
        return {brief(value, 80) for value in whole} or {MISSING}

    periods = [[of(values) for values in period] for period in (before, after)]
    everything = Counter(label for period in periods for own in period for label in own)
    common = {label for label, _ in everything.most_common(MAX_LABELS)}
    return [
        Counter(label for own in period for label in {each if each in common else OTHERS for each in own})
        for period in periods
    ]
