"""Copies of sources for other processes to read, so that those never see a folder of the team's."""

import shutil
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from catherd.spec.errors import UsageError
from catherd.tools.sources import Files
from catherd.tools.workshop import Workshop

KEPT = 16


class Copy:
    """A temporary folder, which is removed once neither the cache nor a call holds it."""

    def __init__(self) -> None:
        self._outer = tempfile.TemporaryDirectory(prefix="catherd-")  # only its owner can enter this
        self.path = Path(self._outer.name, "copy")
        self.lock, self.is_filled = threading.Lock(), False

    def __del__(self) -> None:
        self._outer.cleanup()


def staged(workshop: Workshop, key: Any, fill: Callable[[Path], object]) -> Copy:
    """The folder for a key, filled once. It blocks."""

    def start() -> tuple[threading.Lock, OrderedDict[Any, Copy]]:
        kept: OrderedDict[Any, Copy] = OrderedDict()
        workshop.stack.callback(kept.clear)
        return threading.Lock(), kept

    lock, kept = workshop.keep("copies", start)
    with lock:
        copy = kept[key] = kept.pop(key) if key in kept else Copy()
        if len(kept) > KEPT:
            kept.popitem(last=False)
    with copy.lock:
        if not copy.is_filled:
            copy.path.mkdir(exist_ok=True)
            fill(copy.path)
            for path in (copy.path, *copy.path.rglob("*")):  # sandboxed code may run as another user
                path.chmod(0o755 if path.is_dir() else 0o644)
            copy.is_filled = True
    return copy


def copy_files(files: Mapping[str, Path], folder: Path) -> None:
    for label, path in files.items():
        if path.resolve() != path:
            raise UsageError(f"{label} has been replaced by a link")
        (folder / label).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / label)


def staged_sources(workshop: Workshop, sources: Mapping[str, Files]) -> Copy:
    """The granted files, each under the path that agents know it by."""
    key = "sources", *((name, files.version["hash"]) for name, files in sources.items())
    paths = {label: path for files in sources.values() for label, path in files.paths.items()}
    return staged(workshop, key, lambda folder: copy_files(paths, folder))
