"""Calling a user's own tool inside the sandbox."""

import inspect
import json
import pickle
import sys
from collections.abc import Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import catherd
from catherd.spec.errors import NotDone, UsageError, describe
from catherd.spec.sandbox import Sandbox
from catherd.spec.threads import in_thread
from catherd.spec.tool import Tool
from catherd.tools.sandbox import backends, inside
from catherd.tools.sandbox.job import SOURCES, Job
from catherd.tools.staging import Copy, copy_files, staged, staged_sources
from catherd.tools.workshop import Bench

_PACKAGE = Path(catherd.__file__).resolve().parent


def require(tool: Tool) -> None:
    if "<" in getattr(tool.function, "__qualname__", "<") or not _file(tool).is_file():
        raise UsageError("a sandboxed tool is a function at the top level of a .py file")
    backends.choose(Job("tool", "", tool.sandbox or Sandbox()))


async def call_inside(tool: Tool, args: dict[str, Any], sources: Mapping[str, Any], bench: Bench) -> Any:
    walls, function = tool.sandbox or Sandbox(), tool.function
    try:
        # Pickle goes in only. What comes out is read as JSON.
        place = function.__module__, _file(tool).name, function.__qualname__
        files = bench.files | {inside.CALL: pickle.dumps(place) + pickle.dumps(tool.keywords(args))}
        copies = await in_thread(lambda: _copies(tool, sources, bench))
    except Exception as error:
        raise NotDone(f"it could not be started in the sandbox: {describe(error)}") from None
    mounts = {at: copy.path for at, copy in copies.items()}
    async with AsyncExitStack() as stack:
        if walls.hosts:
            from catherd.tools.sandbox.proxy import proxy

            mounts[inside.PROXY] = await stack.enter_async_context(proxy(walls.hosts, bench.used))
        program = inspect.getsource(inside)
        outcome = await backends.run_on(
            bench, Job("tool", program, walls, files, mounts, bench.cpu_left, bench.workshop.folder)
        )
    if not outcome.ok or inside.RESULT not in outcome.files:
        raise UsageError(outcome.complaint(walls))
    reply = json.loads(outcome.files.pop(inside.RESULT))
    if "result" not in reply:
        raise NotDone(reply["not_done"]) if "not_done" in reply else UsageError(reply["error"])
    bench.files = outcome.files
    return reply["result"]


def _file(tool: Tool) -> Path:
    try:
        return Path(inspect.getfile(inspect.unwrap(tool.function))).absolute()
    except TypeError:
        return Path()


def _copies(tool: Tool, sources: Mapping[str, Any], bench: Bench) -> dict[str, Copy]:
    workshop, file = bench.workshop, _file(tool)
    # The folder that its module is imported from.
    root = file.parents[tool.function.__module__.count(".") + (file.name == "__init__.py")]
    is_installed = any(root.is_relative_to(Path(prefix, "lib")) for prefix in (sys.prefix, sys.base_prefix))
    copies = {inside.PACKAGE: staged(workshop, _PACKAGE, lambda to: copy_files(_python_in(_PACKAGE, None), to))}
    if not is_installed:
        own = file.relative_to(root).parts[0]
        copies[inside.CODE] = staged(workshop, (root, own), lambda to: copy_files(_python_in(root, own), to))
    return copies | ({SOURCES: staged_sources(workshop, sources)} if sources else {})


def _python_in(root: Path, own: str | None) -> dict[str, Path]:
    """The modules and packages of a folder, and nothing that lies beside them."""
    packages = [each for each in root.iterdir() if each.name == own or (each / "__init__.py").is_file()]
    files = [*root.glob("*.py"), *(file for package in packages for file in package.rglob("*.py"))]
    return {file.relative_to(root).as_posix(): file.resolve() for file in files if file.is_file()}
