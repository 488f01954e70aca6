"""What a task has seen, as checks and grounding can read it."""

from collections.abc import Iterable
from typing import Any

from catherd.harness.task import Task
from catherd.spec.expression import Expression
from catherd.spec.threads import in_thread
from catherd.tools.sources import Files


def evidence(task: Task) -> dict[str, Any]:
    calls = [call for call in task.calls.values() if not call.refused]
    return {
        "input": task.message.input,
        "sources": task.run.sources,
        "calls": [
            {"tool": c.tool, "args": c.args, "ok": c.ok, "result": c.result, "error": c.error}
            for c in calls
            if not c.again or c.ok
        ],
        "results": {call.tool: call.result for call in calls if call.ok},
    }


async def load_tables(task: Task, expressions: Iterable[Expression], granted: Iterable[Files] = ()) -> None:
    """Load the tables that are about to be asked, off the event loop, since a large one takes seconds."""
    names = {name for each in expressions for name in each.members("sources")}
    if needed := [*granted, *(task.run.sources[name] for name in names & task.run.sources.keys())]:
        await task.attend(in_thread(lambda: [files.table for files in needed if files.is_table]))
