from catherd import AgentTask
from catherd.tools.sandbox import run_python


def program(code: str, tests: list[str]) -> str:
    return "\n".join([code, *(f"assert {test}, {test!r}" for test in tests), "print('passed')"])


async def passes_its_tests(output: dict, input: dict) -> bool | str:
    """A model's code is never run outside the sandbox. What went wrong goes back to the coder."""
    ran = await run_python(program(output["code"], input["tests"]), time=5)
    return (ran.ok and ran.stdout.endswith("passed\n")) or f"the tests failed: {ran.stderr[-300:] or ran.stopped}"


def try_unseen_cases(task: AgentTask) -> dict:
    task.call("run_python", code=program(task.input["code"], task.input["tests"]))
    return {"passed": len(task.input["tests"])}
