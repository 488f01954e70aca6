"""Commands with which a person takes a run over or corrects it, and with which the team learns from that."""

import sys
from typing import Any

import click

from catherd.cli.options import Context, command, read_json

run_id = click.argument("run_id", metavar="RUN")
output = click.option("--output", metavar="JSON", required=True, help="JSON, @FILE, or - for standard input.")
reason = click.option("--reason", required=True, help="Why. It is kept in the journal.")


@command
@run_id
async def dossier(context: Context, run_id: str) -> None:
    """Print the whole chain of a run as Markdown, for whoever takes it over."""
    text = await context.store().dossier(run_id)
    context.show({"dossier": text}, text.rstrip)


@command
@click.option("--limit", type=click.IntRange(1, 10**6), default=50, show_default=True)
async def alerts(context: Context, limit: int) -> None:
    """List the newest alerts."""
    from catherd.cli import render
    from catherd.insight import overview

    found = await context.store().query(lambda tx: overview.alerts(tx, limit, None, None))
    rows = [(each.run_id, each.task, each.message) for each in found]
    context.show(found, lambda: render.table([("RUN", "TASK", "ALERT"), *rows]) if rows else "No alerts.")


@command
@run_id
@output
@reason
async def override(context: Context, run_id: str, output: str, reason: str) -> None:
    """Replace the result of a run that has ended."""
    from catherd.cli import render

    result = await context.team().override(run_id, read_json("--output", output), reason=reason)
    context.show(render.result_data(result), lambda: render.result(result))


@command
@run_id
@click.argument("step")
@output
@reason
@click.option("--effects", type=click.Choice(["keep", "redo"]), help="What becomes of later steps that had effects.")
async def revise(context: Context, run_id: str, step: str, output: str, **how: Any) -> int:
    """Give STEP another output, and run what follows it again, as a new run."""
    from catherd.cli.progress import carry_on

    async with context.team() as team:
        new = await team.revise(run_id, step, read_json("--output", output), wait=False, **how)
        return await carry_on(context, team, new.run_id, team.resume(new.run_id), from_start=True)


@command
@click.argument("contract", required=False)
async def corrections(context: Context, contract: str | None) -> None:
    """List the outputs that people gave: who, when, what changed and why."""
    import time

    from catherd.spec.values import brief

    found = await context.store().corrections(contract)
    told = (
        f"{time.ctime(each.at)}: {each.by} changed {each.task} in run {each.run_id} ({each.way})\n"
        f"  was {brief(each.was)}\n  is  {brief(each.output)}\n  why {each.reason or '-'}"
        for each in found
    )
    context.show(found, lambda: "\n".join(told) or "No corrections yet.")


@command
@click.argument("contract", required=False)
@click.option("--examples", type=click.IntRange(0, 50), default=3, show_default=True, help="The most for a contract.")
@click.option("--yes", is_flag=True, help="Accept the changes without being asked.")
async def learn(context: Context, contract: str | None, examples: int, yes: bool) -> None:
    """Propose examples and evaluation cases from people's corrections, as a diff to the team's files."""
    from catherd.insight import learning

    team = context.team()
    # A team that is built in Python has no files to put examples in.
    changes = await learning.learn(team, contract, 0 if context.is_python else examples)
    diff = "\n".join(change.diff(team.folder) for change in changes)
    context.show({"diff": diff}, lambda: diff or "There is nothing new to learn.")
    if changes and (yes or (sys.stdin.isatty() and click.confirm("Make these changes?", err=True))):
        for change in changes:
            change.apply()
        click.echo("The changes are made.", err=True)
    elif changes:
        click.echo("Nothing was changed. Pass --yes to accept.", err=True)


COMMANDS = [dossier, alerts, override, revise, corrections, learn]
