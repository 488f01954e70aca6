"""JSON values, the only kind that is stored or passed between agents."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from pydantic_core import to_json

MAX_DEPTH = 64

encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder().decode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode
_NUL = re.compile(rb"(?<!\\)(?:\\\\)*\\u0000")


def plain(value: Any, max_size: int) -> Any:
    """Copy a value as JSON. Raises ValueError if JSON, or an expression, would not see it as it is."""
    try:
        data = to_json(value, inf_nan_mode="constants")
    except ValueError as error:
        hint = "; is an `await` missing?" if "'coroutine'" in str(error) else ""
        raise ValueError(f"is not JSON data ({error}){hint}") from None
    if len(data) > max_size:
        raise ValueError(f"takes {len(data):,} bytes, over the limit of {max_size:,}; pass bulk as a source")
    # CEL cuts a string at its first NUL, so a check would pass on half of the text.
    if b"\\u0000" in data and _NUL.search(data):
        raise ValueError("holds a NUL character")
    try:
        copy = decode(data)
    except msgspec.DecodeError:
        raise ValueError("holds NaN, an infinity or a number too large for JSON") from None
    if data.count(b"[") + data.count(b"{") > MAX_DEPTH and _too_deep(copy):
        raise ValueError(f"is nested more than {MAX_DEPTH} levels deep")
    return copy


def lenient(value: Any) -> bytes:
    """Encode whatever a tool returned: its effect has happened, so there must be a record of it."""
    try:
        return to_json(value, inf_nan_mode="null", serialize_unknown=True)
    except ValueError:
        return encode(ascii(value))


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else encode(value).decode()


def brief(value: Any, width: int = 200) -> str:
    text = as_text(value)
    return text if len(text) <= width else text[: width - 1] + "…"


def digest(*values: Any) -> str:
    """Identify values by meaning: the order of keys, and 100 against 100.0, make no difference."""
    return hashlib.blake2b(_encode_sorted(_whole(values)), digest_size=16).hexdigest()


def strings(value: Any) -> Iterator[str]:
    """Every piece of text inside a value."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings(item)


def _whole(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _whole(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_whole(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list))
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    return bool(level)
