"""One kind of schema for inputs, outputs and arguments, written as JSON Schema or as a Python type."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import Any
from urllib.parse import unquote

import jsonschema_rs
from pydantic import PydanticUserError, TypeAdapter, ValidationError

from catherd.spec.errors import Where, describe, dotted, unknown
from catherd.spec.values import brief, encode

Json = dict[str, Any]

MAX_PROBLEMS = 10
_TYPES = ("array", "boolean", "integer", "null", "number", "object", "string")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalProperties")
_ALTERNATIVES = ("anyOf", "oneOf")
_PARTS = ("allOf", "$ref", "if", *_ALTERNATIVES)
_HOLDERS = (
    *_NESTED,
    *_ALTERNATIVES,
    "allOf",
    "not",
    "if",
    "then",
    "else",
    "contains",
    "propertyNames",
    "contentSchema",
    "unevaluatedProperties",
    "unevaluatedItems",
    "additionalItems",
)
_PLAIN = re.findall(
    r"\w+",
    """type enum const required dependentRequired dependencies format pattern multipleOf minimum maximum
    exclusiveMinimum exclusiveMaximum minLength maxLength minItems maxItems uniqueItems minContains maxContains
    minProperties maxProperties title description default examples example deprecated readOnly writeOnly
    contentEncoding contentMediaType discriminator""",
)


class Schema:
    """Validates strictly: no coercion, and no property that the schema does not list."""

    def __init__(self, declared: Any) -> None:
        self._adapter: TypeAdapter[Any] | None = None
        self._written = declared if isinstance(declared, Mapping) else {}
        try:
            if not isinstance(declared, Mapping):
                self._adapter = TypeAdapter(declared)
                declared = _untitled(self._adapter.json_schema())
            self.json: Json = _closed(dict(declared), _extended(declared))
            self._validator = jsonschema_rs.validator_for(self.json, validate_formats=True, offline=True)
        except jsonschema_rs.ValidationError as error:
            at = f" at {dotted(error.instance_path)}" if error.instance_path else ""
            is_type = error.instance_path[-1:] == ["type"] and isinstance(error.instance, str)
            problem = unknown("type", error.instance, _TYPES) if is_type else error.message
            raise ValueError(f"not a valid JSON Schema{at}: {problem}") from None
        except (PydanticUserError, jsonschema_rs.ReferencingError) as error:
            raise ValueError(f"cannot be used as a schema: {str(error).splitlines()[0]}") from None

    def problems(self, value: Any, name: str) -> list[str]:
        """What is wrong with a JSON value. Each problem starts with the path of its field."""
        if not self._validator.is_valid(value):
            return [_explain(error, name) for error in islice(self._validator.iter_errors(value), MAX_PROBLEMS)]
        try:
            self.build(value)
        except ValidationError as invalid:
            return [f"{dotted((name, *e['loc']))}: {e['msg']}" for e in invalid.errors()[:MAX_PROBLEMS]]
        except Exception as error:  # raised by a validator of the user's own
            return [f"{name}: {describe(error)}"]
        return []

    def build(self, value: Any) -> Any:
        """A valid JSON value as an instance of the declared type."""
        return self._adapter.validate_json(encode(value)) if self._adapter else value

    def typos(self) -> Iterator[tuple[Where, str]]:
        """JSON Schema ignores a keyword that it does not know, so a mistyped schema would accept anything."""
        return _typos(self._written, ())

    @cached_property
    def defaults(self) -> Json:
        fields = self.json.get("properties", {})
        return {name: node["default"] for name, node in fields.items() if isinstance(node, dict) and "default" in node}

    @property
    def is_object(self) -> bool:
        return self.json.get("type") == "object" or ("type" not in self.json and "properties" in self.json)


def referred(root: Mapping[str, Any], reference: Any) -> Any:
    """The schema that a `$ref` points to inside `root`, or None."""
    if not isinstance(reference, str) or not f"{reference}/".startswith("#/"):
        return None
    found: Any = root
    try:
        for part in unquote(reference).split("/")[1:]:
            found = found[int(part) if isinstance(found, list) else part.replace("~1", "/").replace("~0", "~")]
    except LookupError, TypeError, ValueError:
        return None
    return found


def is_closed(node: Json) -> bool:
    return node.get("additionalProperties") is False and "patternProperties" not in node


def _explain(error: jsonschema_rs.ValidationError, name: str) -> str:
    path = dotted((name, *error.instance_path))
    if isinstance(error.kind, jsonschema_rs.ValidationErrorKind.Required):
        return f"{path}.{error.kind.property}: is required"
    if isinstance(error.kind, jsonschema_rs.ValidationErrorKind.AdditionalProperties):
        return f"{path}.{brief(error.kind.unexpected[0], 80)}: is not a declared field"
    message = error.message
    return f"{path}: {message if len(message) < 300 else message[:100] + ' … ' + message[-180:]}"


def _typos(node: Any, at: Where) -> Iterator[tuple[Where, str]]:
    for index, item in enumerate(node) if isinstance(node, list) else ():
        yield from _typos(item, (*at, index))
    for key, inner in node.items() if isinstance(node, Mapping) else ():
        if key in (*_BY_NAME, "dependentSchemas") and isinstance(inner, Mapping):
            for name, item in inner.items():
                yield from _typos(item, (*at, key, name))
        elif key in _HOLDERS:
            yield from _typos(inner, (*at, key))
        elif key == "required" and isinstance(inner, list) and isinstance(fields := node.get("properties"), Mapping):
            for name in (name for name in inner if name not in fields):
                if "did you mean" in (hint := unknown("field", name, fields.keys() - set(inner))):
                    yield (*at, key), hint
        elif key == "enum" and isinstance(inner, list) and any(re.fullmatch("“.*”", str(each)) for each in inner):
            yield (*at, key), "curly quotes are a part of the value; write straight ones, or none"
        elif re.fullmatch(r"[a-zA-Z]+:\S+", key) and key.partition(":")[0] in _PLAIN:
            yield (*at, key), "put a space after the colon"
        elif key not in _PLAIN and not key.startswith(("$", "x-")):
            hint = unknown("schema keyword", key, (*_PLAIN, *_HOLDERS, *_BY_NAME))
            yield (
                (*at, key),
                hint if "did you mean" in hint else f"'{key}' is not a schema keyword; list fields under `properties`",
            )


def _within(node: Json, keys: tuple[str, ...], change: Any) -> Json:
    """Copy a schema with `change` applied to the schemas directly inside it."""
    node = dict(node)
    for key in keys:
        inner = node.get(key)
        if isinstance(inner, list):
            node[key] = [change(item) if isinstance(item, dict) else item for item in inner]
        elif isinstance(inner, dict) and key in _BY_NAME:
            node[key] = {name: change(item) if isinstance(item, dict) else item for name, item in inner.items()}
        elif isinstance(inner, dict):
            node[key] = change(inner)
    return node


def _untitled(node: Json) -> Json:
    """Pydantic's titles repeat the names, and would cost tokens in every request."""
    node = _within(node, (*_BY_NAME, *_NESTED, *_ALTERNATIVES), _untitled)
    node.pop("title", None)
    return node


