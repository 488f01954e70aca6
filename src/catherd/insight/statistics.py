"""The few statistics that evaluation and drift need. The tests are exact where samples are small."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence

Z = 1.959964  # 95%


def quantile(values: Iterable[float], share: float) -> float | None:
    ordered = sorted(values)
    return ordered[max(0, math.ceil(share * len(ordered)) - 1)] if ordered else None


def interval(cases: Sequence[tuple[int, int]]) -> tuple[float, float]:
    """Wilson's 95% interval of a rate, from each case's successes and trials.

    Repeats of one case are not independent, so the trials count for less the more that the cases differ.
    """
    hits, trials = sum(k for k, _ in cases), float(sum(n for _, n in cases))
    if not trials:
        return 0.0, 1.0
    rate, size = hits / trials, len(cases)
    if size > 1:
        variance = size / (size - 1) * sum((k - rate * n) ** 2 for k, n in cases) / trials**2
        if rate in (0, 1):
            trials = size  # nothing shows that the repeats tell more than one trial does
        elif variance:
            trials = min(trials, max(size, rate * (1 - rate) / variance))
    middle = (rate + Z**2 / (2 * trials)) / (1 + Z**2 / trials)
    reach = Z * math.sqrt(rate * (1 - rate) / trials + Z**2 / (4 * trials**2)) / (1 + Z**2 / trials)
    return (0.0 if rate == 0 else middle - reach), (1.0 if rate == 1 else middle + reach)


def fisher(hits: int, size: int, other_hits: int, other_size: int) -> float:
    """Fisher's exact test, two-sided: the chance of two shares this far apart if nothing differs."""
    first, chances = _shares(hits + other_hits, size, other_size)
    return min(1.0, sum(chance for chance in chances if chance <= chances[hits - first] * (1 + 1e-7)))


def fewer(pairs: Iterable[tuple[int, int, int, int]]) -> float:
    """The chance of this few successes in all, if each case is as easy now as it was before.

    Each pair is a case's successes and trials now, then before. It is Fisher's test with the cases as strata.
    """
    total, seen = [1.0], 0
    for hits, size, other_hits, other_size in pairs:
        first, chances = _shares(hits + other_hits, size, other_size)
        seen += hits - first
        if len(chances) > 1:
            before, total = total, [0.0] * (len(total) + len(chances) - 1)
            for more, chance in enumerate(chances):
                for at, earlier in enumerate(before, more):
                    total[at] += earlier * chance
    return min(1.0, sum(total[: seen + 1]))


def kolmogorov(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    """The two-sample Kolmogorov-Smirnov test: the widest gap between the distributions, and its chance."""
    a, b = sorted(first), sorted(second)
    gap = max(abs(bisect_right(a, x) / len(a) - bisect_right(b, x) / len(b)) for x in {*a, *b})
    scaled = gap * math.sqrt(len(a) * len(b) / (len(a) + len(b)))
    if scaled < 0.3:
        return gap, 1.0
    return gap, min(1.0, 2 * sum((-1.0) ** (k - 1) * math.exp(-2 * (k * scaled) ** 2) for k in range(1, 30)))


def _shares(hits: int, size: int, other_size: int) -> tuple[int, list[float]]:
    """The fewest of the hits that can fall to the first sample, and the chance of each number from there on."""

    def ways(n: int, k: int) -> float:
        return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)

    first, everything = max(0, hits - other_size), ways(size + other_size, hits)
    numbers = range(first, min(hits, size) + 1)
    return first, [math.exp(ways(size, k) + ways(other_size, hits - k) - everything) for k in numbers]
