"""The tools that every team has. Their code is imported when they are first called."""

import posixpath
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, cast

from pydantic import Field

from catherd.spec.errors import UsageError, unknown
from catherd.spec.sandbox import Sandbox
from catherd.spec.settings import connect
from catherd.spec.tool import SANDBOX_GRACE, Tool, ToolContext, tool
from catherd.spec.toolkinds import Kind, RunCode, Sql, WriteFile
from catherd.tools.sources import Files, granted

TIMEOUT = 120.0  # the first call on a large source has to load it


def read_file(path: str, context: ToolContext) -> str:
    """Read one file."""
    label = posixpath.normpath(path.replace("\\", "/"))
    for files in context.sources.values():
        if label in files.paths or (label == files.name and len(files.paths) == 1):
            return str(files.text(label if label in files.paths else next(iter(files.paths))))
    raise UsageError(unknown("file", path, _paths(context.sources)["path"]))


def search(
    query: str, context: ToolContext, source: str | None = None, limit: Annotated[int, Field(ge=1, le=50)] = 3
) -> list[dict[str, str]]:
    """Find the passages that best match some keywords."""
    texts = [files for files in context.sources.values() if not files.is_table]
    chosen = [granted(context.sources, source)] if source else texts or context.sources.values()
    hits = sorted(hit for files in chosen for hit in files.index.search(query, limit))
    return [{"path": path, "text": text} for _, path, text in hits[:limit]]


def aggregate(
    source: str,
    context: ToolContext,
    group_by: str | None = None,
    measure: Annotated[str, Field(description="count, sum(column) or mean(column)")] = "count",
    where: dict[str, str | float | bool | None] | None = None,
    limit: Annotated[int, Field(ge=1, le=1000)] = 10,
) -> dict[str, Any]:
    """Measure a table's rows by group, largest first."""
    return granted(context.sources, source).table.aggregate(group_by, measure, where or {}, limit)


def _running(kind: Literal["python", "shell"], walls: Sandbox) -> Tool:
    async def run(code: str, context: ToolContext) -> Any:
        from catherd.tools.sandbox.code import run_code

        return await run_code(kind, code, walls, context)

    async def run_shell(command: str, context: ToolContext) -> Any:
        return await run(command, context)

    def ready() -> None:
        from catherd.tools.sandbox.backends import choose
        from catherd.tools.sandbox.job import Job

        choose(Job(kind, "", walls))

    what = "Run Python code, and see what it prints." if kind == "python" else "Run a shell command."
    where = "There is no network. Sources are in /sources/, and files in the current folder are kept."
    function = run if kind == "python" else run_shell
    made = tool(function, name=f"run_{kind}", description=f"{what} {where}", effect="read")
    return replace(made, timeout=walls.time + SANDBOX_GRACE, scratch=True, ready=ready)


def _selecting(declared: Sql) -> Tool:
    async def sql(query: str, context: ToolContext) -> Any:
        """Run one SELECT in DuckDB's SQL. Each table has the name of its source."""
        from catherd.tools.sql import select

        return await select(query, declared, context)

    return replace(tool(sql, effect="read", timeout=TIMEOUT + declared.time), choices=lambda _: {})


def _writing(declared: WriteFile) -> Tool:
    def write_file(path: str, content: str, context: ToolContext) -> Any:
        """Write a text file, replacing any that is there."""
        from catherd.tools.files import write

        return write(context.bench.workshop.folder, declared.folder, path, content)

    # The team's own folder is never granted by default; a folder that was chosen for the purpose is.
    default = "output/" if declared.folder == "." else None
    return replace(tool(write_file, effect="idempotent", scope="path"), default_scope=default)


def _paths(sources: Mapping[str, Files]) -> dict[str, list[Any]]:
    return {"path": [label for files in sources.values() for label in files.paths]}


def _names(sources: Mapping[str, Files]) -> dict[str, list[Any]]:
    return {"source": list(sources)}


def _columns(sources: Mapping[str, Files]) -> dict[str, list[Any]]:
    tables = {name: files.table for name, files in sources.items() if files.table_or_none}
    numeric = [column for table in tables.values() for column in table.numeric]
    columns = [column for table in tables.values() for column in table.columns]
    measures = ["count", *(f"{how}({column})" for how in ("sum", "mean") for column in numeric)]
    return {"source": list(tables), "group_by": [*columns, None], "measure": measures}


@cache
def builtins() -> dict[str, Tool]:
    declared = {read_file: _paths, search: _names, aggregate: _columns}
    made = [replace(tool(f, effect="read", timeout=TIMEOUT), choices=choices) for f, choices in declared.items()]  # type: ignore[call-overload]
    made += [_running("python", Sandbox()), _running("shell", Sandbox()), _selecting(Sql()), _writing(WriteFile())]
    return {each.name: each for each in made}


def tools(name: str, declared: Kind, folder: Path) -> list[Tool]:
    """One of these tools with settings of the team's own."""
    from catherd.tools.declared import configured

    if isinstance(declared, RunCode):
        made = _running("python" if declared.use == "run_python" else "shell", declared.sandbox)
    else:
        made = _selecting(declared) if isinstance(declared, Sql) else _writing(cast(WriteFile, declared))
    return [configured(made, name, declared)]


def declare(name: str, declared: Any, folder: Path) -> list[Tool]:
    from catherd.tools import declared as kinds

    return kinds.declare(name, declared, folder)


def require_tool(each: Tool, env: Mapping[str, str]) -> None:
    """Raises UsageError if a variable or a program that the tool needs is missing."""
    try:
        connect(each.settings, env)
        if each.ready:
            each.ready()
        if each.sandbox:
            from catherd.tools.sandbox import own

            own.require(each)
    except UsageError as error:
        raise UsageError(f"tool '{each.name}': {error}") from None
