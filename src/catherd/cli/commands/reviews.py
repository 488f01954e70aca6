"""Commands with which a person steps in. A decision carries the run on, and prints its result as `run` does."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import click

from catherd.cli.options import Context, accept_changes, command, read_json
from catherd.spec.errors import UsageError

if TYPE_CHECKING:
    from catherd.flow.runs import Result
    from catherd.team import Team

review_id = click.argument("review_id", metavar="ID")
reason = click.option("--reason", help="Why. It is kept in the journal.")


@command
async def reviews(context: Context) -> None:
    """List the questions that wait for a person."""
    from catherd.cli import render

    found = await context.store().reviews()
    context.show(found, lambda: "\n\n".join(map(render.review, found)) or "No reviews are open.")


@command
@review_id
@click.option("--args", metavar="JSON", help="Arguments to change before the call runs.")
@click.option("--output", metavar="JSON", help="The output of an escalated task.")
@reason
@accept_changes
async def approve(context: Context, review_id: str, args: str | None, output: str | None, **how: Any) -> int:
    """Let a call go ahead, or give an escalated task its output."""
    given = {"args": read_json("--args", args), "output": read_json("--output", output)}
    return await _decide(context, review_id, lambda team: team.approve(review_id, **given, **how))


@command
@review_id
@click.option("--reason", help="Why. The agent is told.")
@accept_changes
async def reject(context: Context, review_id: str, **how: Any) -> int:
    """Refuse a call, or let an escalated task fail."""
    return await _decide(context, review_id, lambda team: team.reject(review_id, **how))


@command
@review_id
@click.option("--happened/--not-happened", default=None, help="Whether the effect took place.")
@click.option("--result", metavar="JSON", help="What it returned, if it happened.")
@reason
@accept_changes
async def settle(context: Context, review_id: str, happened: bool | None, result: str | None, **how: Any) -> int:
    """Say whether an effect in doubt happened."""
    if happened is None or (result is not None and not happened):
        raise UsageError("say --happened, with --result JSON if it had one, or --not-happened")
    value = read_json("--result", result)
    return await _decide(
        context, review_id, lambda team: team.settle(review_id, happened=happened, result=value, **how)
    )


async def _decide(context: Context, review_id: str, decide: Callable[[Team], Awaitable[Result]]) -> int:
    from catherd.cli.progress import carry_on

    async with context.team() as team:
        return await carry_on(context, team, (await team.review(review_id)).run_id, decide(team))


COMMANDS = [reviews, approve, reject, settle]
