"""Commands that start, list, explain, carry on and stop runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from catherd.cli.options import Context, accept_changes, command, read_json
from catherd.spec.errors import UsageError

if TYPE_CHECKING:
    from catherd.team import RunOptions

STATUSES = ("running", "waiting", "succeeded", "failed", "cancelled")


@command
@click.argument("name", required=False)
@click.option("--input", "given", metavar="JSON", help="The input: JSON, @FILE, or - for standard input.")
@click.option("--source", "sources", multiple=True, metavar="NAME=PATH", help="Use other files for a source.")
@click.option("--model", metavar="PROVIDER:NAME", help="Use another default model.")
@click.option("--key", help="Runs with the same key are one run.")
@click.option("--user", help="Whose run it is. [default: the login name]")
@click.option("--session", help="The session that it belongs to.")
@click.option("--detach", is_flag=True, help="Print the run's id, and leave the work to a worker.")
@click.option("--stream", is_flag=True, help="Show each event, and the models' text as it is written.")
async def run(
    context: Context,
    name: str | None,
    given: str | None,
    sources: tuple[str, ...],
    detach: bool,
    stream: bool,
    **rest: Any,
) -> int:
    """Run the contract or the workflow NAME."""
    from catherd.cli.progress import carry_on

    swaps: dict[str, Any] = {}
    for source, equals, path in (each.partition("=") for each in sources):
        if not equals or not path:
            raise UsageError(f"--source takes NAME=PATH, not '{source}{equals}'")
        swaps.setdefault(source, []).append(path)
    options: RunOptions = {**rest, "sources": swaps}  # type: ignore[typeddict-item]
    value, team = read_json("--input", given), context.team()
    if name is None:
        if len(team.definition.runnable) != 1:
            raise UsageError(f"name what to run: {', '.join(team.definition.runnable) or 'the team has no contracts'}")
        [name] = team.definition.runnable
    async with team:
        for earlier in [] if options["key"] else await team.unfinished(name, value, **options):
            click.echo(
                f"Note: run {earlier.run_id} has the same input and is not finished; see `catherd resume`.", err=True
            )
        run_id = await team.submit(name, value, **options)
        if stream:
            from catherd.cli.streaming import show

            return await show(context, team, team.follow(run_id, work=not detach))
        if detach:
            context.show({"run_id": run_id, "status": (await team.result(run_id)).status}, lambda: run_id)
            return 0
        return await carry_on(context, team, run_id, team.resume(run_id), from_start=True)


@command
@click.argument("run_id", metavar="RUN")
@accept_changes
async def resume(context: Context, run_id: str, accept_changes: bool) -> int:
    """Carry a run on from where it stopped."""
    from catherd.cli.progress import carry_on

    async with context.team() as team:
        return await carry_on(context, team, run_id, team.resume(run_id, accept_changes=accept_changes))


@command
@click.argument("run_id", metavar="RUN")
async def cancel(context: Context, run_id: str) -> int:
    """Stop a run, and undo its effects."""
    from catherd.cli.progress import carry_on

    async with context.team() as team:
        return await carry_on(context, team, run_id, team.cancel(run_id), wanted="cancelled")


@command
@click.option("--status", type=click.Choice(STATUSES))
@click.option("--limit", type=click.IntRange(1, 10**9), default=50, show_default=True)
async def runs(context: Context, status: str | None, limit: int) -> None:
    """List the newest runs."""
    from catherd.cli import render

    found = await context.store().runs(status=status, limit=limit)
    context.show(found, lambda: render.runs(found))


@command
@click.argument("run_id", metavar="RUN")
@click.option("--full", is_flag=True, help="Show prompts, and shorten nothing.")
async def show(context: Context, run_id: str, full: bool) -> None:
    """Explain a run, or an exported file: its tasks, their steps, their checks and their cost."""
    from catherd.cli import render
    from catherd.insight.recording import of_file
    from catherd.insight.trace import Trace

    found = await context.store().recording(run_id) if run_id.isalnum() else of_file(Path(run_id))
    result, trace = found.result, Trace(found.records)
    data = render.result_data(result) | {"tasks": [task for task in trace.tasks.values() if task.id or task.events]}
    context.show(data, lambda: f"{render.story(trace, full)}\n\n{render.result(result)}")


COMMANDS = [run, resume, cancel, runs, show]
