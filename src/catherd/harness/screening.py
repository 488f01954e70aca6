"""What a tool gave back is checked against its schema and the guards, before an agent or the call's record has it."""

from collections.abc import Sequence
from functools import partial

from catherd.harness.messages import Call
from catherd.harness.task import Task
from catherd.spec.guards import Guard, guarded
from catherd.spec.threads import in_thread
from catherd.spec.tool import Tool
from catherd.spec.values import as_text, brief


async def screen(task: Task, tool: Tool, call: Call, guards: Sequence[Guard], *, is_own_result: bool) -> None:
    problem = None
    if call.ok and is_own_result and tool.returns and (problems := tool.returns.problems(call.result, "result")):
        problem = "does not fit the tool's output schema: " + "; ".join(problems)
    if guards:
        look = partial(guarded, guards, "result", env=task.run.workshop.env)
        try:
            # An error can quote anything that the tool has seen.
            if text := problem or call.error:
                text = as_text(await task.attend(in_thread(lambda: look(text))))
                problem, call.error = (text, None) if problem else (None, text)
            if call.ok and not problem:
                call.result = await task.attend(in_thread(lambda: look(call.result)))
        except ValueError as error:
            problem = str(error)
    if problem:
        withhold(tool, call, f"its result {problem}")


def withhold(tool: Tool, call: Call, reason: str) -> None:
    call.error = brief(reason, 2000)
    if call.ok and tool.effect != "read":  # it happened, and nobody may be led to think otherwise
        call.result = f"It took effect, but {call.error}"
    else:
        call.ok, call.result = False, None
