"""The kinds of value that declarations are made of."""

import re
from collections.abc import Callable
from datetime import timedelta
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, PlainSerializer, WithJsonSchema

from catherd.spec import code
from catherd.spec.schema import Schema

DECLARED = ConfigDict(extra="forbid", defer_build=True)
NAME = re.compile(r"\w[\w-]{0,63}")
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_SPAN = r"(\d+(?:\.\d+)?) ?(ms|s|m|h|d|w) ?"


def seconds(value: Any) -> Any:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if not isinstance(value, str):
        return value
    if not re.fullmatch(f"(?:{_SPAN})+", value):
        raise ValueError(f"'{value}' is not a duration; give it a unit, as in 500ms, 30s, 15m, 2h or 7d")
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_SPAN, value))


def _schema(declared: Any) -> Schema:
    return declared if isinstance(declared, Schema) else Schema(code.find(declared))


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Count = Annotated[int, Field(strict=True, ge=0)]
Positive = Annotated[int, Field(strict=True, ge=1)]
Amount = Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)]
Flag = Annotated[bool, Field(strict=True)]
Duration = Annotated[Amount, BeforeValidator(seconds), WithJsonSchema({"type": ["string", "number"]})]
Listed = BeforeValidator(_listed, json_schema_input_type=list[str] | str)
Condition = Annotated[
    str,
    BeforeValidator(lambda value: str(value).lower() if isinstance(value, bool) else value),
    WithJsonSchema({"type": ["string", "boolean"], "description": "A CEL expression."}),
]
Code = Annotated[
    Callable[..., Any],
    BeforeValidator(code.find),
    PlainSerializer(code.reference),
    WithJsonSchema({"type": "string", "description": "module:name"}),
]
# Declared as JSON Schema, a Python type or `module:Type`; held as a Schema.
Shape = Annotated[
    Any,
    BeforeValidator(_schema),
    PlainSerializer(lambda schema: schema.json),
    WithJsonSchema({"type": ["object", "string"], "description": "JSON Schema, or module:Type"}),
]
