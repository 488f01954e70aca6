"""Commands that run again what has been run: replay, forks and evaluation."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from catherd.cli.options import Context, command, read_json
from catherd.spec.errors import UsageError

if TYPE_CHECKING:
    from catherd.insight.evaluation import Evaluation

model = click.option("--model", metavar="PROVIDER:NAME", help="Use another default model.")
effects = click.option("--allow-effects", "effects", is_flag=True, help="Let effects really happen.")


@command
@click.argument("run_id", metavar="RUN")
async def export(context: Context, run_id: str) -> None:
    """Print a run as one JSON document, without secrets. `show` and `replay` take its file in place of an id."""
    click.echo((await context.store().export(run_id)).decode(), file=context.out)


@command
@click.argument("run")
async def replay(context: Context, run: str) -> int:
    """Run again from the journal, calling no model and no tool, and name the first step that differs."""
    from catherd.cli import render

    found = await context.team().replay(run)
    same = f"{render.result(found.result)}\nThe replay is the same as the record."
    data = render.result_data(found.result) | {"divergence": found.divergence}
    context.show(data, lambda: f"The replay diverges in {found.divergence}" if found.divergence else same)
    return int(found.divergence is not None)


@command
@click.argument("run_id", metavar="RUN")
@click.argument("step")
@model
@effects
async def fork(context: Context, run_id: str, step: str, **how: Any) -> int:
    """Start a run that takes the record of RUN up to STEP, and is live from there. STEP@N is its Nth model call."""
    from catherd.cli.progress import carry_on

    async with context.team() as team:
        new = await team.fork(run_id, step, wait=False, **how)
        return await carry_on(context, team, new.run_id, team.resume(new.run_id), from_start=True)


@command
@click.argument("name")
@click.option("--input", "given", metavar="JSON", help="One input: JSON, @FILE, or - for standard input.")
@click.option("--cases", type=click.Path(path_type=Path), help="A file of cases. [default: cases/NAME.jsonl]")
@click.option("--repeat", type=click.IntRange(min=1), default=1, show_default=True, help="Runs of each case.")
@click.option("--parallel", type=click.IntRange(min=1), default=4, show_default=True, help="Runs at once.")
@click.option("--scorer", metavar="MODULE:NAME", help="A function of input, output and expected that gives a number.")
@click.option("--judge", metavar="CONTRACT", help="A contract that takes those three and gives a `score`.")
@click.option(
    "--min", "least", type=click.FloatRange(0, 1), default=0.0, help="Fail below this share of right results."
)
@click.option("--against", metavar="DIR|FILE|REV", help="Another version of the team, or a result saved with --json.")
@click.option("--against-model", metavar="PROVIDER:NAME", help="Another model to compare with.")
@model
@effects
async def eval(
    context: Context,
    name: str,
    given: str | None,
    cases: Path | None,
    least: float,
    against: str | None,
    against_model: str | None,
    **how: Any,
) -> int:
    """Run NAME over cases, and say how often it is right. Fails below --min, or on a regression beyond noise."""
    from catherd.cli import render
    from catherd.insight.evaluation import ALPHA
    from catherd.spec import code

    team = context.team()
    if cases and given:
        raise UsageError("give --input or --cases, not both")
    if not cases and not given and (usual := team.folder / "cases" / f"{name}.jsonl").exists():
        cases = usual
    try:
        how["scorer"] = code.find(how["scorer"])
    except ValueError as error:
        raise UsageError(f"--scorer: {error}") from None
    chosen = cases or [{"input": read_json("--input", given)}]
    baseline = _saved(Path(against)) if against and Path(against).is_file() else None
    found = await team.evaluate(name, chosen, **how)
    if not baseline and (against or against_model):
        with context.version(against) as other:
            baseline = await other.evaluate(name, chosen, **how | {"model": against_model or how["model"]})
    chance = found.chance_against(baseline) if baseline else None
    problems = [f"Only {found.right:.0%} are right, below {least:.0%}."] * (found.right < least)
    if chance is not None and chance < ALPHA:
        problems.append(f"It is worse than the baseline, beyond noise (p = {chance:.2g}).")
    data = {"evaluation": found, "baseline": baseline, "p": chance, "problems": problems}
    context.show(data, lambda: "\n".join([render.evaluations(found, baseline), *problems]))
    return int(bool(problems))


def _saved(path: Path) -> Evaluation:
    import msgspec

    from catherd.insight.evaluation import Evaluation

    try:
        return msgspec.convert(read_json("--against", f"@{path}")["evaluation"], Evaluation)
    except msgspec.ValidationError, KeyError, TypeError:
        raise UsageError(f"{path} is not what `catherd eval --json` prints") from None


COMMANDS = [export, replay, fork, eval]
