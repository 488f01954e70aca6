"""Which changes to a contract would break its callers, and so need a new major version."""

from collections.abc import Iterator
from typing import Any

from catherd.spec.definition import Definition
from catherd.spec.errors import Fault
from catherd.spec.schema import Json
from catherd.spec.values import as_text, digest

MAX_DEPTH = 16  # a schema can contain itself
_LEAST = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_MOST = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
# No order is known among the values of these, so any new one counts as tighter.
_OTHERS = ("pattern", "format", "multipleOf", "uniqueItems", "allOf", "not", "if", "then", "else", "prefixItems")


def breaks(before: Definition, now: Definition) -> Iterator[Fault]:
    for name, old in before.contracts.items():
        if (new := now.contracts.get(name)) is None:
            yield Fault(("contracts",), f"'{name}' {old.version} is gone, which breaks its callers")
        elif int(new.version.partition(".")[0]) <= int(old.version.partition(".")[0]):
            hint = f"give it version {int(old.version.partition('.')[0]) + 1}.0"
            for reason in _Comparison(old.input.json, new.input.json, is_input=True).of("input"):
                yield Fault(("contracts", name, "input"), f"refuses input that {old.version} took: {reason}; {hint}")
            for reason in _Comparison(new.output.json, old.output.json, is_input=False).of("output"):
                yield Fault(("contracts", name, "output"), f"can give what {old.version} never gave: {reason}; {hint}")


class _Comparison:
    """Finds values that one schema lets through and another refuses. A new field of an output breaks nobody."""

    def __init__(self, sent: Json, taken: Json, is_input: bool) -> None:
        self._sent, self._taken, self._is_input = sent, taken, is_input

    def of(self, path: str) -> Iterator[str]:
        return self._misfits(self._sent, self._taken, path, frozenset())

    def _misfits(self, sent: Any, taken: Any, path: str, seen: frozenset[str]) -> Iterator[str]:
        if (pair := digest(sent, taken)) in seen or len(seen) > MAX_DEPTH:
            return
        for one in _branches(sent, self._sent):
            tries = [list(self._differ(one, other, path, seen | {pair})) for other in _branches(taken, self._taken)]
            yield from min(tries, key=len, default=[f"{path} is not allowed"])

    def _differ(self, sent: Json, taken: Json, path: str, seen: frozenset[str]) -> Iterator[str]:
        kind, wanted = sent.get("type"), taken.get("type")
        if "enum" in taken and ("enum" not in sent or any(value not in taken["enum"] for value in sent["enum"])):
            yield f"{path} can be other than {as_text(taken['enum'])}"
        elif wanted not in (None, kind) and (kind, wanted) != ("integer", "number") and "enum" not in sent:
            yield f"{path} can be {kind or 'anything'}, against {wanted}"
            return
        for key in (key for key in (*_LEAST, *_MOST, *_OTHERS) if key in taken and kind != "null"):
            mine, other = sent.get(key), taken[key]
            if mine is None or (mine < other if key in _LEAST else mine > other if key in _MOST else mine != other):
                yield f"{path} need not keep to {key} {as_text(other)}"
        if kind == "array":
            yield from self._misfits(sent.get("items", {}), taken.get("items", {}), f"{path}[]", seen)
        if kind in ("object", None):
            yield from (
                f"{path}.{n} can be missing" for n in taken.get("required", ()) if n not in sent.get("required", ())
            )
            fields, more = taken.get("properties", {}), taken.get("additionalProperties", {})
            for name, inner in sent.get("properties", {}).items():
                if name in fields or self._is_input:
                    yield from self._misfits(inner, fields.get(name, more), f"{path}.{name}", seen)
            if self._is_input or more is not False:
                yield from self._misfits(sent.get("additionalProperties", {}), more, f"{path}.*", seen)


def _branches(node: Any, root: Json) -> list[Json]:
    """A schema as alternatives that have one type each."""
    if not isinstance(node, dict):
        return [{}] * bool(node)
    if str(node.get("$ref")).startswith("#"):
        target: Any = root
        for part in node["$ref"].split("/")[1:]:
            target = target[part]
        return _branches(target, root)
    rest = {key: value for key, value in node.items() if key not in ("anyOf", "oneOf")}
    rest |= {"enum": [node["const"]]} if "const" in node else {}
    if alternatives := node.get("anyOf") or node.get("oneOf"):
        return [rest | each for branch in alternatives for each in _branches(branch, root)]
    kinds = node.get("type")
    return [rest | {"type": kind} for kind in kinds] if isinstance(kinds, list) else [rest]
