"""Paths such as `output.facts[].quote`, in values and in their schemas."""

import copy
import re
from collections.abc import Iterator, Sequence
from typing import Any

from catherd.spec.errors import Where, unknown
from catherd.spec.schema import Json, referred


def parse_path(path: str) -> list[str]:
    if not re.fullmatch(r"[^.\[\]]+(\.[^.\[\]]+|\[\])*", path):
        raise ValueError("write the path as output.field, output.list[].field or tool.argument")
    return re.findall(r"\[\]|[^.\[\]]+", path)


def values_at(value: Any, path: Sequence[str], where: Where = ()) -> Iterator[tuple[Where, Any]]:
    if not path:
        yield where, value
    elif path[0] == "[]" and isinstance(value, list):
        for index, item in enumerate(value):
            yield from values_at(item, path[1:], (*where, index))
    elif isinstance(value, dict) and path[0] in value:
        yield from values_at(value[path[0]], path[1:], (*where, path[0]))


def field_schema(root: Json, path: Sequence[str]) -> Json:
    """The schema at a path. Raises ValueError if the schema rules the path out."""
    return opened(copy.deepcopy(root), path)


def opened(root: Json, path: Sequence[str]) -> Json:
    """Give the field at `path` a schema of its own inside `root`, which can then be changed in place."""
    node = root
    for part in path:
        node = inlined(root, node)
        if part != "[]" and node.get("additionalProperties") is False and part not in node.get("properties", {}):
            raise ValueError(unknown("field", part, node.get("properties", {})))
        if node.get("type") == ("object" if part == "[]" else "array"):
            raise ValueError("`[]` follows a list, and only a list")
        holder, key = (node, "items") if part == "[]" else (node.setdefault("properties", {}), part)
        inner = holder.get(key)
        node = holder[key] = dict(inner) if isinstance(inner, dict) else {}
    return node


def inlined(root: Json, node: Json) -> Json:
    """Look through a `$ref`, and through the `anyOf` that makes a field optional."""
    if node.get("$ref") != "#" and isinstance(target := referred(root, node.get("$ref")), dict):
        del node["$ref"]
        node.update(copy.deepcopy({key: item for key, item in target.items() if key != "$defs"}))
    real = [branch for branch in node.get("anyOf", ()) if branch != {"type": "null"}]
    return inlined(root, real[0]) if len(real) == 1 and isinstance(real[0], dict) else node
