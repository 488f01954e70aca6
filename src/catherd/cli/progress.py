"""Following a run: a live tree on a terminal, plain lines in a pipe, and reviews asked in place."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from catherd.bus.journal import Record
from catherd.cli import render
from catherd.cli.options import Context
from catherd.flow.runs import Result
from catherd.harness.messages import Review
from catherd.insight.trace import Trace
from catherd.spec.errors import NotFoundError, UsageError
from catherd.spec.text import read_unique, safe
from catherd.spec.threads import in_thread
from catherd.team import Team

REFRESH = 0.15
CHOICES = {
    "approval": ("approve", "edit", "reject", "later"),
    "in_doubt": ("happened", "not-happened", "later"),
    "escalation": ("answer", "reject", "later"),
}


async def carry_on(
    context: Context,
    team: Team,
    run_id: str,
    work: Awaitable[Result],
    *,
    from_start: bool = False,
    wanted: str = "succeeded",
) -> int:
    """Show work on a run, then its result, and give the exit status."""
    try:
        run_id = (await team.result(run_id)).run_id
    except NotFoundError:
        await work
        raise
    trace = Trace() if from_start else await team.trace(run_id)
    return await conclude(context, team, await _follow(team, run_id, trace, work), trace, wanted)


async def conclude(
    context: Context, team: Team, result: Result, trace: Trace | None = None, wanted: str = "succeeded"
) -> int:
    result = await ask_in_place(context, team, result, trace)
    context.show(render.result_data(result), lambda: render.result(result))
    return exit_status(result, wanted)


def exit_status(result: Result, wanted: str = "succeeded") -> int:
    return 0 if result.status == wanted else 3 if result.status == "waiting" else 1


async def ask_in_place(context: Context, team: Team, result: Result, trace: Trace | None = None) -> Result:
    """On a terminal, put a run's reviews to the person who is there."""
    run_id = result.run_id
    while (
        result.status == "waiting"
        and result.reviews
        and sys.stdin.isatty()
        and sys.stderr.isatty()
        and not context.as_json
    ):
        try:
            decide = await in_thread(lambda review=result.reviews[0]: _ask(team, review))  # type: ignore[misc]
            if decide is None:
                break
            result = await _follow(team, run_id, trace or await team.trace(run_id), decide())
        except UsageError as error:
            click.echo(safe(f"Error: {error}"), err=True)
            result = await team.resume(run_id)
    return result


async def _follow(team: Team, run_id: str, trace: Trace, work: Awaitable[Result]) -> Result:
    working = asyncio.ensure_future(work)
    try:
        with _display(trace, is_logged=bool(team.env.get("CATHERD_LOG"))) as update:
            while True:
                done, _ = await asyncio.wait([working], timeout=REFRESH)
                update(await team.records(run_id, trace.position))
                if done:
                    return working.result()
    finally:
        working.cancel()
        await asyncio.wait([working])


@contextmanager
def _display(trace: Trace, is_logged: bool) -> Iterator[Callable[[list[Record]], None]]:
    if is_logged or not sys.stderr.isatty():

        def lines(records: list[Record]) -> None:
            for record in records:
                trace.add(record)
                if not is_logged and (line := render.progress(trace, record)):
                    click.echo(safe(line), err=True)

        yield lines
        return

    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    with Live(console=Console(file=sys.stderr), auto_refresh=False) as live:

        def tree(records: list[Record]) -> None:
            for record in records:
                trace.add(record)
            rows = render.tree(trace, live.console.height - 2)
            text = Text("\n", no_wrap=True, overflow="ellipsis").join(Text(safe(row), style) for row, style in rows)
            live.update(text, refresh=True)

        yield tree


def _ask(team: Team, review: Review) -> Callable[[], Awaitable[Result]] | None:
    def value(name: str, **options: Any) -> Any:
        while True:
            try:
                return read_unique(click.prompt(f"{name}, as JSON", err=True, **options))
            except ValueError as error:
                click.echo(f"That is not valid JSON: {error}", err=True)

    click.echo(safe(f"\n{render.question(review)}"), err=True)
    try:
        choice = click.prompt("Your decision", type=click.Choice(CHOICES[review.kind]), default="later", err=True)
        if choice == "reject":
            reason = click.prompt("Why", default="", show_default=False, err=True)
            return lambda: team.reject(review.id, reason or None)
        if choice in ("happened", "not-happened"):
            result = value("Its result", default="null") if choice == "happened" else None
            return lambda: team.settle(review.id, happened=choice == "happened", result=result)
        given = {"edit": "args", "answer": "output"}.get(choice)
        changes = {given: value("The arguments to change" if choice == "edit" else "The output")} if given else {}
        return None if choice == "later" else lambda: team.approve(review.id, **changes)
    except click.Abort:
        return None
