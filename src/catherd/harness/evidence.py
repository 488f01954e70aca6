"""What a task has seen, as checks and grounding can read it."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from catherd.harness.messages import REPORT, Call, Report
from catherd.harness.task import Task
from catherd.spec.expression import Expression
from catherd.spec.threads import in_thread


def evidence(task: Task) -> dict[str, Any]:
    calls: list[Call] = []
    for call in (*_earlier_effects(task), *task.calls.values()):
        # An effect that was asked for twice happened once.
        if not call.refused and not (
            call.again and any(c.ok and (c.tool, c.args) == (call.tool, call.args) for c in calls)
        ):
            calls.append(_with_output(task, call))
    return {
        "input": task.message.input,
        "sources": task.run.sources,
        "calls": [{"tool": c.tool, "args": c.args, "ok": c.ok, "result": c.result, "error": c.error} for c in calls],
        "results": {call.tool: call.result for call in calls if call.ok},
    }


def _with_output(task: Task, call: Call) -> Call:
    """A coordinator is shown a summary, but its answer can be held to the whole of what it was given."""
    if not call.ok or not call.tool.startswith("delegate_") or call.tool in task.run.definition.tools:
        return call
    report = task.mailbox.get(REPORT + call.result["task"], Report)
    return replace(call, result=call.result | {"output": report.output}) if report else call


def _earlier_effects(task: Task) -> list[Call]:
    """What an earlier attempt read is forgotten, but what it did still stands, and the checks must see it."""
    if "2.attempt" not in (records := task.mailbox.records):
        return []
    tools, current = (
        task.run.definition.tools,
        max(int(r.key.partition(".")[0]) for r in records.values() if r.kind == "attempt"),
    )
    older = [
        r
        for r in records.values()
        if r.kind == "call" and r.key not in task.calls and not r.key.startswith(f"{current}.")
    ]
    return [
        call
        for record in older
        if (call := record.read(Call)).ok and call.tool in tools and tools[call.tool].effect != "read"
    ]


async def load_tables(task: Task, expressions: Iterable[Expression]) -> None:
    """Load the tables that are about to be asked, off the event loop, since a large one takes seconds."""
    names = {name for each in expressions for name in each.members("sources")}
    if needed := [task.run.sources[name] for name in names & task.run.sources.keys()]:
        await task.attend(in_thread(lambda: [files.rows_or_none for files in needed]))
