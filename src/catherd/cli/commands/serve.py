"""Commands that serve a team over HTTP, and manage its keys."""

import sys
from pathlib import Path
from typing import Any

import click

from catherd.cli.options import Context, command, read_json
from catherd.spec.errors import UsageError

_POSITIVE = click.IntRange(min=1)


@click.command(context_settings={"show_default": True})
@click.option("--team", "where", default=".", metavar="DIR", help="The team's folder, or module:attr.")
@click.option("--profile", metavar="NAME", help="A profile of the team. [default: $CATHERD_PROFILE]")
@click.option("--host", default="127.0.0.1")
@click.option("--port", type=click.IntRange(0, 65535), default=8000)
@click.option("--worker/--no-worker", default=True, help="Whether this process also works on the runs.")
@click.option("--uploads", type=click.Path(file_okay=False, path_type=Path), help="Where users' files are kept.")
@click.option("--rate", type=_POSITIVE, default=500, help="Requests a second for each key.")
@click.option("--max-queue", type=_POSITIVE, default=10_000, help="Tasks at work, past which new runs are refused.")
@click.option("--max-body", type=_POSITIVE, default=5_000_000, help="Bytes in a request.")
@click.option("--max-upload", type=_POSITIVE, default=200_000_000, help="Bytes in a file.")
def serve(where: str, profile: str | None, host: str, port: int, worker: bool, **settings: Any) -> None:
    """Serve the HTTP API and the console, and work on the runs."""
    try:
        from catherd.server import serving
        from catherd.server.service import Settings
    except ModuleNotFoundError as error:
        raise UsageError(f"the server needs {error.name}; install the extra `server` (catherd[server])") from None

    team = Context(where, profile, False, sys.stdout).team()
    serving.serve(team, host, port, Settings(**settings), worker, click.echo)


@command
@click.option("--add", "user", metavar="USER", help="Make a key for this user. It is shown only once.")
@click.option("--role", default="user", show_default=True, help="admin, reviewer, user, viewer, or the team's own.")
@click.option("--budget", metavar="JSON", help="""What the key may spend, such as '{"cost": 5, "per": "1d"}'.""")
@click.option("--revoke", metavar="ID", help="Revoke a key, at once.")
async def keys(context: Context, user: str | None, role: str, budget: str | None, revoke: str | None) -> None:
    """List the server's keys, make one, or revoke one."""
    from catherd.cli import render
    from catherd.server.keys import Keys
    from catherd.spec.values import as_text

    if not isinstance(allowance := read_json("--budget", budget), dict | None):
        raise UsageError("--budget should be a JSON object")
    async with context.store() if user is None else context.team() as team:
        ring = Keys(team)
        if revoke:
            await ring.revoke(revoke)
        if user is not None:
            made = await ring.create(user, role, allowance)
            return context.show(made, lambda: f"{made.secret}\nKey {made.id}, for {user} as {role}. Keep it now.")
        found = await ring.listed()
    rows = [(k.id, k.user, k.role, "revoked" if k.revoked else "live", as_text(k.budget or "")) for k in found]
    return context.show(found, lambda: render.table([("KEY", "USER", "ROLE", "STATE", "BUDGET"), *rows]))


COMMANDS = [serve, keys]
