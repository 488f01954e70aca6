"""What the commands share: finding the team, reading JSON, and running async code."""

import functools
import os
import sys
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from catherd.spec.errors import UsageError

if TYPE_CHECKING:
    from catherd.team import Team

INTERRUPTED = 130


@dataclass
class Context:
    """The options of every command, and the way to its standard output."""

    where: str
    profile: str | None
    as_json: bool
    out: Any

    @property
    def is_python(self) -> bool:
        return ":" in self.where and not os.path.exists(self.where)

    def team(self) -> Team:
        from catherd.spec import code
        from catherd.team import Team

        if not self.is_python:
            return Team.load(self.where, profile=self.profile)
        try:
            with code.importing_from(Path.cwd()):
                found = code.find(self.where)
        except ValueError as error:
            raise UsageError(str(error)) from None
        if not isinstance(found, Team):
            raise UsageError(f"{self.where} is not a Team")
        return found

    @contextmanager
    def version(self, other: str | None) -> Iterator[Team]:
        """The team in another folder, or this one as it stood in a git revision."""
        from catherd.cli.versions import checked_out

        if other is None or os.path.isdir(other):
            yield replace(self, where=other or self.where).team()
        elif self.is_python:
            raise UsageError("only a team in files can be compared with a revision")
        else:
            with checked_out(Path(self.where).resolve(), other) as folder:
                yield replace(self, where=str(folder)).team()

    def store(self) -> Team:
        """A team that is only asked about its runs, which works even while its files have faults."""
        from catherd.spec.load import team_file, team_folder
        from catherd.team import Team

        if self.is_python:
            return self.team()
        team = Team(folder=team_folder(self.where))
        if "CATHERD_STORE" not in team.env and not (team.folder / ".catherd").is_dir():
            team_file(team.folder)
        return team

    def show(self, data: Any, text: Callable[[], str]) -> None:
        import msgspec

        from catherd.spec.text import safe
        from catherd.spec.values import encode

        click.echo(msgspec.json.format(encode(data)).decode() if self.as_json else safe(text()), file=self.out)


@contextmanager
def _own_output() -> Iterator[Any]:
    """Keep standard output for the data. What users' code prints, or the programs that it starts, goes to errors."""
    with open(os.dup(1), "w", encoding="utf-8", errors="backslashreplace") as out, redirect_stdout(sys.stderr):
        os.dup2(2, 1)
        yield out


def command(function: Callable[..., Coroutine[Any, Any, int | None]]) -> click.Command:
    """Make a command of an async function that takes a Context and gives the exit status."""

    @functools.wraps(function)
    def run(where: str, profile: str | None, as_json: bool, **options: Any) -> None:
        from catherd.spec.threads import block

        try:
            with _own_output() as out:
                status = block(function(Context(where, profile, as_json, out), **options))
        except KeyboardInterrupt:
            click.echo(
                "Interrupted. `catherd runs` lists what is unfinished, and `catherd resume` carries it on.", err=True
            )
            status = INTERRUPTED
        sys.exit(status or 0)

    made = click.command()(run)
    made.params += [
        click.Option(["--team", "where"], default=".", metavar="DIR", help="The team's folder, or module:attr."),
        click.Option(["--profile"], metavar="NAME", help="A profile of the team. [default: $CATHERD_PROFILE]"),
        click.Option(["--json", "as_json"], is_flag=True, help="Print only JSON."),
    ]
    return made


accept_changes = click.option(
    "--accept-changes", is_flag=True, help="Go on although the code of a tool or agent has changed."
)


def read_json(option: str, given: str | None) -> Any:
    """JSON as text, as @FILE, or as - for standard input."""
    from catherd.spec.text import read_text, read_unique

    if given is None:
        return None
    text = sys.stdin.buffer.read() if given == "-" else read_text(Path(given[1:])) if given[:1] == "@" else given
    try:
        return read_unique(text)
    except (ValueError, RecursionError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise UsageError(
            f"""{option} is not valid JSON: {reason}. Write it as '{{"name": "value"}}', or as @FILE"""
        ) from None
