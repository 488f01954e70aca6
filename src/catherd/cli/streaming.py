"""`--stream`: a run's events as they happen, as text for people or as a line of JSON each."""

from collections.abc import AsyncIterator

import click

from catherd.cli import render
from catherd.cli.options import Context
from catherd.insight import stream
from catherd.spec.values import brief, encode


async def show(context: Context, events: AsyncIterator[stream.Event]) -> int:
    """Give the exit status. For people, only the result goes to standard output: the rest is not verified."""
    writing, status = None, "failed"
    async for event in events:
        if context.as_json:
            click.echo(encode(event).decode(), file=context.out)
        elif isinstance(event, stream.Text) and event.part != "restart":
            if (now := (event.task, event.call, event.part, event.tool)) != writing:
                label = f"{event.task} (provisional) {event.tool or event.part}: "
                click.echo(render.safe("\n" * bool(writing) + label), nl=False, err=True)
            writing = now
            click.echo(render.safe(event.text), nl=False, err=True)
        elif (line := _line(event)) or isinstance(event, stream.Finished):
            click.echo(render.safe("\n" * bool(writing) + (line and f"{event.task}: {line}\n")), nl=False, err=True)
            writing = None
        if isinstance(event, stream.Finished):
            status = event.result.status
            if not context.as_json:
                click.echo(render.safe(render.result(event.result)), file=context.out)
    return {"succeeded": 0, "waiting": 3}.get(status, 1)


def _line(event: stream.Event) -> str:
    match event:
        case stream.TaskStarted():
            return f"started by {event.agent}" + " ahead of its list" * event.tentative
        case stream.Text() | stream.ModelReplied(lost=True):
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