def _extended(node: Any) -> set[str]:
    """The names of the definitions that some other schema adds properties to."""
    if isinstance(node, list):
        return set().union(*map(_extended, node))
    if not isinstance(node, Mapping):
        return set()
    parts = node["allOf"] if isinstance(node.get("allOf"), list) else [node] if "properties" in node else []
    own = {str(part["$ref"]).rpartition("/")[2] for part in parts if isinstance(part, Mapping) and "$ref" in part}
    return own.union(*map(_extended, node.values()))


def _closed(node: Json, extended: set[str], whole: bool = True) -> Json:
    """Refuse undeclared properties. A part of a composed schema stays open, and the whole is closed."""
    listed = node.get("properties")
    closed = _within(node, ("properties", "patternProperties", *_NESTED), lambda n: _closed(n, extended))
    closed = _within(closed, _ALTERNATIVES, lambda n: _closed(n, extended, whole and not listed))
    closed = _within(closed, ("allOf",), lambda n: _closed(n, extended, whole=False))
    for key in ("$defs", "definitions"):
        if isinstance(defined := node.get(key), dict):
            closed[key] = {
                name: _closed(item, extended, name not in extended) if isinstance(item, dict) else item
                for name, item in defined.items()
            }
    if not whole or "additionalProperties" in node or "unevaluatedProperties" in node:
        return closed
    if isinstance(listed, dict) and isinstance(required := node.get("required"), list):
        closed["properties"] |= {name: {} for name in required if isinstance(name, str) and name not in listed}
    if "allOf" in node or str(node.get("$ref")).rpartition("/")[2] in extended:
        closed["unevaluatedProperties"] = False
    elif listed:
        closed["unevaluatedProperties" if any(key in node for key in _PARTS) else "additionalProperties"] = False
    return closed
