"""Commands over many runs: spending, failures, drift, and tidying up."""

from pathlib import Path
from typing import Any

import click

from catherd.cli.options import Context, command

last = click.option("--last", default="7d", show_default=True, metavar="DURATION", help="The period.")


@command
@click.option("--by", type=click.Choice(["contract", "agent", "model", "tool", "day"]), default="contract")
@last
async def cost(context: Context, by: Any, last: str) -> None:
    """Group what the models were paid, and show the change from the period before."""
    from catherd.cli import render

    found = await context.store().cost(by, last)
    context.show(found, lambda: render.spending(found, by))


@command
@last
async def failures(context: Context, last: str) -> None:
    """Group failures by the cause in the task where they began."""
    from catherd.spec.values import brief

    found = await context.store().failures(last)
    told = (
        f"{c.count:,} of {c.code} in {c.contract} ({c.agent})\n  {brief(c.message)}\n  runs {', '.join(c.runs)}"
        for c in found
    )
    context.show(found, lambda: "\n".join(told) or "No failures.")


@command
async def drift(context: Context) -> int:
    """Test the watched fields of the contracts' outputs, and raise an alert for a shift."""
    found = await context.team().drift()
    told = (f"{'SHIFTED' if d.shifted else 'steady '} {d.contract}.{d.field}: {d.change}" for d in found)
    context.show(found, lambda: "\n".join(told) or "No contract has a `watch`.")
    return int(any(each.shifted for each in found))


@command
@click.option("--older-than", required=True, metavar="DURATION", help="Such as 90d.")
async def prune(context: Context, older_than: str) -> None:
    """Remove the runs that ended long ago. One that runs or waits is never removed."""
    count = await context.store().prune(older_than)
    context.show({"runs": count}, lambda: f"Removed {count:,} runs.")


@command
@click.argument("session")
@click.option("--user", help="Whose it is. [default: the login name]")
async def erase(context: Context, session: str, user: str | None) -> None:
    """Remove a session's runs, context, memory and chats for good."""
    count = await context.store().erase(session, user=user)
    context.show({"runs": count}, lambda: f"Erased the session, with {count:,} runs.")


@command
@click.argument("file", type=click.Path(path_type=Path))
async def backup(context: Context, file: Path) -> None:
    """Copy the embedded store to FILE, even while it is in use."""
    await context.store().back_up(file)
    context.show({"file": str(file)}, lambda: f"Wrote {file}.")


COMMANDS = [cost, failures, drift, prune, erase, backup]
