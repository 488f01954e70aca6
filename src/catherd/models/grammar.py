"""Compiles the calls that are open to a model into a llama.cpp grammar (GBNF).

A grammar only steers. What it does not express, such as a pattern or a wide range, the gate and the checks enforce.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

from catherd.spec.schema import Json, referred

MAX_REPEAT = 1000  # llama.cpp refuses longer counted repetitions
MAX_RANGE = 200
_COMMON = r"""
char ::= [^"\\\x00-\x1F\x7F] | "\\" ["\\/bfnrt]
sentence ::= [^a-z({\n] [^({\n]{0,160} "\n"
string ::= "\"" char* "\""
integer ::= "-"? ("0" | [1-9] [0-9]{0,15})
number ::= integer ("." [0-9]{1,15})?
boolean ::= "true" | "false"
null ::= "null"
any ::= string | number | boolean | null | object | array
object ::= "{" (string ": " any (", " string ": " any)*)? "}"
array ::= "[" (any (", " any)*)? "]"
"""


def grammar(moves: Mapping[str, Json], *, in_words: bool = False) -> str:
    """The grammar of `name({...})`, for each name with the schema of its arguments. A sentence can come first."""
    rules: list[str] = []
    calls = [f'{_text(name + "(")} {_Compiler(schema, rules).rule(schema)} ")"' for name, schema in moves.items()]
    root = f"root ::= {'sentence ' * in_words}({' | '.join(calls)})\n"
    return root + "\n".join(f"r{n} ::= {body}" for n, body in enumerate(rules)) + _COMMON


class _Compiler:
    def __init__(self, root: Json, rules: list[str]) -> None:
        self._root, self._rules = root, rules
        self._references: dict[str, str] = {}

    def rule(self, node: Any) -> str:
        return self._named(self._body(node)) if isinstance(node, dict) else "any"

    def _named(self, body: str) -> str:
        self._rules.append(body)
        return f"r{len(self._rules) - 1}"

    def _body(self, node: Json) -> str:
        if "const" in node or "enum" in node:
            values = node["enum"] if "enum" in node else [node["const"]]
            return " | ".join(_text(json.dumps(value, ensure_ascii=False)) for value in values) or "null"
        if str(node.get("$ref")).startswith("#"):
            return self._reference(node["$ref"])
        if "properties" not in node and (branches := node.get("anyOf") or node.get("oneOf")):
            return " | ".join(map(self.rule, branches))
        kinds = node.get("type") or ("object" if "properties" in node else "array" if "items" in node else "any")
        return " | ".join(self._typed(kind, node) for kind in ([kinds] if isinstance(kinds, str) else kinds))

    def _typed(self, kind: str, node: Json) -> str:
        if kind == "object" and "properties" in node:
            return f'"{{" {self._fields(node)} "}}"'
        if kind == "object" and isinstance(node.get("additionalProperties"), dict):
            pair = f'string ": " {self.rule(node["additionalProperties"])}'
            return f'"{{" ({pair} (", " {pair})*)? "}}"'
        if kind == "array":
            item, least, most = self.rule(node.get("items")), node.get("minItems", 0), node.get("maxItems")
            items = f'{item} (", " {item}){_times(least - 1, most and most - 1)}'
            return '"[]"' if most == 0 else f'"[" ({items}){"" if least else "?"} "]"'
        if kind == "string":
            return f'"\\"" char{_times(node.get("minLength", 0), node.get("maxLength"))} "\\""'
        if kind == "integer" and (values := _few_integers(node)):
            return " | ".join(f'"{value}"' for value in values)
        return kind

    def _fields(self, node: Json) -> str:
        """Fields come in their declared order, so a schema can ask for the reasons before the verdict."""
        first, rest = '""', '""'  # what may follow when no field, or some field, has been written
        for name, inner in reversed(node["properties"].items()):
            pair = f"{_text(json.dumps(name, ensure_ascii=False) + ': ')} {self.rule(inner)} {rest}"
            if name in node.get("required", ()):
                first, rest = self._named(pair), self._named(f'", " {pair}')
            else:
                first, rest = self._named(f"{pair} | {first}"), self._named(f'", " {pair} | {rest}')
        return first

    def _reference(self, pointer: str) -> str:
        if pointer not in self._references:
            self._references[pointer] = name = self._named("")  # reserved first, since a schema can contain itself
            self._rules[int(name[1:])] = self.rule(referred(self._root, pointer))
        return self._references[pointer]


def _few_integers(node: Json) -> range:
    """The values of a narrow range, such as a rating."""
    least = max(node.get("minimum", -math.inf), node.get("exclusiveMinimum", -math.inf) + 1)
    most = min(node.get("maximum", math.inf), node.get("exclusiveMaximum", math.inf) - 1)
    return range(math.ceil(least), math.floor(most) + 1) if most - least <= MAX_RANGE else range(0)


def _times(least: int, most: int | None) -> str:
    return f"{{{min(max(least, 0), MAX_REPEAT)},{'' if most is None or most > MAX_REPEAT else most}}}"


def _text(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
