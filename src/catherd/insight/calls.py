"""What a run's tools did: the audit trail of its calls, and the files that its sandboxes left."""

from collections.abc import Iterable
from typing import Any

import msgspec

from catherd.bus.journal import Record
from catherd.harness import scratch
from catherd.harness.messages import Call


def calls(records: Iterable[Record]) -> list[dict[str, Any]]:
    """Every call that came to the gate, in the order in which they ended."""
    return [
        {"at": record.at, "task": record.task, **msgspec.structs.asdict(record.read(Call))}
        for record in records
        if record.kind == "call"
    ]


def artifacts(records: Iterable[Record]) -> dict[str, dict[str, bytes]]:
    """The files of each task, as its last attempt left them."""
    found: dict[str, dict[str, bytes]] = {}
    for record in records:
        if record.kind == "attempt":
            found.pop(record.task, None)
        elif record.kind == scratch.KIND:
            found[record.task] = scratch.applied(found.get(record.task, {}), record.read(scratch.Changes))
    return {task: files for task, files in found.items() if files}
