"""Moving files into and out of a scratch folder. What comes out was written by code that nobody trusts."""

import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from catherd.spec.grants import relative
from catherd.tools.sandbox.job import MAX_FILES, Outcome

MAX_DEPTH = 32


def fill(folder: Path, files: Mapping[str, bytes]) -> None:
    """The code may run as another user, who must be able to change all of it."""
    for name, data in files.items():
        path = folder / relative(name)
        for parent in reversed(path.relative_to(folder).parents[:-1]):
            (folder / parent).mkdir(exist_ok=True)
            (folder / parent).chmod(0o777)
        path.write_bytes(data)
        path.chmod(0o777)


def collect(folder: Path, outcome: Outcome, limit: int) -> None:
    """Take the plain files, once the code has ended. Links, pipes and odd names are left behind."""
    todo, seen = [""], 0
    while todo:
        inner = todo.pop()
        with suppress(PermissionError), os.scandir(folder / inner) as entries:
            for entry in entries:
                name, found, seen = inner + entry.name, entry.stat(follow_symlinks=False), seen + 1
                limit -= found.st_size if stat.S_ISREG(found.st_mode) else 0  # a sparse file counts in full
                if limit < 0 or seen > MAX_FILES or name.count("/") > MAX_DEPTH or len(name) > 1000:
                    outcome.stopped, outcome.files = outcome.stopped or "disk", {}
                    return
                if stat.S_ISDIR(found.st_mode):
                    todo.append(name + "/")
                elif stat.S_ISREG(found.st_mode) and is_portable(name):
                    with suppress(PermissionError):
                        outcome.files[name] = Path(entry).read_bytes()


def is_portable(name: str) -> bool:
    try:
        return relative(name) == name
    except ValueError:
        return False
