"""Commands that offer a team to other programs."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib.util import find_spec
from typing import Any

import click

from catherd.cli.options import Context, command
from catherd.spec.errors import UsageError


def _offering(function: Callable[..., Any]) -> Callable[..., Any]:
    function = click.argument("names", nargs=-1)(function)
    return click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")(function)


def _require(*modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise UsageError(f"this command needs catherd's extra `{modules[0]}`")


@command
@_offering
@click.option("--port", type=int, help="Serve HTTP at /mcp, in place of standard input and output.")
async def mcp(context: Context, names: tuple[str, ...], host: str, port: int | None) -> None:
    """Offer the contracts and workflows, or those NAMES, as the tools of an MCP server."""
    _require("mcp")
    from catherd.protocols import hosting
    from catherd.protocols import mcp as protocol

    async with context.team() as team:
        server = protocol.server(team, names)
        if port is None:
            with redirect_stdout(context.out):  # the SDK takes it over, and keeps stray output off the wire
                return await protocol.serve_stdio(server)
        listener = hosting.listen(team, host, port)
        print(f"Serving MCP at {hosting.address(listener)}/mcp", file=sys.stderr, flush=True)
        return await hosting.serve(protocol.app(team, server), listener)


@command
@_offering
@click.option("--port", type=int, default=9999, show_default=True)
@click.option("--url", help="The address that callers use, if it is not the one listened on.")
async def a2a(context: Context, names: tuple[str, ...], host: str, port: int, url: str | None) -> None:
    """Offer the contracts and workflows, or those NAMES, as the skills of an A2A agent."""
    _require("a2a", "starlette", "sse_starlette", "uvicorn")
    from catherd.protocols import a2a as protocol
    from catherd.protocols import hosting

    team = context.team()
    listener = hosting.listen(team, host, port)
    app = protocol.app(team, url := url or hosting.address(listener), names)
    async with team.working():
        print(f"Serving A2A at {url}", file=sys.stderr, flush=True)
        await hosting.serve(app, listener)


COMMANDS = [mcp, a2a]
