"""One task, several agents. Where they differ, rules decide from the reports alone, then an arbiter, then a person."""

from collections.abc import Callable
from typing import Any

from catherd.flow.children import Children
from catherd.harness.messages import Report, Value, Verdict
from catherd.harness.reviews import decision, raise_review
from catherd.harness.task import Passed, Task
from catherd.spec.contract import Contract
from catherd.spec.errors import Failure
from catherd.spec.expression import ExpressionError, expression
from catherd.spec.roles import ARBITRATE
from catherd.spec.together import Arbitration
from catherd.spec.values import brief, digest

Reports = dict[str, Report]


class Ruling(Value):
    winner: str | None  # None where a person gave an output of their own
    reasons: list[str]


async def arbitrate(task: Task, contract: Contract, rules: Arbitration) -> Verdict:
    children, ended = Children(task), {}
    for agent in rules.agents:
        children.send(agent, contract.name, agent, task.message.input, optional=True, tentative=True, rival=True)
    while children.open:
        name, ended[name] = await children.next()
    task.step, reasons = "the arbitration", list[str]()
    reports = {agent: ended[agent] for agent in rules.agents}
    for agent, report in reports.items() if rules.sources is not None else ():
        if used := _sources_used(task, contract, agent, report) - set(rules.sources or ()):
            reasons.append(f"{agent} used a source that is not allowed: {', '.join(sorted(used))}")
            reports = {other: each for other, each in reports.items() if other != agent}
    reports = _by_rule(reports, rules, reasons)
    if not reports:
        errors = [report.error for report in ended.values() if report.error]
        raise Passed(errors[0]) if len(errors) == len(ended) else Failure("check_failed", "; ".join(reasons))
    winner = next(iter(reports)) if _agree(reports) else await _by_arbiter(task, contract, rules, reports, reasons)
    output: Any = reports[winner].output if winner else await _by_person(task, contract, reports, reasons)
    winner = winner or next(
        (agent for agent, report in reports.items() if digest(report.output) == digest(output)), None
    )
    if "ruling" not in task.mailbox.records:
        task.mailbox.write("ruling", "ruling", Ruling(winner=winner, reasons=reasons))
    if winner is None:
        return Verdict(output=output, checks=[], summary=reasons[-1], basis="person")
    task.agent, won = winner, reports[winner]
    return Verdict(
        output=output, checks=won.checks, summary=won.summary, confidence=won.confidence, basis=won.basis or "verified"
    )


def _sources_used(task: Task, contract: Contract, name: str, report: Report) -> set[str]:
    """What is preloaded counts, and so does all that a tool could reach through its context unseen."""
    team = task.run.definition
    granted, tools = team.granted_sources(team.agents[name], contract), [team.tools.get(each) for each in report.tools]
    is_unseen = any(tool and not tool.choices and (tool.context or tool.sandbox) for tool in tools)
    return {*report.sources, *(each for each in granted if is_unseen or each in team.agents[name].preload)}


def _agree(reports: Reports) -> bool:
    return len({digest(report.output) for report in reports.values()}) == 1


def _by_rule(reports: Reports, rules: Arbitration, reasons: list[str]) -> Reports:
    def keep(is_kept: Callable[[Report], bool], why: Callable[[Report], str]) -> Reports:
        reasons.extend(f"{agent} {why(report)}" for agent, report in reports.items() if not is_kept(report))
        return {agent: report for agent, report in reports.items() if is_kept(report)}

    reports = keep(lambda report: not report.error, lambda report: f"failed: {report.summary}")
    if any(report.basis == "verified" for report in reports.values()):
        reports = keep(lambda report: report.basis == "verified", lambda report: "did not pass the checks")
    ages = [_freshness(report, rules) for report in reports.values()]
    if reports and not _agree(reports) and None not in ages and len({isinstance(age, str) for age in ages}) == 1:
        newest = max(ages)
        reports = keep(
            lambda r: _freshness(r, rules) == newest,
            lambda r: f"had older data ({_freshness(r, rules)} against {newest})",
        )
    if len(reports) > 1 and _agree(reports):
        reasons.append(f"{', '.join(reports)} agree")
    return reports


def _freshness(report: Report, rules: Arbitration) -> Any:
    """The contract's own measure, or else the age of the oldest source that the report rests on."""
    if not rules.freshness:
        return min((version["modified"] for version in report.sources.values()), default=None)
    try:
        found = expression(rules.freshness, ("output",)).evaluate({"output": report.output})
    except ExpressionError:
        return None
    return found if isinstance(found, int | float | str) else None


async def _by_arbiter(
    task: Task, contract: Contract, rules: Arbitration, reports: Reports, reasons: list[str]
) -> str | None:
    if not rules.arbiter:
        return None
    rivals = [
        {"agent": a, "output": r.output, "summary": r.summary, "sources": list(r.sources)} for a, r in reports.items()
    ]
    children, given = Children(task), {"objective": contract.objective, "input": task.message.input, "reports": rivals}
    children.send(
        f"{ARBITRATE}:{rules.arbiter}", f"{ARBITRATE}:{rules.arbiter}", None, given, optional=True, tentative=True
    )
    _, report = await children.next()
    said = f"could not decide: {report.summary}" if report.error else "chose {agent}: {reason}".format(**report.output)
    reasons.append(f"the arbiter {rules.arbiter} {brief(said, 1000)}")
    return None if report.error else str(report.output["agent"])


async def _by_person(task: Task, contract: Contract, reports: Reports, reasons: list[str]) -> Any:
    offered = "; ".join(f"{agent}: {brief(report.output, 1000)}" for agent, report in reports.items())
    question = f"The agents of {task.id} differ, and no rule decides. Give the right output. {offered}"
    made = await decision(
        task, raise_review(task, f"ruling:{task.id}", "escalation", question, schema=contract.output.json)
    )
    if not made.yes:
        raise Failure("declined", f"{made.by} took none of the outputs: {made.reason or 'no reason was given'}")
    reasons.append(f"{made.by} decided: {made.reason or 'no reason was given'}")
    return made.value
