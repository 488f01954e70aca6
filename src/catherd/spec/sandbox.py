"""The walls that sandboxed code runs inside."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema
from pydantic.dataclasses import dataclass

from catherd.spec.fields import DECLARED, Duration, Listed, Positive

_UNITS = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_HOST = re.compile(r"(\*|(\*\.)?[\w-]+(\.[\w-]+)*|\[[0-9a-f:.]+\])(:(\d{1,5}|\*))?")


def _bytes(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]+)", value.lower())
    if not found or found[2] not in _UNITS:
        raise ValueError(f"'{value}' is not a size; write 64KB, 512MB, 2GB or a number of bytes")
    return int(float(found[1]) * _UNITS[found[2]])


def _host(text: str) -> str:
    if not _HOST.fullmatch(text := text.lower()):
        raise ValueError(f"'{text}' is not a host; write example.com, *.example.com or example.com:8443")
    return text


Size = Annotated[Positive, BeforeValidator(_bytes), WithJsonSchema({"type": ["string", "integer"]})]
Hosts = Annotated[Sequence[Annotated[str, AfterValidator(_host)]], Listed]


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class Sandbox:
    """The limits of one sandboxed call, and the back end that holds it to them."""

    backend: Literal["auto", "bubblewrap", "monty", "docker", "podman"] = "auto"
    time: Annotated[Duration, Field(gt=0)] = 10.0
    memory: Size = 512_000_000
    processes: Positive = 64
    output: Size = 1_000_000
    disk: Size = 32_000_000
    hosts: Hosts = ()
    image: str = "python:3.14-slim"


def _as_sandbox(value: Any) -> Any:
    return {} if value is True else None if value is False else value


DeclaredSandbox = Annotated[Sandbox | None, BeforeValidator(_as_sandbox, json_schema_input_type=Sandbox | bool)]
