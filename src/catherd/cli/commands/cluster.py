"""Commands for a team on many machines."""

import signal
import threading
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import click

from catherd.cli.options import Context, command
from catherd.spec.errors import UsageError

_stop = threading.Event()


@command
@click.option("--agent", "agents", multiple=True, metavar="NAME", help="Take only this agent's tasks. [default: all]")
@click.option("--slots", type=click.IntRange(1, 100_000), default=64, show_default=True, help="Tasks at once.")
@click.option(
    "--drain",
    type=click.FloatRange(0, 86_400),
    default=20,
    show_default=True,
    help="Seconds that its tasks have to finish when it is told to stop.",
)
@click.option("--port", type=click.IntRange(1, 65535), help="Serve /health, /ready and /metrics on this port.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address for --port.")
async def worker(
    context: Context, agents: tuple[str, ...], slots: int, drain: float, port: int | None, host: str
) -> None:
    """Work on the team's runs until told to stop."""
    from catherd.cli.health import health
    from catherd.spec.threads import in_thread

    team = context.team()
    async with AsyncExitStack() as stack:
        engine = await stack.enter_async_context(team.opened())
        if port:
            await stack.enter_async_context(health(engine.bus, host, port))
        async with team.working(agents, slots=slots, drain=drain):
            click.echo(f"Working for {', '.join(agents) or 'every agent'}, {slots} at a time.", err=True)
            await in_thread(_stop.wait)
            click.echo("Stopping. Unfinished tasks go back to the queue.", err=True)


def _draining(**options: Any) -> None:
    """Only the main thread can catch signals, and a command's own code runs in another."""

    def stop(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second one ends the process at once, which is safe too
        _stop.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    _work(**options)


_work: Any = worker.callback
worker.callback = _draining


@command
@click.argument("file", required=False, type=click.Path(path_type=Path))
async def copy_store(context: Context, file: Path | None) -> None:
    """Copy the embedded store, or FILE, into the PostgreSQL that CATHERD_STORE names."""
    from catherd.store.moving import copy

    team = context.store()
    if not team.backend.is_shared:
        raise UsageError("set CATHERD_STORE to the postgresql://… database to copy into")
    async with team.opened() as engine:
        rows = await copy(file or team.store, engine.database, lambda name: engine.bus.is_alive(name) is False)
    context.show(
        rows, lambda: f"Copied {rows['runs']:,} runs. They go on in PostgreSQL, and the file is read-only now."
    )


COMMANDS = [worker, copy_store]
