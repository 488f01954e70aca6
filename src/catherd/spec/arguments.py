"""A call's arguments as its function will get them, for approval conditions and for telling two calls apart."""

from decimal import Decimal
from typing import Any

from pydantic import BaseModel, SecretBytes, SecretStr

from catherd.spec.values import as_text, decode, lenient


def as_data(value: Any, *, chosen: bool = False) -> Any:
    """Validated Python values as JSON, in one spelling for each meaning.

    With `chosen`, a model's defaults are left out: one that makes a new id would make every repeat a new effect.
    """
    if isinstance(value, BaseModel):
        fields = {
            name: info
            for name, info in type(value).model_fields.items()
            if not chosen or name in value.model_fields_set
        }
        given = {name: getattr(value, name) for name in fields} | (value.model_extra or {})
        given = {
            name: item
            for name, item in given.items()
            if not (chosen and name in fields and item == fields[name].default)
        }
        return {
            (fields[name].alias if name in fields else None) or name: as_data(item, chosen=chosen)
            for name, item in given.items()
        }
    if isinstance(value, dict):
        return {as_text(as_data(key)): as_data(item, chosen=chosen) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = [as_data(item, chosen=chosen) for item in value]
        return sorted(items, key=as_text) if isinstance(value, set | frozenset) else items
    if isinstance(value, Decimal):
        return float(value)
    if isinstance(value, SecretStr | SecretBytes):
        return as_data(value.get_secret_value())
    return value if value is None or type(value) in (str, int, float, bool) else decode(lenient(value))
