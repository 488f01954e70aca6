"""Verification: an output counts only if it fits its schema and passes every check."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

from catherd.harness.alerts import note_rejection
from catherd.harness.evidence import evidence, load_tables
from catherd.harness.grounding import Grounding
from catherd.harness.messages import CheckResult, Verdict
from catherd.harness.task import Task
from catherd.spec.code import signature
from catherd.spec.contract import VERIFYING, Check, Contract
from catherd.spec.errors import Failure, UsageError, describe
from catherd.spec.expression import ExpressionError, expression
from catherd.spec.guards import guarded
from catherd.spec.limits import SIZE
from catherd.spec.threads import in_thread, invoke
from catherd.spec.values import brief, plain


@dataclass(frozen=True)
class Answer:
    """An output, with what its agent says about it."""

    output: Any
    summary: str | None = None
    confidence: float | None = None


async def verify(task: Task, contract: Contract, key: str, answer: Answer) -> Verdict:
    """Judge an answer, once. The verdict is journaled, so a resumed task does not depend on the sources staying put."""
    task.step = "verification"
    if (verdict := task.mailbox.get(key, Verdict)) is None:
        task.guard()
        try:
            output, checks = await _judge(task, contract, answer.output)
        except UsageError as error:
            raise Failure("bad_source", str(error)) from None
        sure = answer.confidence
        is_share = isinstance(sure, int | float) and not isinstance(sure, bool) and 0 <= sure <= 1
        # An agent's own summary would be a way round the guards.
        summary = brief(answer.summary, 1000) if answer.summary and not contract.guards else None
        verdict = Verdict(output=output, checks=checks, summary=summary, confidence=sure if is_share else None)
        task.mailbox.write(key, "verdict", verdict)
        if verdict.failed:
            note_rejection(task, complaint(verdict))
    if task.accept and not verdict.failed:
        await task.accept(task, contract, key, verdict)
    task.checks = verdict.checks
    return verdict


def complaint(verdict: Verdict) -> str:
    return "; ".join(f"{r.check}: {r.detail}" if r.detail else f"{r.check} is false" for r in verdict.failed)


def rejection(verdict: Verdict) -> Failure:
    return Failure("invalid_output" if verdict.failed[-1].check == "schema" else "check_failed", complaint(verdict))


async def _judge(task: Task, contract: Contract, output: Any) -> tuple[Any, list[CheckResult]]:
    try:
        output = plain(output, contract.limits.size or SIZE)
    except ValueError as error:
        return None, [CheckResult(check="schema", ok=False, detail=f"output {error}")]
    results = [_was_called(task, name) for name in contract.must_call]
    seen: dict[str, Any] = {}
    if contract.checks or contract.grounding or contract.must_emit:
        grounding, seen = Grounding("output", contract.grounding), evidence(task)
        cel = [expression(check.cel, VERIFYING) for check in contract.checks if check.cel]
        await load_tables(task, [*cel, *(rule.source for rule in grounding.rules)])
        output, grounded = grounding.apply(output, seen)
        results += grounded
    if contract.guards:
        try:
            output = await task.attend(
                in_thread(partial(guarded, contract.guards, "output", output, task.run.workshop.env))
            )
        except ValueError as error:
            return None, [CheckResult(check="guard", ok=False, detail=f"output {error}")]
    problems = contract.output.problems(output, "output")
    results.append(CheckResult(check="schema", ok=not problems, detail="; ".join(problems) or None))
    for check in () if problems else contract.checks:
        results.append(await _check(task, contract, check, seen | {"output": output}))
    for topic, condition in () if problems else contract.must_emit.items():
        if not any(call.ok and call.tool == "emit" and call.args["topic"] == topic for call in task.calls.values()):
            rule = Check(cel=f"!({expression(condition, VERIFYING).text})", message=f"emit {topic} first")
            results.append(await _check(task, contract, rule, seen | {"output": output}))
    return output, results


def _was_called(task: Task, name: str) -> CheckResult:
    made = [call for call in task.calls.values() if call.tool == name]
    detail = f"call {name} first" + (f" (its last call failed: {brief(made[-1].error)})" if made else "")
    ok = any(call.ok for call in made)
    return CheckResult(check=f"must_call {name}", ok=ok, detail=None if ok else detail)


async def _check(task: Task, contract: Contract, check: Check, seen: dict[str, Any]) -> CheckResult:
    try:
        if check.python:
            found = await task.attend(invoke(check.python, **_arguments(contract, check, seen)))
        else:
            found = expression(str(check.cel), VERIFYING).holds(seen)
    except Failure:
        raise
    except ExpressionError as error:
        found = f"cannot be evaluated: {error}"
    except Exception as error:
        found = describe(error)
    # Only True passes, so that a check which forgets to return cannot wave an answer through.
    detail = (
        found
        if isinstance(found, str)
        else check.message
        if found in (True, False)
        else f"returned {found!r}, not True"
    )
    return CheckResult(
        check=str(check), ok=found is True, detail=None if found is True else detail and brief(detail, 1000)
    )


def _arguments(contract: Contract, check: Check, seen: dict[str, Any]) -> dict[str, Any]:
    """A Python check takes, by name, whichever variables it wants. One of any other name is the output."""
    names = [name for name, p in signature(check.python or print).parameters.items() if p.default is p.empty]
    given = {name: seen[name] if name == "sources" else copy.deepcopy(seen.get(name, seen["output"])) for name in names}
    schemas = {
        name: contract.input if name == "input" else contract.output
        for name in names
        if name not in ("sources", "calls", "results")
    }
    return given | {name: schema.build(given[name]) for name, schema in schemas.items()}
