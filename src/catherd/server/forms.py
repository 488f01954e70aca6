"""A form made from a JSON Schema, and the value that its fields spell."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from catherd.server.pages import as_json
from catherd.server.shapes import read_json
from catherd.spec.errors import InputError
from catherd.spec.limits import SIZE
from catherd.spec.schema import referred
from catherd.spec.text import UNSEEN
from catherd.spec.values import as_text

Control = Literal["text", "lines", "number", "choice", "json"]


@dataclass
class Field:
    name: str | None  # None where one field holds the whole value
    id: str
    path: str
    control: Control
    text: str
    required: bool = False
    help: str = ""
    choices: tuple[tuple[str, str], ...] = ()


class Form:
    """One field for each property of an object, and JSON for whatever has no control of its own."""

    def __init__(self, schema: Mapping[str, Any] | None, root: str, value: Any = None) -> None:
        schema, self._value = schema or {}, value
        properties = schema.get("properties")
        if properties and (value is None or (isinstance(value, dict) and value.keys() <= properties.keys())):
            self.fields = [self._field(schema, at, root, name) for at, name in enumerate(properties)]
        else:
            blank = "{}" if schema.get("type", "object") == "object" and root != "result" else ""
            self.fields = [Field(None, "f0", root, "json", blank if value is None else as_json(value))]

    def read(self, sent: Mapping[str, Any]) -> Any:
        """Raises InputError. What was typed stays in the fields, to be shown again."""
        found, problems = {}, []
        for field in self.fields:
            field.text = str(sent.get(field.id, "")).replace("\r\n", "\n")
            try:
                if field.control in ("text", "lines"):
                    if field.text or field.required or field.name in (self._value or ()):
                        found[field.name] = field.text
                elif field.text.strip():
                    found[field.name] = self._parsed(field)
            except InputError as error:
                problems += error.problems
        if problems:
            raise InputError(problems)
        return found.get(None) if self.fields[0].name is None else found

    def _parsed(self, field: Field) -> Any:
        try:
            return read_json(field.text, field.path, SIZE)
        except InputError:
            if field.control == "number":
                raise InputError([f"{field.path}: should be a number, such as 1200 or 0.5"]) from None
            raise

    def _field(self, schema: Mapping[str, Any], at: int, root: str, name: str) -> Field:
        node = _plain(schema["properties"][name], schema)
        given = node.get("default") if self._value is None else self._value.get(name)
        is_given = given is not None or name in (self._value or ())
        field = Field(name, f"f{at}", f"{root}.{name}", "json", as_json(given) if is_given else "")
        field.required, field.help = name in schema.get("required", ()), str(node.get("description", ""))
        if (options := node.get("enum") or ([True, False] if node.get("type") == "boolean" else None)) and (
            not is_given or given in options
        ):
            field.control, field.text = "choice", json.dumps(given) if is_given else ""
            field.choices = tuple((json.dumps(option), as_text(option)) for option in options)
        elif node.get("type") in ("number", "integer"):
            field.control = "number"
        # A text control would not send back a null or a control character as it was.
        elif node.get("type") == "string" and (not is_given or (isinstance(given, str) and not UNSEEN.search(given))):
            field.text = given or ""
            field.control = "lines" if "\n" in field.text or node.get("maxLength", 0) > 200 else "text"
        return field


def _plain(node: Any, root: Mapping[str, Any]) -> dict[str, Any]:
    """See through a reference, and through "this or null"."""
    if not isinstance(node, dict):
        return {}
    if len(kinds := [each for each in node.get("anyOf", ()) if each != {"type": "null"}]) == 1:
        return _plain(kinds[0], root) | node
    target = referred(root, node.get("$ref"))
    return (target if isinstance(target, dict) else {}) | node
