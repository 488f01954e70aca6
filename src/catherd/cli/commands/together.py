"""Commands for events, chats and the registry."""

import os
import sys
from functools import partial
from typing import Any

import click

from catherd.cli.options import Context, command, read_json
from catherd.spec.errors import UsageError

user = click.option("--user", help="Whose it is. [default: the login name]")


@command
@click.argument("agent", required=False)
@click.option("--session", help="Carry this conversation on. [default: a new one]")
@click.option("--model", metavar="PROVIDER:NAME", help="Use another default model.")
@user
async def chat(context: Context, agent: str | None, session: str | None, **options: Any) -> int:
    """Talk to AGENT, one line at a time. End with Ctrl-D."""
    from catherd.cli import render
    from catherd.cli.progress import ask_in_place
    from catherd.spec.threads import in_thread

    team, status = context.team(), 0
    talkers = [name for name, each in team.definition.agents.items() if not each.body]
    if agent is None and len(talkers) != 1:
        raise UsageError(f"name the agent to talk to: {', '.join(talkers) or 'the team has no model-driven agent'}")
    agent, session = agent or talkers[0], session or os.urandom(4).hex()
    team.definition.resolve(f"chat:{agent}")
    click.echo(f"Session {session}. Carry it on later with --session {session}.", err=True)
    async with team:
        while status != 3:
            click.echo("> " if sys.stdin.isatty() else "", nl=False, err=True)
            if not (line := await in_thread(sys.stdin.readline)):
                break
            if line.strip():
                result = await ask_in_place(
                    context, team, await team.chat(agent, line.strip(), session=session, **options)
                )
                said = result.output if result.status == "succeeded" else render.result(result)
                context.show(render.result_data(result), partial(str, said))
                status = {"succeeded": status, "waiting": 3}.get(result.status, 1)
    return status


@command
@click.argument("topic")
@click.option("--payload", metavar="JSON", help="JSON, @FILE, or - for standard input.")
@click.option("--id", help="Events with the same id are one event.")
@click.option("--key", help="Orders it among events with the same key, and picks the step that waits for it.")
@click.option("--session", help="The session that it belongs to.")
@user
async def publish(context: Context, topic: str, payload: str | None, **options: Any) -> int:
    """Send an event on TOPIC in from outside."""
    from catherd.cli.progress import carry_on

    options["id"] = options["id"] or os.urandom(8).hex()
    async with context.team() as team:
        send = partial(team.publish, topic, read_json("--payload", payload), **options)
        return await carry_on(context, team, (await send(wait=False)).run_id, send(), from_start=True)


@command
@click.option("--resend", metavar="ID", help="Publish this one again.")
@click.option("--discard", metavar="ID", help="Drop this one.")
async def dead_letters(context: Context, resend: str | None, discard: str | None) -> int:
    """List the events that were not handled."""
    from catherd.cli import render
    from catherd.cli.progress import conclude
    from catherd.spec.values import brief

    async with context.team() if resend else context.store() as team:
        if resend:
            return await conclude(context, team, await team.resend(resend))
        if discard and not await team.discard(discard):
            raise UsageError(f"there is no dead letter '{discard}'")
        found = await team.dead_letters()
    rows = [
        (d.id, d.message.topic or "", d.message.receiver or "", d.reason, brief(d.message.payload, 60)) for d in found
    ]
    context.show(
        found, lambda: render.table([("ID", "TOPIC", "FOR", "WHY", "PAYLOAD"), *rows]) if rows else "No dead letters."
    )
    return 0


@command
async def agents(context: Context) -> None:
    """List the registry: each agent with its contracts, health and load."""
    from catherd.cli import render

    found = await context.team().registry()
    rows = [
        (
            *(
                each.name,
                each.kind + " (joined)" * each.joined,
                "healthy" if each.healthy else "resting",
                str(each.load),
            ),
            ", ".join(f"{name} {offer.version} (weight {offer.weight:g})" for name, offer in each.contracts.items()),
        )
        for each in found
    ]
    context.show(found, lambda: render.table([("AGENT", "KIND", "HEALTH", "LOAD", "CONTRACTS"), *rows]))


@command
@click.argument("contract")
@click.argument("weights", nargs=-1, metavar="[AGENT=WEIGHT]...")
async def weigh(context: Context, contract: str, weights: tuple[str, ...]) -> None:
    """Share the new runs of CONTRACT out among its agents. With no weights, roll back to its first agent."""
    try:
        given = {name: float(weight) for name, weight in _pairs(weights, "AGENT=WEIGHT").items()}
    except ValueError:
        raise UsageError("a weight is a number, as in stable=90 canary=10") from None
    await context.team().weigh(contract, given)
    context.show(given, lambda: f"New runs of {contract} go to {', '.join(weights) or 'its first agent'}.")


@command
@click.argument("name")
@click.argument("url")
@click.argument("handles", nargs=-1, required=True, metavar="CONTRACT=VERSION...")
@click.option("--token-variable", metavar="NAME", help="The environment variable that holds its token.")
@click.option("--effect", type=click.Choice(["read", "idempotent", "once"]), default="once", show_default=True)
async def join(
    context: Context, name: str, url: str, handles: tuple[str, ...], token_variable: str | None, effect: Any
) -> None:
    """Add the remote agent NAME. It stands by until `weigh` gives it work, or the others are unwell."""
    token = token_variable and f"${{{{ env.{token_variable} }}}}"
    await context.team().join(name, url, _pairs(handles, "CONTRACT=VERSION"), token=token, effect=effect)
    context.show({"name": name}, lambda: f"{name} has joined.")


@command
@click.argument("name")
async def leave(context: Context, name: str) -> None:
    """Take the joined agent NAME out."""
    await context.store().leave(name)
    context.show({"name": name}, lambda: f"{name} has left.")


@command
async def graph(context: Context) -> None:
    """Draw the team as a Mermaid flowchart."""
    found = context.team().graph()
    context.show(found, found.mermaid)


def _pairs(given: tuple[str, ...], form: str) -> dict[str, str]:
    for each in (each for each in given if "=" not in each):
        raise UsageError(f"'{each}' should have the form {form}")
    return dict(each.split("=", 1) for each in given)


COMMANDS = [chat, publish, dead_letters, agents, weigh, join, leave, graph]
