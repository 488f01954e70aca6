"""Grounding ties a field or an argument to the evidence: as a rule for any model, and as a grammar where it can."""

import copy
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from catherd.harness.messages import CheckResult
from catherd.models.base import QUOTE
from catherd.spec.contract import EVIDENCE, VERIFYING, Ground
from catherd.spec.errors import dotted
from catherd.spec.expression import Expression, ExpressionError, expression
from catherd.spec.paths import inlined, opened, parse_path, values_at
from catherd.spec.schema import Json
from catherd.spec.values import brief, digest, strings

MAX_CHOICES = 500  # more than this makes a grammar slow, and the rule still holds
_SENTENCE = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])|\n\s*\n|\n(?=\s*[-*#\d])|(?:^|\n)#+ [^\n]*\n")  # noqa: RUF001


@dataclass(frozen=True)
class Rule:
    path: tuple[str, ...]
    ground: Ground
    source: Expression

    def __str__(self) -> str:
        kind = "is copied from" if self.ground.copy else "is one of" if self.ground.one_of else "is a quote from"
        return f"{'.'.join(self.path).replace('.[]', '[]')} {kind} {self.source.text}"

    def choices(self, seen: Mapping[str, Any]) -> list[Any]:
        found = self.source.evaluate(seen)
        if self.ground.quote:
            return [" ".join(s.split()) for text in strings(found) for s in _SENTENCE.split(text) if s.strip()]
        return list(found) if isinstance(found, list | dict) else [found]


class Grounding:
    """The rules for one root: `output`, or the arguments of one tool."""

    def __init__(self, root: str, declared: Mapping[str, Ground]) -> None:
        self.root, self.rules = root, list(_rules(root, tuple(declared.items())))
        self._copies = [rule for rule in self.rules if rule.ground.copy]

    def asked(self, schema: Json) -> Json:
        """The schema without the fields that the harness fills in."""
        schema = copy.deepcopy(schema) if self._copies else schema
        for rule in self._copies:
            parent, name = inlined(schema, opened(schema, rule.path[1:-1])), rule.path[-1]
            parent.get("properties", {}).pop(name, None)
            parent["required"] = [other for other in parent.get("required", ()) if other != name]
        return schema

    def narrowed(self, schema: Json, seen: Mapping[str, Any]) -> Json | None:
        """The schema with each grounded field held to its choices, or None while some evidence is missing."""
        schema = copy.deepcopy(schema)
        for rule in self.rules:
            if "output" in rule.source.reads:
                continue
            try:
                choices = [rule.source.evaluate(seen)] if rule.ground.copy else rule.choices(seen)
            except ExpressionError:
                return None
            if not rule.ground.copy and len(choices) <= MAX_CHOICES:
                node = opened(schema, rule.path[1:])
                if choices := choices + [None] * _allows_null(node):
                    node.update({"enum": choices} | ({QUOTE: True} if rule.ground.quote else {}))
                elif "[]" not in rule.path:
                    return None
        return schema

    def apply(self, value: Any, seen: Mapping[str, Any], defaults: Json | None = None) -> tuple[Any, list[CheckResult]]:
        """Fill in the copied fields, and test the others."""
        value, results = copy.deepcopy(value) if self._copies else value, []
        for rule in self.rules:
            try:
                whole = defaults | value if defaults and not rule.ground.copy else value
                detail = next(self._breaches(rule, whole, {**seen, "output": value}), None)
            except ExpressionError as error:
                detail = f"the evidence for it is missing: {error}"
            results.append(CheckResult(check=str(rule), ok=detail is None, detail=detail))
        return value, results

    def _breaches(self, rule: Rule, value: Any, seen: Mapping[str, Any]) -> Iterator[str]:
        if rule.ground.copy:
            found, holder, name = rule.source.evaluate(seen), value, rule.path[-1]
            for part in rule.path[1:-1]:
                holder = holder.setdefault(part, {}) if isinstance(holder, dict) else None
            if isinstance(holder, dict):
                # Changing an argument silently would make a call that the model did not ask for.
                if self.root != "output" and name in holder and digest(holder[name]) != digest(found):
                    yield f"{name} is set by the contract; leave it out"
                holder[name] = found
            return
        given = [(where, item) for where, item in values_at(value, rule.path[1:], (self.root,)) if item is not None]
        if given and rule.ground.quote:
            texts = [_plain(text) for text in strings(rule.source.evaluate(seen))]
            for where, item in given:
                if not isinstance(item, str) or not item.strip() or not any(_plain(item) in text for text in texts):
                    yield f"{dotted(where)} is not in the text word for word"
        elif given:
            choices = rule.choices(seen)
            allowed = set(map(digest, choices))
            for where, item in given:
                if digest(item) not in allowed:
                    # The agent may not have been granted the sources that the choices come from.
                    hint = "" if "sources" in rule.source.reads else f"; choose from {brief(choices, 500)}"
                    yield f"{dotted(where)} is {brief(item, 80)}, which is not in the evidence{hint}"


@lru_cache(maxsize=1024)
def _rules(root: str, declared: tuple[tuple[str, Ground], ...]) -> tuple[Rule, ...]:
    variables = VERIFYING if root == "output" else EVIDENCE
    grounds = [(tuple(parse_path(path)), ground) for path, ground in declared]
    return tuple(Rule(path, ground, expression(ground.text, variables)) for path, ground in grounds if path[0] == root)


def _allows_null(node: Json) -> bool:
    return "null" in node.get("type", ()) or {"type": "null"} in node.get("anyOf", ())


def _plain(text: str) -> str:
    """Line breaks and Unicode's composed forms make no difference to a quote."""
    return " ".join(unicodedata.normalize("NFC", text).split())
