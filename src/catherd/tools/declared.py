"""From a declaration to its tools. A kind's code is imported only if a team declares or calls it."""

from dataclasses import fields, replace
from importlib import import_module
from pathlib import Path
from typing import Any, cast

from pydantic import ValidationError

from catherd.spec.definition import adapter
from catherd.spec.errors import UsageError, dotted
from catherd.spec.tool import Tool, tool
from catherd.spec.toolkinds import Common, Function, Kind, kind_of

# Each of these modules has `tools(name, declared, folder)`.
_MODULES = {"query": "query", "fetch_url": "web", "web_search": "web", "send_email": "mail", "mcp": "mcp"}


def declare(name: str, declared: Common, folder: Path) -> list[Tool]:
    """Raises ValueError or UsageError."""
    if isinstance(declared, Function):
        given: Any = options(declared, Function) | {"name": name}
        function = given.pop("run")
        return [function.having(given) if isinstance(function, Tool) else tool(function, **given)]
    assert isinstance(declared, Kind)  # noqa: S101
    module = import_module(f"catherd.tools.{_MODULES.get(str(declared.use), 'builtin')}")
    made: list[Tool] = module.tools(name, declared, folder)
    return made


def configured(made: Tool, name: str, declared: Common) -> Tool:
    """A built-in tool under the user's name and options."""
    settings = adapter(cast(Any, type(declared))).dump_python(declared, mode="json", exclude_none=True)
    for option in fields(Common):
        settings.pop(option.name, None)
    return replace(made, settings=settings).having(options(declared) | {"name": name})


def options(declared: Common, kind: type[Common] = Common) -> dict[str, Any]:
    return {each.name: value for each in fields(kind) if (value := getattr(declared, each.name)) is not None}


def built_in(use: str, /, name: str | None = None, **settings: Any) -> Tool:
    """A built-in tool, with the settings that its entry in team.yaml would have."""
    return _from_python(name or use, {"use": use, **settings})[0]


def mcp_tools(name: str, /, **settings: Any) -> list[Tool]:
    """The tools of an MCP server, which is asked for them now."""
    return _from_python(name, {"use": "mcp", **settings})


def _from_python(name: str, entry: dict[str, Any]) -> list[Tool]:
    try:
        kind, entry = kind_of(name, entry)
        return declare(name, adapter(cast(Any, kind)).validate_python(entry), Path.cwd())
    except ValidationError as invalid:
        problems = "; ".join(f"{dotted(e['loc'])}: {e['msg']}".removeprefix(": ") for e in invalid.errors())
        raise UsageError(f"tool '{name}': {problems}") from None
    except ValueError as error:
        raise UsageError(f"tool '{name}': {error}") from None
