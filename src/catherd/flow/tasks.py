"""The handler of a task's mailbox: do the work, recover if the contract says how, and report to the parent."""

import logging

import msgspec

from catherd.bus.mailbox import Mailbox
from catherd.bus.post import Post
from catherd.flow import saga
from catherd.flow.acceptance import accept
from catherd.flow.arbitration import arbitrate
from catherd.flow.children import Children
from catherd.flow.events import announce, wait_for_event
from catherd.flow.powers import own_tools
from catherd.flow.registry import note_health
from catherd.flow.sharing import follow, share
from catherd.flow.workflow import Flow
from catherd.harness.alerts import Pace
from catherd.harness.attempts import UNWELL, attempts
from catherd.harness.briefing import is_chat, keep_chat
from catherd.harness.budget import charge_unanswered
from catherd.harness.memory import keep
from catherd.harness.messages import (
    REPORT,
    Account,
    Basis,
    Error,
    Evidence,
    Report,
    Stop,
    TaskMessage,
    Value,
    Verdict,
    weakest,
)
from catherd.harness.reviews import decision, raise_review, void_reviews
from catherd.harness.task import Escalated, Passed, Run, Stopped, Task
from catherd.harness.verify import Answer, rejection, verify
from catherd.spec.agent import Agent
from catherd.spec.contract import Contract
from catherd.spec.errors import CatherdError, Failure, UsageError, describe
from catherd.spec.limits import TIME, Limits, tightest
from catherd.spec.roles import WAIT
from catherd.spec.together import PARENT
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
    if run.stand_in:
        run.stand_in.begin(task)
    contract, handler = assigned(run, task.message)
    if "stop" not in mailbox.records:
        refuse_changed_code(run, contract, handler)
    _prepare(task, first.at, contract, handler)
    if contract.untrusted_input:
        task.tainted.add(f"the input of {contract.name}")
    task.move("working")
    outcome = (
        mailbox.get("given", Report) or mailbox.get("failed", Failed) or await _work(task, first.at, contract, handler)
    )
    report = await _recover(task, contract, outcome) if isinstance(outcome, Failed) else outcome
    task.move("reporting")
    if run.stand_in:
        await run.stand_in.end(task)
    parent, _, name = task.id.rpartition("/")

    def finish(post: Post) -> None:
        if report.basis != "verified":
            void_reviews(post, task.id)
            charge_unanswered(post, task)
        _leave_behind(post, task, report)
        post.send(parent, REPORT + name, "report", report)

    await mailbox.close(finish)
    task.move("failed" if report.error else "closed")


def assigned(run: Run, message: TaskMessage) -> tuple[Contract, Agent | Workflow]:
    if message.remote:
        return run.definition.resolve(message.contract)[0], Agent(message.agent, **message.remote)
    return run.definition.resolve(message.contract, message.agent)


def _prepare(task: Task, began: float, contract: Contract, handler: Agent | Workflow) -> None:
    is_agent = isinstance(handler, Agent)
    limit(task, began, contract.limits, handler.limits, time=TIME if is_agent else None)
    if (
        isinstance(handler, Workflow)
        or handler.delegates
        or contract.accept.by != PARENT
        or _is_contest(task, contract)
    ):
        # Its limits hold for it and the tasks under it together.
        shared = enumerate(each.caps for each in (contract.limits, handler.limits) if each.caps)
        task.accounts += [Account(id=f"{task.run.id}/{task.id}#{at}", label=task.id, caps=caps) for at, caps in shared]
    task.own_tools, task.accept, task.announce = own_tools, accept, announce
    # A call that is replayed does not come to these again.
    for record in task.mailbox.mail:
        if record.kind == "tainted":
            task.tainted.update(record.value)
        elif record.kind == "report" and is_agent:
            Children(task).receive(record.key.removeprefix(REPORT), record)


def _is_contest(task: Task, contract: Contract) -> bool:
    return contract.arbitration is not None and not task.message.rival


def _leave_behind(post: Post, task: Task, report: Report) -> None:
    """What a task leaves for others, in the transaction that closes it."""
    share(post, task, report)
    if not task.run.request.rerun:
        if not report.error or (report.error.code in UNWELL and report.error.task == task.id):
            note_health(
                post.tx, task.message.agent, is_well=task.agent == task.message.agent and report.basis == "verified"
            )
        if report.basis == "verified" and (agent := task.run.definition.agents.get(task.agent)):
            keep(post, task, agent)
        if not report.error and is_chat(task):
            keep_chat(post, task, report.output)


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
                f" to go on with the new code: catherd resume {run.id} --accept-changes (accept_changes=True in Python)"
            )


def limit(task: Task, began: float, *limits: Limits, time: float | None = None) -> None:
    """Tighten the times that a task inherited by its own. `time` holds if it sets none."""
    own = tightest(*(each.time for each in limits))
    task.time_limit = tightest(task.time_limit, time if own is None else own)
    task.deadline = tightest(task.deadline, *(began + each.deadline for each in limits if each.deadline is not None))
    task.wait_limit = tightest(task.wait_limit, *(each.wait for each in limits))


async def _work(task: Task, began: float, contract: Contract, handler: Agent | Workflow) -> Report | Failed:
    try:
        if contract.name == WAIT:
            return _succeeded(task, await wait_for_event(task, began))
        if isinstance(handler, Workflow):
            flow = Flow(task, handler)
            verdict = await verify(task, contract, "verdict", Answer(await flow.run()))
            verdict.basis = verdict.basis if flow.basis == "verified" else flow.basis
        elif contract.arbitration and _is_contest(task, contract):
            await accept(task, contract, "verdict", verdict := await arbitrate(task, contract, contract.arbitration))
        elif report := await follow(task, contract, handler):
            return report
        else:
            with Pace(task):
                verdict = await attempts(task, contract, handler)
            if handler.delegates:
                reports = (record.read(Report) for record in task.mailbox.mail if record.kind == "report")
                verdict.basis = weakest([verdict.basis, *(each.basis for each in reports)])
        if verdict.failed:
            raise rejection(verdict)
        return _succeeded(task, verdict)
    except Failure as raised:
        failure = raised
    except CatherdError:
        raise  # the store or the settings are at fault, and the task can go on once they are put right
    except Exception as error:
        log.exception("task %s of run %s", task.id, task.run.id)
        failure = Failure("internal", describe(error))
    await Children(task).end(Stop(code="cancelled", message=f"stopped, because {task.id} failed: {failure.code}"))
    is_final = isinstance(failure, Stopped) and not isinstance(failure, Escalated)
    failed = Failed(report=_failed(task, failure), is_final=is_final or task.message.rival)
    task.mailbox.write("failed", "failed", failed)
    return failed


async def _recover(task: Task, contract: Contract, failed: Failed) -> Report:
    report, recovery, error = failed.report, contract.recovery, failed.report.error or Error(code="", message="")
    task.time_limit = None  # it may be what failed, and nothing below is work
    if (recovery.escalate or error.code == "escalated") and not failed.is_final:
        await saga.settle_doubts(task)
        how = "was handed over" if error.code == "escalated" else f"failed ({error.code})"
        question = f"Task {task.id} {how}: {brief(error.message, 2000).rstrip('.')}. Give its output, or let it fail."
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
        report.undone = True
        announce(task, "degraded", {"task": task.id, "contract": contract.name, "error": msgspec.to_builtins(error)})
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


def _succeeded(task: Task, verdict: Verdict) -> Report:
    report = _replaced(_report(task), verdict.output, verdict.basis, verdict.summary or brief(verdict.output))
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
