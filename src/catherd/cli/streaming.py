"""`--stream`: a run's events as they happen, as text for people or as a line of JSON each."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

import click

from catherd.cli import render
from catherd.cli.options import Context
from catherd.cli.progress import conclude, exit_status
from catherd.insight import stream
from catherd.spec.text import safe
from catherd.spec.values import brief, encode
from catherd.team import Team


async def show(context: Context, team: Team, events: AsyncGenerator[stream.Event]) -> int:
    """Give the exit status. For people, only the result goes to standard output: the rest is not verified."""
    writing = None
    async with aclosing(events):
        async for event in events:
            if isinstance(event, stream.Finished):
                result = event.result
            elif context.as_json:
                click.echo(encode(event).decode(), file=context.out)
            elif isinstance(event, stream.Text) and event.part != "restart":
                if (now := (event.task, event.call, event.part, event.tool)) != writing:
                    _tell("\n" * bool(writing) + f"{event.task} (provisional) {event.tool or event.part}: ")
                writing = now
                _tell(event.text)
            elif line := _line(event):
                _tell("\n" * bool(writing) + f"{event.task or 'run'}: {line}\n")
                writing = None
    if context.as_json:
        click.echo(encode({"type": "finished", "result": render.result_data(result)}).decode(), file=context.out)
        return exit_status(result)
    _tell("\n" * bool(writing))
    return await conclude(context, team, result)


def _tell(text: str) -> None:
    click.echo(safe(text), nl=False, err=True)


def _line(event: stream.Event) -> str:
    match event:
        case stream.TaskStarted():
            return f"started by {event.agent}" + " ahead of its list" * event.tentative
        case stream.Text():
            return "the reply broke off, and its text is void"
        case stream.ToolCalled():
            return f"{event.tool}({brief(event.args)}) " + ("ok" if event.ok else f"failed: {brief(event.error)}")
        case stream.Verified():
            return "verified"
        case stream.Rejected():
            return "rejected: " + brief("; ".join(result.detail or result.check for result in event.checks))
        case stream.ReviewOpened():
            return f"waits for review {event.review.id}"
        case stream.TaskEnded(report=report) if report.error:
            return f"failed ({report.error.code}): {brief(report.error.message)}"
    return ""
