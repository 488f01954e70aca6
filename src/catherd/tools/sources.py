"""Sources: the only files that an agent can reach, listed before any model asks for one."""

import glob
import hashlib
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from catherd.spec.errors import UsageError, unknown
from catherd.spec.settings import Source
from catherd.spec.text import read_text
from catherd.spec.values import decode

if TYPE_CHECKING:
    from catherd.tools.search import Index
    from catherd.tools.table import Table

TABLES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".xlsx", ".xls", ".ods", ".parquet")
MAX_FILES = 100_000
MAX_TEXT = 100_000_000
CACHED = 32


class Shelf:
    """Opens the sources of a team's runs, and keeps their tables and indexes while the files stay the same."""

    def __init__(self, folder: Path, store: Path | None) -> None:
        self.folder, self._store = folder, store
        self._made: OrderedDict[Any, tuple[threading.Lock, list[Any]]] = OrderedDict()
        self._lock = threading.Lock()

    def open(self, declared: Mapping[str, Source], swaps: Mapping[str, list[str]]) -> dict[str, Files]:
        """A run's own files stand in for the declared ones, and are read with the same options."""
        swapped = {name: replace(declared[name], path=paths) for name, paths in swaps.items()}
        return {name: Files(name, source, self) for name, source in {**declared, **swapped}.items()}

    def cached[T](self, key: Any, make: Callable[[], T]) -> T:
        with self._lock:
            lock, made = self._made.setdefault(key, (threading.Lock(), []))
            self._made.move_to_end(key)
            if len(self._made) > CACHED:
                self._made.popitem(last=False)
        with lock:
            if not made:
                made.append(make())
        return made[0]  # type: ignore[no-any-return]

    def is_private(self, path: Path) -> bool:
        is_store = self._store is not None and str(path).startswith(str(self._store))
        return is_store or path.name.lower().startswith(".env") or path.suffix == ".env" or ".catherd" in path.parts


class Files:
    """One source of one run."""

    def __init__(self, name: str, declared: Source, shelf: Shelf) -> None:
        self.name, self.declared, self._shelf = name, declared, shelf

    @cached_property
    def paths(self) -> dict[str, Path]:
        """Each file, under the name that agents know it by. That name is only ever looked up, never opened."""
        found: dict[str, Path] = {}
        for pattern in self.declared.path:
            if not (matched := list(islice(self._matches(pattern), MAX_FILES + 1))):
                raise UsageError(f"source '{self.name}': no file that agents may read matches {pattern}")
            for label, path in matched:
                if found.setdefault(label, path) != path:
                    raise UsageError(f"source '{self.name}' has two files called {label}")
                if len(found) > MAX_FILES:
                    raise UsageError(f"source '{self.name}' has more than {MAX_FILES:,} files")
        return found

    @property
    def is_table(self) -> bool:
        return all(path.suffix.lower() in TABLES for path in self.paths.values())

    @cached_property
    def _stamp(self) -> tuple[Any, ...]:
        try:
            stats = [(label, path, path.stat()) for label, path in self.paths.items()]
        except OSError as error:
            raise UsageError(f"source '{self.name}': {error.strerror}: {Path(error.filename).name}") from None
        return repr(self.declared), *(
            (label, path, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for label, path, s in stats
        )

    @cached_property
    def version(self) -> dict[str, Any]:
        """What a report records of a source that its task used."""

        def make() -> dict[str, Any]:
            total = hashlib.sha256()
            for label, path in self.paths.items():
                with path.open("rb") as file:
                    total.update(label.encode(errors="replace") + hashlib.file_digest(file, "sha256").digest())
            return {"hash": total.hexdigest()[:32], "modified": max(stamp[3] for stamp in self._stamp[1:]) / 1e9}

        return self._shelf.cached(("version", self._stamp), make)

    @cached_property
    def table(self) -> Table:
        from catherd.tools.table import Table

        return self._shelf.cached(("table", self._stamp), lambda: Table(self.paths, self.declared))

    @property
    def table_or_none(self) -> Table | None:
        """A JSON file need not be a table, and can still be read as text. Any other kind must be one."""
        try:
            return self.table if self.is_table else None
        except UsageError:
            if all(path.suffix.lower() == ".json" for path in self.paths.values()):
                return None
            raise

    @cached_property
    def rows_or_none(self) -> Table | None:
        """For expressions, only a whole JSON object is text. A check must not pass on a table that is broken."""
        with suppress(ValueError, RecursionError):
            if not self.table_or_none and (
                not self.is_table or all(isinstance(decode(self.text(label)), dict) for label in self.paths)
            ):
                return None
        return self.table

    @cached_property
    def index(self) -> Index:
        from catherd.tools.search import Index, passages

        def make() -> Index:
            if self.table_or_none:
                return Index(self.table.passages(next(iter(self.paths))))
            return Index((label, text) for label in self.paths for text in passages(self.text(label)))

        return self._shelf.cached(("index", self._stamp), make)

    def text(self, label: str) -> str:
        path = self.paths[label]
        if path.resolve() != path:
            raise UsageError(f"{label} has been replaced by a link")
        if path.stat().st_size > MAX_TEXT:
            raise UsageError(f"{label} is over {MAX_TEXT:,} bytes, too large to read as text")
        return read_text(path, self.declared.encoding)

    # What expressions can ask.

    def size(self) -> int:
        return self.table.size if self.rows_or_none else len(self.paths)

    def count_by(self, column: str) -> Mapping[str, int]:
        return self.table.count_by(column)

    def sum(self, column: str) -> Any:
        return self.table.sum(column)

    def pluck(self, column: str) -> list[Any]:
        return self.table.pluck(column)

    def value(self) -> Any:
        """A table's rows, or the text of each file by its path."""
        return self._shelf.cached(
            ("value", self._stamp),
            lambda: self.table.rows() if self.rows_or_none else {label: self.text(label) for label in self.paths},
        )

    def _matches(self, pattern: str) -> Iterator[tuple[str, Path]]:
        folder = self._shelf.folder
        whole = Path(os.path.normpath(folder / os.path.expanduser(pattern)))
        if whole.is_file():
            base, names = whole.parent, [whole.name]
        else:
            base = next(path for path in (whole, *whole.parents) if path.is_dir())
            names = sorted(
                glob.glob(str(whole.relative_to(base)) if base != whole else "**", root_dir=base, recursive=True)
            )
        real_base = base.resolve()
        for name in names:
            path = (real_base / name).resolve()
            # The team's author may name a link; a pattern never follows one.
            is_reached = whole.is_file() or (path == real_base / name and not Path(name).name.startswith("~$"))
            if is_reached and path.is_file() and not any(map(self._shelf.is_private, (path, base / name))):
                shown = (base / name).relative_to(folder) if base.is_relative_to(folder) else Path(self.name, name)
                yield shown.as_posix(), path


def granted(sources: Mapping[str, Files], name: str) -> Files:
    """A source by its name, or by the path of one of its files."""
    found = sources.get(name) or next((files for files in sources.values() if name in files.paths), None)
    if found is None:
        raise UsageError(unknown("granted source", name, sources))
    return found
