"""The command line. Each command is a call on `Team`, and imports what it needs only when it runs."""

import gc
import io
import os
import sys
import threading
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

import click

from catherd import __version__
from catherd.cli import commands
from catherd.spec.errors import CatherdError, UsageError


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except CatherdError as error:
            from catherd.spec.text import safe

            is_located = bool(getattr(error, "faults", None))
            click.echo(safe(str(error) if is_located else f"Error: {error}"), err=True)
            sys.exit(2 if isinstance(error, UsageError) else 1)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="catherd")
def main() -> None:
    """Run teams of LLM agents under contracts.

    Exit status: 0 succeeded, 1 failed, 2 bad usage, team or input, 3 waiting for a review.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def run() -> None:
    """The program. Python waits at exit for the threads that a hung tool started, so that wait is cut short."""
    gc.set_threshold(20_000)  # runs make no cycles, and looking for some took up to a third of a busy process
    try:
        main()
    except SystemExit as end:
        timer = threading.Timer(3, os._exit, [end.code if isinstance(end.code, int) else 1])
        timer.daemon = True
        timer.start()
        raise


for _module in iter_modules(commands.__path__):
    for _command in import_module(f"catherd.cli.commands.{_module.name}").COMMANDS:
        main.add_command(_command)
