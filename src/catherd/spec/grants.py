"""Permissions. A pattern names tools by name or by tag, with wildcards, and may end in `:` and a path scope."""

import posixpath
import unicodedata
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from catherd.spec.tool import Tool


def scopes(tool: Tool, patterns: Iterable[str]) -> Iterator[str | None]:
    """For each pattern that names the tool: its path scope, or None if it has none."""
    labels = tool.name, *tool.tags
    for pattern in patterns:
        label, _, scope = pattern.rpartition(":")
        if any(fnmatchcase(each, pattern) for each in labels):
            yield None
        elif tool.scope and any(fnmatchcase(each, label) for each in labels):
            yield scope


def grants(tool: Tool, patterns: Iterable[str]) -> bool:
    return any(True for _ in scopes(tool, patterns))


def denies(tool: Tool, patterns: Iterable[str]) -> bool:
    """Whether the whole tool is denied, and not only some paths."""
    return any(scope in (None, "*") for scope in scopes(tool, patterns))


def relative(path: str) -> str:
    """One spelling for a path that stays below where it starts. Raises ValueError for any other."""
    clean = posixpath.normpath(path.replace("\\", "/"))
    if clean.partition("/")[0] in ("", ".", "..") or ":" in clean or clean[0] == "~" or not clean.isprintable():
        raise ValueError(f"{path[:200]!r} is not a relative path, such as reports/june.md")
    return clean


def within(path: str, scope: str | None) -> bool:
    """A scope is a file, a folder with all below it, or a pattern."""
    if scope is None:
        return True
    scope = posixpath.normpath(scope)
    return scope == "." or fnmatchcase(path, scope) or fnmatchcase(path, f"{scope}/*")


def within_any_spelling(path: str, scope: str | None) -> bool:
    """For denials, since some file systems ignore letter case, the form of accents and a final dot."""

    def folded(text: str) -> str:
        return "/".join(p.rstrip(". ") or p for p in unicodedata.normalize("NFC", text).casefold().split("/"))

    return within(folded(path), scope and folded(scope))
