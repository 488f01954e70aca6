"""The harness's own tools, which act on the run itself: emitting, delegating, remembering."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from catherd.spec.schema import Json, Schema
from catherd.spec.tool import Tool
from catherd.spec.values import decode, encode


@dataclass(frozen=True, eq=False)
class OwnTool(Tool):
    """Passes the gate like any tool. Its function takes the call's key and arguments, and may suspend the task.

    It is run again after a crash, so it journals what it changes under that key.
    """


def own_tool(
    function: Callable[[str, dict[str, Any]], Awaitable[Any]],
    name: str,
    description: str,
    required: Json,
    optional: Json | None = None,
    *,
    acts: bool = False,
) -> OwnTool:
    schema = {"type": "object", "properties": required | (optional or {}), "required": list(required)}
    return OwnTool(function, name, description, _compiled(encode(schema)), "idempotent" if acts else "read")


@lru_cache(maxsize=1024)
def _compiled(schema: bytes) -> Schema:
    return Schema(decode(schema))
