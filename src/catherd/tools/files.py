"""The work of `write_file`. The gate has checked the path against the grant."""

import os
import secrets
import shutil
from pathlib import Path
from typing import Any

from catherd.spec.errors import NotDone
from catherd.spec.load import NAMED

_CODE = (".py", ".pyc", ".pyd", ".pth", ".so")


def write(team: Path, folder: str, path: str, content: str) -> dict[str, Any]:
    """A reader sees the old file or the new one, never a part."""
    target, data = (team / Path(folder).expanduser()).resolve() / path, content.encode()
    if any(part.startswith(".") for part in Path(path).parts):
        raise NotDone("hidden files and folders cannot be written")
    if target.is_relative_to(team) and _is_the_teams(team, target):
        raise NotDone(f"{path} could become part of the team itself, and cannot be written")
    spare = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        if target.resolve() != target:
            raise NotDone(f"{path} leads through a link")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with spare.open("xb") as file:
                if target.is_file():
                    shutil.copymode(target, spare)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            spare.replace(target)
        finally:
            spare.unlink(missing_ok=True)
    except OSError as error:
        raise NotDone(f"cannot write {path}: {error.strerror}") from None
    return {"path": path, "bytes": len(data)}


def _is_the_teams(team: Path, target: Path) -> bool:
    """Its declarations, and code that it would import."""
    top, *below = (part.lower().rstrip(". ") for part in target.relative_to(team).parts)
    if not below:
        return top in ("team.yaml", "team.yml") or top.endswith(_CODE)
    is_package = (team / target.relative_to(team).parts[0] / "__init__.py").exists() or below[0].startswith("__init__.")
    return top in (*NAMED, "tools", "__pycache__") or (is_package and below[-1].endswith(_CODE))
