"""Commands on a team's files."""

import json
from contextlib import nullcontext
from pathlib import Path

import click

from catherd.cli.options import Context, command
from catherd.spec.errors import UsageError


@click.command()
@click.argument("folder", required=False, type=click.Path(path_type=Path))
@click.option("--team", type=click.Path(path_type=Path), default=".", hidden=True)
def init(folder: Path | None, team: Path) -> None:
    """Write a small working team into FOLDER, to start from."""
    folder, starter = folder or team, Path(__file__).parent.parent / "starter"
    files = {folder / path.relative_to(starter): path for path in sorted(starter.rglob("*.*")) if path.suffix != ".pyc"}
    if taken := [str(target) for target in files if target.exists()]:
        raise UsageError(f"{', '.join(taken)} would be overwritten; choose another folder")
    try:
        for target, path in files.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(path.read_bytes())
            click.echo(f"Wrote {target}")
    except OSError as error:
        raise UsageError(f"cannot write {error.filename}: {error.strerror}") from None
    where = "" if folder == Path() else f" --team {folder}"
    click.echo(f"""\nNow try: catherd run answer{where} --input '{{"question": "Where is my order A1?"}}'""")


@command
@click.option("--strict", is_flag=True, help="Count the advice of the design review as faults.")
@click.option("--against", metavar="REV|DIR", help="Also find breaking changes that have no new major version.")
async def check(context: Context, strict: bool, against: str | None) -> int:
    """Find every fault of the team without running it, and review its design."""
    from catherd.spec.advice import advice
    from catherd.spec.compatibility import breaks
    from catherd.spec.text import safe
    from catherd.team import Team

    with context.version(against) if against else nullcontext() as earlier:
        if context.is_python:
            team = context.team()
            found = [
                *team.faults(),
                *advice(team.definition),
                *(breaks(earlier.definition, team.definition) if earlier else ()),
            ]
        else:
            found = Team.check(context.where, profile=context.profile, advise=True, against=earlier)
    faults = [each for each in found if strict or not each.is_advice]
    for each in (each for each in found if each not in faults):
        click.echo(safe(str(each)), err=True)
    data = [{"file": f.file, "line": f.line, "path": f.where, "message": f.message} for f in faults]
    context.show(data, lambda: "\n".join(map(str, faults)) or "No faults found.")
    return 2 if faults else 0


@command
async def schema(context: Context) -> None:
    """Print the JSON Schema of team.yaml, for editors."""
    from catherd.spec.load import file_schema

    found = file_schema()
    context.show(found, lambda: json.dumps(found, indent=2))


COMMANDS = [init, check, schema]
