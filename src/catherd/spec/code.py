"""Users' Python code: finding it by name, and noticing when it changes."""

import importlib
import inspect
import sys
import sysconfig
import traceback
from annotationlib import Format
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from catherd.spec.errors import describe, unknown
from catherd.spec.values import digest

# What the team that was loaded last added to sys.modules and to sys.path.
_loaded: set[str] = set()
_appended: set[str] = set()
_folders: set[Path] = set()  # of all teams so far
_INSTALLED = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), str(Path(__file__).parent.parent))


class CodeError(ValueError):
    """A module of the user's cannot be imported."""

    def __init__(self, module: str, error: BaseException) -> None:
        frames = [(frame.filename, frame.lineno or 1) for frame in traceback.extract_tb(error.__traceback__)]
        if isinstance(error, SyntaxError) and error.filename:
            frames.append((error.filename, error.lineno or 1))
        self.frames = frames
        super().__init__(f"cannot import {module}: {describe(error)}")


def own_line(error: BaseException) -> str | None:
    """The last line of the user's code that an error passed through."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_INSTALLED)]
    return f"{Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else None


def load_module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise CodeError(name, error) from None


def find(reference: Any) -> Any:
    """The object that `module:name` refers to. Anything but text is the object itself."""
    if not isinstance(reference, str):
        return reference
    module, _, path = reference.partition(":")
    if not module or not path:
        raise ValueError(f"'{reference}' should have the form module:name")
    found = load_module(module)
    for part in path.split("."):
        if not hasattr(found, part):
            raise ValueError(f"in {module}: " + unknown("name", part, (n for n in vars(found) if n[0] != "_")))
        found = getattr(found, part)
    return found


def signature(function: Callable[..., Any]) -> inspect.Signature:
    """Its annotations may name types that are imported only for a type checker."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def reference(code: Callable[..., Any]) -> str:
    return f"{code.__module__}:{getattr(code, '__qualname__', type(code).__qualname__)}"


def fingerprint(*functions: Callable[..., Any] | None) -> str:
    return digest(*(_source(function) for function in functions if function))


def surroundings(functions: Iterable[Callable[..., Any]]) -> str:
    """A hash of the functions' modules, and of the user's own modules that those import."""
    todo, found = [inspect.getmodule(function) for function in functions], {}
    while todo:
        module = todo.pop()
        file = getattr(module, "__file__", None)
        if module and file and module.__name__ not in found and not file.startswith(_INSTALLED):
            found[module.__name__] = _source(module)
            named = (v for v in vars(module).values() if isinstance(v, ModuleType | FunctionType | type))
            todo += map(inspect.getmodule, named)
    return digest(found)


def _source(code: Callable[..., Any] | ModuleType) -> str:
    try:
        return inspect.getsource(code)
    except OSError, TypeError:  # typed at a prompt, or not written in Python
        return code.__name__ if isinstance(code, ModuleType) else reference(code)


@contextmanager
def importing_from(folder: Path) -> Iterator[None]:
    """Import a team's modules under their own names, although every team calls its module `tools`."""
    own = {path.stem for path in folder.iterdir() if path.suffix == ".py" or path.is_dir()}
    for name, module in list(sys.modules.items()):
        top = name.partition(".")[0]
        # A module that an earlier team imported while it ran is not in `_loaded`.
        is_anothers = top in own and (top == "tools" or any(_is_from(module, old) for old in _folders))
        if name in _loaded or (is_anothers and not _is_from(module, folder)):
            del sys.modules[name]
    _loaded.clear()
    before, caching = set(sys.modules), sys.dont_write_bytecode
    # Cached bytecode misses an edit that is made within the same second.
    sys.dont_write_bytecode = True
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry not in _appended)]
    _appended.clear()
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.dont_write_bytecode = caching
        sys.path.remove(str(folder))
        if str(folder) not in sys.path:
            sys.path.append(str(folder))  # for imports made inside a tool
            _appended.add(str(folder))
            _folders.add(folder)
        new = set(sys.modules) - before
        _loaded.update(n for n in new if n.partition(".")[0] in own and _is_from(sys.modules[n], folder))


def _is_from(module: Any, folder: Path) -> bool:
    path = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")
    return bool(path) and Path(path).resolve().is_relative_to(folder)
