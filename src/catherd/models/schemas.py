"""Rewrites a tool's schema into what every provider takes. The gate still validates against the original."""

from typing import Any

from catherd.spec.schema import Json, referred
from catherd.spec.values import as_text, encode

MAX_INLINED = 200  # references; a schema that doubles at each level must not blow up
_DEFINITIONS = ("$defs", "definitions")
_BY_NAME = ("properties", "patternProperties")
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not", "if", "then", "else")
_NOT_AT_ROOT = ("anyOf", "oneOf", "allOf", "not", "enum", "const", "$ref")
_SIGNS = (b'"$ref"', b'Of"', b'"const"')
_OLLAMA = ("type", "description", "enum", "items", "properties", "required", "anyOf")


def portable(schema: Json) -> Json:
    """An object at the root, references written out unless they recur, and `anyOf` for `oneOf`."""
    text = encode(schema)
    if any(sign in text for sign in _SIGNS):
        schema = inlined(schema)
    if said := {key: schema[key] for key in _NOT_AT_ROOT if key in schema}:
        # Providers refuse these at the root. What the branches list is offered, and the rule is put in words.
        branches = [b for key in ("anyOf", "allOf") for b in said.get(key, ()) if isinstance(b, dict)]
        fields: Json = {}
        for name, node in (field for branch in branches for field in branch.get("properties", {}).items()):
            fields[name] = node if fields.get(name, node) == node else {"anyOf": [fields[name], node]}
        schema = _noted({key: value for key, value in schema.items() if key not in said}, said)
        schema["properties"] = fields | schema.get("properties", {})
    return schema | {"type": "object", "properties": schema.get("properties", {})}


def inlined(root: Json) -> Json:
    budget = MAX_INLINED

    def visit(node: Any, inside: tuple[str, ...]) -> Any:
        nonlocal budget
        if not isinstance(node, dict):
            return [visit(item, inside) for item in node] if isinstance(node, list) else node
        pointer = node.get("$ref")
        if pointer not in inside and budget and isinstance(target := referred(root, pointer), dict):
            beside = {key: value for key, value in node.items() if key != "$ref"}
            if not (beside.keys() & target.keys()) - {"description", "default", "title"}:
                budget -= 1
                return visit(target | beside, (*inside, str(pointer)))
        node = dict(node)
        for key in node.keys() & _BY_NAME:
            node[key] = {name: visit(inner, inside) for name, inner in node[key].items()}
        for key in (key for key in _NESTED if key in node):
            node[key] = visit(node[key], inside)
        if "oneOf" in node and "anyOf" not in node:
            node["anyOf"] = node.pop("oneOf")
            node.pop("discriminator", None)
        if "const" in node:
            node["enum"] = [node.pop("const")]
        return node

    found: Json = visit({key: value for key, value in root.items() if key not in _DEFINITIONS}, ("#",))
    return found | {key: root[key] for key in _DEFINITIONS if key in root and b'"$ref"' in encode(found)}


def for_ollama(node: Any) -> Any:
    """Ollama drops the keywords that it does not know, such as bounds, so they are put in words."""
    if not isinstance(node, dict):
        return {}
    kept = {key: value for key, value in node.items() if key in _OLLAMA}
    if "properties" in kept:
        kept["properties"] = {name: for_ollama(inner) for name, inner in kept["properties"].items()}
    if "anyOf" in kept:
        kept["anyOf"] = [for_ollama(branch) for branch in kept["anyOf"]]
    return _noted(kept, {key: value for key, value in node.items() if key not in _OLLAMA and value is not False})


def _noted(node: Json, rule: Json) -> Json:
    return node | {"description": f"{node.get('description', '')} Must fit {as_text(rule)}".strip()} if rule else node
