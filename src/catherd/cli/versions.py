"""A team as it stood in a git revision."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from catherd.spec.errors import UsageError


@contextmanager
def checked_out(folder: Path, revision: str) -> Iterator[Path]:
    """The whole tree is written out, since a team may name files beside its folder. The work tree is left alone."""
    with tempfile.TemporaryDirectory(prefix="catherd-") as copy:

        def git(*args: str) -> str:
            try:
                done = subprocess.run(["git", *args], cwd=folder, capture_output=True, text=True, check=False, env=env)  # noqa: S603, S607
            except OSError as error:
                raise UsageError(f"cannot run git: {error.strerror}") from None
            if done.returncode:
                raise UsageError(f"cannot read the revision '{revision}': {done.stderr.strip()}")
            return done.stdout.removesuffix("\n")

        env = os.environ | {"GIT_INDEX_FILE": f"{copy}/index"}
        top, inner = git("rev-parse", "--show-toplevel"), git("rev-parse", "--show-prefix")
        git("read-tree", git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{tree}}"))
        git("-C", top, "checkout-index", "--all", f"--prefix={copy}/tree/")
        if not (found := Path(copy, "tree", inner)).is_dir():
            raise UsageError(f"the revision '{revision}' has no folder {inner}")
        if (settings := folder / ".env").exists() and not (found / ".env").exists():
            (found / ".env").symlink_to(settings)
        yield found
