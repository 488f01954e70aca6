"""The tools that every team has. They see the granted sources and nothing else."""

import posixpath
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from catherd.spec.errors import UsageError, unknown
from catherd.spec.settings import connect
from catherd.spec.tool import Tool, ToolContext, tool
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
    tools = [replace(tool(f, effect="read", timeout=TIMEOUT), choices=choices) for f, choices in declared.items()]  # type: ignore[call-overload]
    return {each.name: each for each in tools}


def declare(name: str, declared: Any, folder: Path) -> list[Tool]:
    from catherd.tools import declared as kinds

    return kinds.declare(name, declared, folder)


def require_tool(each: Tool, env: Mapping[str, str]) -> None:
    """Raises UsageError if a variable or a program that the tool needs is missing."""
    try:
        connect(each.settings, env)
        if each.ready:
            each.ready()
    except UsageError as error:
        raise UsageError(f"tool '{each.name}': {error}") from None
