"""The harness's own tools, which act on the run itself: emitting, delegating, remembering."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from catherd.bus.post import Post
from catherd.harness.task import Task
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


async def once(task: Task, key: str, work: Callable[[Post], Any]) -> Any:
    """Make a change and journal its result in one transaction, or give the result that was journaled."""

    def journaled(post: Post) -> Any:
        # Returned and not raised, since an error would roll back the task's other records too.
        if not isinstance(result := work(post), Exception):
            task.mailbox.write(key, "done", result)
        return result

    if (key := f"{key}.done") in task.mailbox.records:
        return task.mailbox.records[key].value
    task.guard()
    if isinstance(result := await task.mailbox.commit(journaled), Exception):
        raise result
    return result
