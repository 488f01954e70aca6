"""Which changes to a contract would break its callers, and so need a new major version."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from catherd.spec.definition import Definition
from catherd.spec.errors import Fault
from catherd.spec.schema import Json, referred
from catherd.spec.values import as_text, digest

MAX_DEPTH = 16  # a schema can contain itself
_LEAST = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_MOST = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
# No order is known among the values of these, so any new one counts as tighter.
_OTHERS = (
    *("pattern", "format", "multipleOf", "uniqueItems", "not", "if", "then", "else", "$dynamicRef", "propertyNames"),
    *("contains", "minContains", "maxContains", "dependentRequired", "dependentSchemas", "patternProperties"),
    "unevaluatedItems",
)
_COMBINING = ("allOf", "anyOf", "oneOf", "$ref")
_KINDS = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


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
        for one in (each for branch in _branches(sent, self._sent) for each in _by_kind(branch)):
            tries = [list(self._differ(one, other, path, seen | {pair})) for other in _branches(taken, self._taken)]
            yield from min(tries, key=len, default=[f"{path} is not allowed"])

    def _differ(self, sent: Json, taken: Json, path: str, seen: frozenset[str]) -> Iterator[str]:
        kind, wanted = sent.get("type"), taken.get("type")
        if "enum" in taken and ("enum" not in sent or any(value not in taken["enum"] for value in sent["enum"])):
            yield f"{path} can be other than {as_text(taken['enum'])}"
        elif wanted not in (None, kind) and (kind, wanted) != ("integer", "number"):
            yield f"{path} can be {kind or 'anything'}, against {wanted}"
            return
        for key in (key for key in (*_LEAST, *_MOST, *_OTHERS) if key in taken and kind != "null"):
            mine, other = sent.get(key), taken[key]
            if mine is None or (mine < other if key in _LEAST else mine > other if key in _MOST else mine != other):
                yield f"{path} need not keep to {key} {as_text(other)}"
        if kind == "array":
            mine, other = sent.get("items", {}), taken.get("items", {})
            yield from self._misfits(mine, other, f"{path}[]", seen)
            for at, (a, b) in enumerate(zip_longest(sent.get("prefixItems", ()), taken.get("prefixItems", ()))):
                yield from self._misfits(mine if a is None else a, other if b is None else b, f"{path}[{at}]", seen)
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


def _by_kind(branch: Json) -> list[Json]:
    """Listed values say what their type is."""
    if "enum" not in branch or "type" in branch:
        return [branch]
    values: dict[str, list[Any]] = {}
    for value in branch["enum"]:
        values.setdefault(_KINDS.get(type(value), "null"), []).append(value)
    return [branch | {"type": kind, "enum": each} for kind, each in values.items()]


def _branches(node: Any, root: Json, depth: int = 0) -> list[Json]:
    """A schema as alternatives that have one type each, and no reference or combination."""
    if not isinstance(node, dict) or depth > MAX_DEPTH:
        return [{}] * bool(node)
    own = {key: value for key, value in node.items() if key not in _COMBINING}
    own |= {"enum": [own.pop("const")]} if "const" in own else {}
    if "unevaluatedProperties" in own:  # once the parts are merged, the two mean the same
        own.setdefault("additionalProperties", own.pop("unevaluatedProperties"))
    kinds = own.get("type")
    found = [own | {"type": kind} for kind in kinds] if isinstance(kinds, list) else [own]
    choices = [*([part] for part in node.get("allOf", ())), *filter(None, map(node.get, ("anyOf", "oneOf")))]
    choices += [[_target(node["$ref"], root)]] if "$ref" in node else []
    for parts in choices:
        others = [each for part in parts for each in _branches(part, root, depth + 1)]
        found = [both for one in found for other in others if (both := _both(one, other)) is not None]
    return found


def _target(reference: str, root: Json) -> Any:
    found = referred(root, reference)
    return {"$dynamicRef": reference} if found is None else found  # an anchor is compared by its name


def _both(one: Json, other: Json) -> Json | None:
    """The schema of what fits two schemas, or None if nothing does."""
    both = one | other
    for key in (key for key in one.keys() & other.keys() if one[key] != other[key]):
        a, b = one[key], other[key]
        if key == "type" and {a, b} != {"integer", "number"}:
            return None
        if key in (*_LEAST, *_MOST, "type"):  # "integer" sorts before "number"
            both[key] = max(a, b) if key in _LEAST else min(a, b)
        elif key == "enum":
            both[key] = [value for value in a if value in b]
        elif key == "properties":
            both[key] = {name: {"allOf": [a.get(name, {}), b.get(name, {})]} for name in a | b}
        elif key in ("items", "additionalProperties"):
            both[key] = {"allOf": [a, b]}
        else:
            both[key] = a + b if key == "required" else {"both": [a, b]}
    return both
