"""Evaluation: run cases many times, with effects simulated and caches off, and say how often the result is right."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from catherd.flow import runs
from catherd.harness.messages import Rerun, Usage
from catherd.insight.statistics import fewer, interval, quantile
from catherd.spec.errors import InputError, UsageError, describe, unknown
from catherd.spec.text import read_text
from catherd.spec.threads import invoke
from catherd.spec.values import decode, digest, lenient

if TYPE_CHECKING:
    from catherd.team import Team

ALPHA = 0.05
MAX_TRIALS = 100_000


class Case(msgspec.Struct, forbid_unknown_fields=True):
    input: Any = None
    expected: Any = msgspec.UNSET  # of an object, only the fields that it names are compared
    results: dict[str, Any] = {}  # of simulated effects, by tool or agent
    sources: dict[str, str] = {}


class Trial(msgspec.Struct):
    case: str  # its digest
    run_id: str
    outcome: str  # right, wrong, or why there is no verified result
    seconds: float
    usage: Usage
    score: float | None = None


class Evaluation(msgspec.Struct, kw_only=True):
    name: str
    trials: list[Trial]
    verified: float
    interval: tuple[float, float]  # 95%, of `verified`
    right: float  # verified, and as expected where the case says what to expect
    always: float  # the share of cases that were right every time
    wrong: int  # verified, and not as expected
    score: float | None
    failures: dict[str, int]
    median: float
    p95: float
    usage: Usage

    def chance_against(self, baseline: Evaluation) -> float:
        """The chance of this few right results if nothing had got worse, over the cases that both have."""
        now, before = _by_case(self.trials, ("right",)), _by_case(baseline.trials, ("right",))
        if not (shared := now.keys() & before.keys()):
            raise UsageError("the baseline has none of these cases")
        return fewer((*now[case], *before[case]) for case in sorted(shared))


def read_cases(path: Path) -> list[Case]:
    """One JSON object to a line, or one JSON list of them."""
    text, found = read_text(path), []
    is_list = text.lstrip().startswith("[")
    for number, line in [(1, text)] if is_list else enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                found += msgspec.convert(json.loads(line if is_list else f"[{line}]"), list[Case])
        except (ValueError, RecursionError) as error:
            hint = '; a case is {"input": …, "expected": …} on one line'
            raise UsageError(f"{path.name}:{number + getattr(error, 'lineno', 1) - 1}: {error}{hint}") from None
    if not found:
        raise UsageError(f"{path.name} has no cases")
    for case in found:
        case.sources = {name: str(path.parent / each) for name, each in case.sources.items()}
    return found


async def evaluate(
    team: Team,
    name: str,
    cases: Sequence[Case],
    *,
    repeat: int = 1,
    model: str | None = None,
    scorer: Callable[..., Any] | None = None,
    judge: str | None = None,
    effects: bool = False,
    parallel: int = 4,
) -> Evaluation:
    if not 0 < len(cases) * repeat <= MAX_TRIALS or parallel < 1:
        raise UsageError(f"an evaluation has from 1 to {MAX_TRIALS:,} runs, and at least one at a time")
    twin, places = team.apart(team.store.with_name("evaluations.db")), asyncio.Semaphore(parallel)

    async def request_for(number: int, case: Case) -> Any:
        try:
            request = await twin.request(name, case.input, {"model": model, "sources": case.sources})
        except InputError as error:
            raise InputError([f"case {number}: {problem}" for problem in error.problems]) from None
        for stray in case.results.keys() - (known := {*twin.definition.tools, *twin.definition.agents}):
            raise InputError([f"case {number}: results: {unknown('tool or agent', stray, known)}"])
        request.rerun = Rerun(effects=effects, results=case.results)
        return request

    async def run(request: Any) -> runs.Result:
        return await engine.drive(await engine.submit(runs.new_id(), request, None, sync=False))

    async def score(case: Case, output: Any) -> float | None:
        about = {
            "input": case.input,
            "output": output,
            "expected": None if case.expected is msgspec.UNSET else case.expected,
        }
        if judge:
            asked = await twin.request(judge, about, {})
            asked.rerun = Rerun()
            said = await run(asked)
            found = said.output.get("score") if isinstance(said.output, dict) else None
        elif scorer:
            try:
                found = await invoke(scorer, **about)
            except Exception as error:
                raise UsageError(
                    f"the scorer, which takes input, output and expected, failed: {describe(error)}"
                ) from None
        else:
            return None
        if not isinstance(found, int | float):
            why = f": {said.error.message}" if judge and said.error else ""
            raise UsageError(f"{'the judge gave no `score`' if judge else 'the scorer gave no number'}{why}")
        return float(found)

    async def trial(case: Case, request: Any) -> Trial:
        async with places:
            began, result = time.monotonic(), await run(request)
            made = Trial(
                digest(case.input, case.results, {name: Path(path).name for name, path in case.sources.items()}),
                result.run_id,
                _outcome(case, result),
                time.monotonic() - began,
                result.usage,
            )
            made.score = await score(case, result.output) if result.status == "succeeded" else None
            return made

    async with twin.opened() as engine:
        requests = [await request_for(number, case) for number, case in enumerate(cases, 1)]
        try:
            async with asyncio.TaskGroup() as group:
                trials = [
                    group.create_task(trial(*pair)) for _ in range(repeat) for pair in zip(cases, requests, strict=True)
                ]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
    return _summed(name, [each.result() for each in trials])


def _outcome(case: Case, result: runs.Result) -> str:
    if result.basis != "verified":
        return result.error.code if result.error else result.basis or result.status
    return (
        "right" if case.expected is msgspec.UNSET or _fits(result.output, decode(lenient(case.expected))) else "wrong"
    )


def _fits(output: Any, expected: Any) -> bool:
    if isinstance(expected, dict) and isinstance(output, dict):
        return all(name in output and _fits(output[name], value) for name, value in expected.items())
    if isinstance(expected, list) and isinstance(output, list):
        return len(output) == len(expected) and all(map(_fits, output, expected, strict=True))
    return digest(output) == digest(expected)


def _by_case(trials: Sequence[Trial], good: tuple[str, ...]) -> dict[str, tuple[int, int]]:
    """Each case's successes and trials."""
    hits = Counter(trial.case for trial in trials if trial.outcome in good)
    return {case: (hits[case], count) for case, count in Counter(trial.case for trial in trials).items()}


def _summed(name: str, trials: list[Trial]) -> Evaluation:
    outcomes, right = Counter(trial.outcome for trial in trials), _by_case(trials, ("right",)).values()
    scores, seconds = [t.score for t in trials if t.score is not None], [t.seconds for t in trials]
    return Evaluation(
        name=name,
        trials=trials,
        verified=(outcomes["right"] + outcomes["wrong"]) / len(trials),
        interval=interval(list(_by_case(trials, ("right", "wrong")).values())),
        right=outcomes["right"] / len(trials),
        always=sum(hits == count for hits, count in right) / len(right),
        wrong=outcomes["wrong"],
        score=sum(scores) / len(scores) if scores else None,
        failures={cause: count for cause, count in outcomes.most_common() if cause not in ("right", "wrong")},
        median=quantile(seconds, 0.5) or 0.0,
        p95=quantile(seconds, 0.95) or 0.0,
        usage=sum((trial.usage for trial in trials), Usage()),
    )
