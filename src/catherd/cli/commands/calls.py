"""Commands on what a run's tools did."""

import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click

from catherd.cli.options import Context, command
from catherd.spec.errors import UsageError


async def _records(context: Context, run: str) -> Any:
    async with context.store() as team:
        return await team.records((await team.result(run)).run_id)


@command
@click.argument("run")
async def calls(context: Context, run: str) -> None:
    """List every tool call of a run, the refused ones too."""
    from catherd.insight import calls as reading
    from catherd.spec.values import brief

    def line(call: dict[str, Any]) -> str:
        when = datetime.fromtimestamp(call["at"], UTC).strftime("%Y-%m-%d %H:%M:%SZ")
        end = (
            brief(call["result"])
            if call["ok"]
            else f"{'refused' if call['refused'] else 'failed'}: {brief(call['error'])}"
        )
        used = f" {brief(call['resources'])}" if call["resources"] else ""
        who = f"{when} {call['task']} {call['agent']}"
        return " ".join(f"{who} {call['tool']}({brief(call['args'])}) {call['took']:g} s{used} → {end}".splitlines())

    found = reading.calls(await _records(context, run))
    context.show(found, lambda: "\n".join(map(line, found)) or "No calls.")


@command
@click.argument("run")
@click.option("--save", type=click.Path(file_okay=False, path_type=Path), help="Write them into this new folder.")
async def artifacts(context: Context, run: str, save: Path | None) -> None:
    """List the files that a run's sandboxed code left, by task."""
    from catherd.insight import calls as reading

    found = reading.artifacts(await _records(context, run))
    if save:
        try:
            if save.exists() and any(save.iterdir()):
                raise UsageError(f"{save} is not empty; name a new folder")
            for task, files in found.items():
                for name, data in files.items():
                    path = save / re.sub(r"[^\w\[\]/-]", "_", task) / name
                    path.parent.mkdir(parents=True, exist_ok=True)
                    with path.open("xb") as file:
                        file.write(data)
        except OSError as error:
            raise UsageError(f"cannot write {error.filename}: {error.strerror}") from None
    rows = [
        {"task": task, "name": n, "bytes": len(d)} for task, files in found.items() for n, d in sorted(files.items())
    ]
    context.show(
        rows, lambda: "\n".join("{task}/{name}  {bytes:,} bytes".format(**row) for row in rows) or "No artifacts."
    )


COMMANDS = [calls, artifacts]
