"""The handler of a task's mailbox: do the work, recover if the contract says how, and report to the parent."""

import logging

from catherd.bus.mailbox import Mailbox
from catherd.bus.post import Post
from catherd.flow import saga
from catherd.flow.children import REPORT
from catherd.flow.workflow import Flow
from catherd.harness.alerts import Pace
from catherd.harness.attempts import attempts
from catherd.harness.messages import Account, Basis, Error, Evidence, Report, TaskMessage, Value, Verdict
from catherd.harness.reviews import decision, raise_review, void_reviews
from catherd.harness.task import Passed, Run, Stopped, Task
from catherd.harness.verify import Answer, rejection, verify
from catherd.spec.agent import Agent
from catherd.spec.contract import Contract
from catherd.spec.errors import CatherdError, Failure, UsageError, describe
from catherd.spec.limits import TIME, Limits, tightest
from catherd.spec.values import brief
from catherd.spec.workflow import Workflow

MAX_EVIDENCE = 50
log = logging.getLogger("catherd")


class Failed(Value):
    """Journaled before recovery starts, so that a replay recovers from the same failure."""

    report: Report
    is_final: bool


async def handle_task(run: Run, mailbox: Mailbox) -> None:
    first = mailbox.records["task"]
    task = Task(run, mailbox, first.read(TaskMessage))
    contract, handler = run.definition.resolve(task.message.contract, task.message.agent)
    if "stop" not in mailbox.records:
        refuse_changed_code(run, contract, handler)
    if isinstance(handler, Workflow):
        limit(task, first.at, contract.limits, handler.limits)
        # A workflow's limits hold for all its steps together.
        shared = [each.caps for each in (contract.limits, handler.limits) if each.caps]
        task.accounts += [
            Account(id=f"{run.id}/{task.id}#{at}", label=task.id, caps=caps) for at, caps in enumerate(shared)
        ]
    else:
        limit(task, first.at, contract.limits, handler.limits, time=TIME)
    if contract.untrusted_input:
        task.tainted.add(f"the input of {contract.name}")
    task.move("working")
    outcome = mailbox.get("given", Report) or mailbox.get("failed", Failed) or await _work(task, contract, handler)
    report = await _recover(task, contract, outcome) if isinstance(outcome, Failed) else outcome
    task.move("reporting")
    parent, _, name = task.id.rpartition("/")

    def finish(post: Post) -> None:
        if report.basis != "verified":
            void_reviews(post, task.id)
        post.send(parent, REPORT + name, "report", report)

    await mailbox.close(finish)
    task.move("failed" if report.error else "closed")


def refuse_changed_code(run: Run, contract: Contract, handler: Agent | Workflow) -> None:
    if run.changed and isinstance(handler, Agent):
        agents = [handler, *([run.definition.agents[contract.recovery.fallback]] if contract.recovery.fallback else [])]
        used = {f"agent {agent.name}" for agent in agents} | {
            f"tool {name}" for agent in agents for name in agent.tool_names
        }
        used |= {f"tool {name}" for agent in agents for name in run.definition.granted_tools(agent, contract)}
        if changed := sorted(used & run.changed):
            raise UsageError(
                f"the code of {', '.join(changed)} has changed since run {run.id} began;"
                " pass --accept-changes (accept_changes=True in Python) to go on with the new code"
            )


def limit(task: Task, began: float, *limits: Limits, time: float | None = None) -> None:
    """Tighten the times that a task inherited by its own. `time` holds if it sets none."""
    own = tightest(*(each.time for each in limits))
    task.time_limit = tightest(task.time_limit, time if own is None else own)
    task.deadline = tightest(task.deadline, *(began + each.deadline for each in limits if each.deadline is not None))
    task.wait_limit = tightest(task.wait_limit, *(each.wait for each in limits))


async def _work(task: Task, contract: Contract, handler: Agent | Workflow) -> Report | Failed:
    try:
        if isinstance(handler, Agent):
            with Pace(task):
                return _succeeded(task, await attempts(task, contract, handler), "verified")
        flow = Flow(task, handler)
        verdict = await verify(task, contract, "verdict", Answer(await flow.run()))
        if verdict.failed:
            raise rejection(verdict)
        return _succeeded(task, verdict, flow.basis)
    except Failure as raised:
        failure = raised
    except CatherdError:
        raise  # the store or the settings are at fault, and the task can go on once they are put right
    except Exception as error:
        log.exception("task %s of run %s", task.id, task.run.id)
        failure = Failure("internal", describe(error))
    failed = Failed(report=_failed(task, failure), is_final=isinstance(failure, Stopped))
    task.mailbox.write("failed", "failed", failed)
    return failed


async def _recover(task: Task, contract: Contract, failed: Failed) -> Report:
    report, recovery, error = failed.report, contract.recovery, failed.report.error or Error(code="", message="")
    task.time_limit = None  # it may be what failed, and nothing below is work
    if recovery.escalate and not failed.is_final:
        question = (
            f"Task {task.id} failed ({error.code}): {brief(error.message, 2000)}. Give its output, or let it fail."
        )
        try:
            made = await decision(
                task, raise_review(task, f"escalation:{task.id}", "escalation", question, schema=contract.output.json)
            )
        except Failure:
            made = None
        if made and made.yes:
            return _replaced(
                report, made.value, "person", f"{made.by} gave the output: {made.reason or brief(made.value)}"
            )
    is_default = recovery.default is not None and not failed.is_final
    # Any other failure ends the run, which then undoes everything in one order.
    if is_default or (task.message.optional and not failed.is_final):
        await saga.undo(task)
    if is_default:
        if "degraded" not in task.mailbox.records:
            task.mailbox.write(
                "degraded", "event", {"topic": "catherd.degraded", "payload": {"task": task.id, "error": error}}
            )
        return _replaced(
            report, recovery.default, "degraded", f"The default answer, after {error.code}: {brief(error.message)}"
        )
    return report


def _report(task: Task) -> Report:
    made = {key: call for key, call in task.calls.items() if call.ok}
    return Report(
        status="failed",
        agent=task.agent,
        evidence=[Evidence(key=key, tool=c.tool, args=brief(c.args)) for key, c in list(made.items())[-MAX_EVIDENCE:]],
        sources={name: version for call in made.values() for name, version in call.sources.items()},
        checks=task.checks,
        tools=list(dict.fromkeys(call.tool for call in task.calls.values() if not call.refused)),
        usage=task.usage,
        tainted=sorted(task.tainted),
        seconds=round(task.clock, 4),
    )


def _succeeded(task: Task, verdict: Verdict, basis: Basis) -> Report:
    report = _replaced(_report(task), verdict.output, basis, verdict.summary or brief(verdict.output))
    report.confidence = verdict.confidence
    return report


def _failed(task: Task, failure: Failure) -> Report:
    report = _report(task)
    own = Error(code=failure.code, message=failure.message, task=task.id, step=task.step)
    report.error, report.summary = failure.error if isinstance(failure, Passed) else own, brief(failure.message)
    return report


def _replaced(report: Report, output: object, basis: Basis, summary: str) -> Report:
    report.status, report.error, report.output, report.basis, report.summary = "succeeded", None, output, basis, summary
    return report
