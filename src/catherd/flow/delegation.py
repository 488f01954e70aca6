"""A coordinator gives out tasks under declared contracts, and sees only their summaries unless it asks for more."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from catherd.flow.children import Children
from catherd.harness.envelope import ancestry, hops, shown
from catherd.harness.gate import Gate, Refused
from catherd.harness.messages import DELEGATES, REPORT, Hop, Report
from catherd.harness.own import OwnTool, own_tool
from catherd.harness.task import Stopped
from catherd.spec.agent import Agent, delegate_tool
from catherd.spec.errors import InputError, unknown
from catherd.spec.values import digest

# These are faults in the team's design, which no coordinator can work around.
FATAL = ("cycle", "hop_limit", "depth_limit")


def delegation_tools(gate: Gate) -> Iterator[OwnTool]:
    task = gate.task

    async def read_report(key: str, args: dict[str, Any]) -> Any:
        if not (report := task.mailbox.get(REPORT + args["task"], Report)):
            given = [
                call.result["task"] for call in task.calls.values() if call.ok and call.tool.startswith("delegate_")
            ]
            raise Refused(unknown("task", args["task"], given))
        return {
            "output": report.output,
            "confidence": report.confidence,
            "sources": list(report.sources),
            "basis": report.basis,
        }

    for name in gate.agent.delegates:
        contract = task.run.definition.resolve(name)[0]
        attach = {"sources": {"type": "array", "items": {"enum": list(gate.sources)}}} if gate.sources else {}
        given = {} if "$ref" in str(contract.input.json) else contract.input.json
        description = f"Have another agent do this: {contract.objective or name}" + (
            "" if given else f" Its input: {contract.input.json}"
        )
        yield own_tool(partial(_delegate, gate, name), delegate_tool(name), description, {"input": given}, attach)
    if gate.agent.delegates:
        yield own_tool(
            read_report, "read_report", "Get the whole output of a delegated task.", {"task": {"type": "string"}}
        )


async def _delegate(gate: Gate, contract: str, key: str, args: dict[str, Any]) -> Any:
    task, team = gate.task, gate.task.run.definition
    # Named by its content, so that the same task is given out once, however often it is asked for.
    children, name = Children(task), f"{contract}[{digest(args)[:8]}]"
    before, handler = ancestry(task), team.resolve(contract)[1]
    path = [*before, Hop(task=children.id(name), contract=contract, mark=digest(args["input"]), via=DELEGATES)]
    limits, above = (
        team.limits.run,
        before[max((at for at, hop in enumerate(before) if hop.via not in (None, DELEGATES)), default=0) :],
    )
    if any(hop.contract == contract or hop.agent == handler.name for hop in above):
        raise Stopped("cycle", f"{gate.agent.name} delegated to its own ancestor: {shown(path)}")
    if sum(hop.via == DELEGATES for hop in above) >= limits.depth:
        raise Stopped("depth_limit", f"delegation went more than {limits.depth} levels deep: {shown(path)}")
    if hops(path) > limits.hops:
        raise Stopped("hop_limit", f"the work went on for more than {limits.hops} hops: {shown(path)}")
    tools = list(
        task.grants(Agent("anyone", tools=["*"], forbidden_tools=gate.agent.forbidden_tools), gate.contract)[0]
    )
    try:
        rights: dict[str, Any] = {"tools": tools, "sources": args.get("sources", list(gate.sources))}
        rights["ceilings"] = [*task.message.ceilings, *filter(None, [list(gate.contract.tools or ())])]
        rights["forbidden"] = [*task.message.forbidden, *gate.agent.forbidden_tools, *gate.contract.forbidden_tools]
        children.send(name, contract, None, args["input"], optional=True, ancestry=path, **rights)
    except InputError as error:
        raise Refused(str(error)) from None
    _, report = await children.next()
    if report.error and report.error.code in FATAL:
        raise Stopped(report.error.code, report.error.message)
    if report.error:
        raise Refused(f"the task {name} failed ({report.error.code}): {report.summary}")
    return {"task": name, "summary": report.summary}
