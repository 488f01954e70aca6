"""The last check of an output can be a reviewing agent or a person. Work that is sent back is repaired like any."""

from catherd.flow.children import Children
from catherd.harness.evidence import evidence
from catherd.harness.messages import CheckResult, Verdict
from catherd.harness.reviews import decision, raise_review
from catherd.harness.task import Passed, Task
from catherd.spec.contract import VERIFYING, Contract
from catherd.spec.expression import ExpressionError, expression
from catherd.spec.roles import ACCEPT
from catherd.spec.together import PARENT, PERSON
from catherd.spec.values import brief


async def accept(task: Task, contract: Contract, key: str, verdict: Verdict) -> None:
    """Add the acceptor's word to a verdict that has passed so far."""
    by = contract.accept.by
    if by == PARENT or task.message.rival or not _applies(task, contract, verdict):
        return
    task.step = f"its acceptance by {'a person' if by == PERSON else by}"
    if by == PERSON:
        question = f"Do you accept this output of {task.id}? {brief(verdict.output, 2000)}"
        review = raise_review(
            task, f"accept:{task.id}:{key}", "escalation", question, args=verdict.output, schema=contract.output.json
        )
        made = await decision(task, review)
        accepted, reason = made.yes, made.reason
        if made.yes and made.value is not None and made.value != verdict.output:
            verdict.output, verdict.summary, verdict.basis = made.value, None, "person"
    else:
        children, given = (
            Children(task),
            {"objective": contract.objective, "input": task.message.input, "output": verdict.output},
        )
        children.send(f"{ACCEPT}[{key.removesuffix('.verdict')}]", f"{ACCEPT}:{by}", None, given, optional=True)
        _, report = await children.next()
        if report.error:
            raise Passed(report.error)
        accepted, reason = report.output["accepted"], report.output["reason"]
    detail = None if accepted else brief(reason or "no reason was given", 2000)
    verdict.checks = [*verdict.checks, CheckResult(check=f"accepted by {by}", ok=accepted, detail=detail)]


def _applies(task: Task, contract: Contract, verdict: Verdict) -> bool:
    try:
        when = contract.accept.when
        return when is None or expression(when, VERIFYING).holds(evidence(task) | {"output": verdict.output})
    except ExpressionError:
        return True
