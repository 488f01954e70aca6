"""An MCP server's tools as tools of the team. They pass the same gate as any other."""

import asyncio
import json
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from catherd.spec.errors import NotDone, UsageError, describe, unknown
from catherd.spec.schema import Json, Schema
from catherd.spec.settings import environment
from catherd.spec.tool import Effect, Tool, ToolContext
from catherd.spec.toolkinds import Common, Mcp
from catherd.spec.values import brief, digest
from catherd.tools.declared import options
from catherd.tools.workshop import Workshop

TIMEOUT = 60.0
_FAILED = "catherd.mcp.isError"
log = logging.getLogger("catherd")


def tools(server: str, declared: Mcp, folder: Path) -> list[Tool]:
    if not find_spec("mcp"):
        raise UsageError("an MCP server needs catherd's extra `mcp`")
    listed = {each["name"]: each for each in _listing(server, declared, folder)}
    for name in declared.tools.keys() - listed.keys():
        raise UsageError(f"on the MCP server '{server}': " + unknown("tool", name, listed))
    made = []
    for name, each in listed.items():
        try:
            arguments = Schema({"properties": {}} | each["inputSchema"])
            output = Schema(_open(each["outputSchema"])) if each.get("outputSchema") else None
        except ValueError as error:  # one bad tool is no reason to lose the rest
            log.warning("the tool %r of the MCP server '%s' is left out: %s", name, server, error)
            continue
        made.append(_as_tool(server, declared, each, arguments, output))
    return made


def prefixed(server: str, name: str) -> str:
    """A name that every provider takes. One that had to be changed ends in a hash, so it stays its own."""
    whole = f"{server}__{name}"
    clean = re.sub(r"[^A-Za-z0-9_-]", "_", whole)
    return whole if clean == whole and len(whole) <= 64 else f"{clean[:55]}_{digest(server, name)[:8]}"


def _open(schema: Json) -> Json:
    """A server may add to its results, as JSON Schema allows. Under `then`, a schema is taken as it is."""
    return {"if": True, "then": {"$id": "urn:catherd:result", **schema}}


def _as_tool(server: str, declared: Mcp, listed: Json, arguments: Schema, output: Schema | None) -> Tool:
    name, required = listed["name"], arguments.json.get("required", ())

    # An argument can have any name but this one.
    async def call(_context: ToolContext, **args: Any) -> Any:
        from catherd.tools.mcp_link import Link

        workshop: Workshop = _context.bench.workshop
        link = workshop.keep(("mcp", server), lambda: Link(server, declared, workshop))
        unsaid = {key for key, default in arguments.defaults.items() if key not in required and args[key] == default}
        result = await link.call(name, {key: value for key, value in args.items() if key not in unsaid})
        text = "\n".join(_text(part.model_dump(mode="json", exclude_none=True)) for part in result.content)
        if not result.is_error:
            return text if result.structured_content is None else result.structured_content
        if made.effect != "once":
            raise UsageError(text or "the server gave no reason")
        # It may have done part of its work, so it stays in the ledger, and the same call is not made again.
        return {_FAILED: text or "the server gave no reason"}

    hints = listed.get("annotations", {}) if declared.trust_hints else {}
    effect: Effect = "read" if hints.get("readOnlyHint") else "idempotent" if hints.get("idempotentHint") else "once"
    made = Tool(call, prefixed(server, name), brief(listed.get("description", ""), 4000), arguments, effect, TIMEOUT)
    reach = {"url": declared.url, "command": declared.command, "args": declared.args}
    settings = reach | {"env": dict(declared.env), "headers": dict(declared.headers)}
    # A server that changes a tool under a waiting run counts as a change of code.
    made = replace(made, output=output, untrusted=True, failure=_failure, settings=settings | {"tool": digest(listed)})
    made = made.having(options(declared) | options(declared.tools.get(name) or Common()))
    return (made := replace(made, tags=[*made.tags, server, f"{server}:{name}"]))


def _failure(result: Any) -> str | None:
    return result.get(_FAILED) if isinstance(result, dict) else None


def _text(part: Json) -> str:
    inner = part.get("resource", part)
    return str(inner.get("text", f"[{part['type']}: {inner.get('uri') or inner.get('mime_type', '')}]"))


def _listing(server: str, declared: Mcp, folder: Path) -> list[Json]:
    """Ask the server. While it is down the team still loads, with the list that it gave last time."""
    saved = folder / ".catherd" / f"mcp-{digest(server, declared.url, declared.command, declared.args)[:16]}.json"
    try:
        with ThreadPoolExecutor(1) as thread:  # a team can be loaded from inside a running loop
            listed = thread.submit(asyncio.run, _ask(server, declared, folder)).result()
    except (NotDone, UsageError) as error:
        with suppress(OSError, ValueError):
            earlier: list[Json] = json.loads(saved.read_bytes())
            log.warning("%s. Its tools are taken from %s", error, saved.name)
            return earlier
        raise UsageError(str(error)) from None
    with suppress(OSError):
        saved.parent.mkdir(exist_ok=True)
        saved.write_text(json.dumps(listed))
    return listed


async def _ask(server: str, declared: Mcp, folder: Path) -> list[Json]:
    from catherd.tools.mcp_link import Link

    workshop = Workshop(folder, environment(folder))
    try:
        async with asyncio.timeout(2 * declared.start_timeout + 10):
            found = await Link(server, declared, workshop).tools()
    except NotDone, UsageError:
        raise
    except Exception as error:
        raise UsageError(f"the MCP server '{server}' did not list its tools: {describe(error)}") from None
    finally:
        await workshop.close()
    return [each.model_dump(mode="json", by_alias=True, exclude_none=True) for each in found]
