"""A run as one value, which can be kept as a file and opened elsewhere."""

from pathlib import Path
from typing import Any

import msgspec

from catherd.bus import journal
from catherd.bus.journal import Record
from catherd.flow import runs
from catherd.flow.runs import Result
from catherd.harness.messages import RunMessage
from catherd.spec.errors import UsageError
from catherd.spec.guards import Guard
from catherd.spec.values import decode, encode
from catherd.store.database import Transaction

FORMAT = 1


class Entry(msgspec.Struct):
    id: int
    task: str
    key: str
    kind: str
    at: float
    value: Any


class Recording(msgspec.Struct):
    format: int
    result: Result
    definition: dict[str, Any]
    journal: list[Entry]

    @property
    def records(self) -> list[Record]:
        return [Record(e.id, e.task, e.key, e.kind, e.at, encode(e.value)) for e in self.journal]

    @property
    def request(self) -> RunMessage:
        return msgspec.convert(next(entry.value for entry in self.journal if entry.kind == "run"), RunMessage)

    def without_secrets(self, env: dict[str, str]) -> Recording:
        """Schemas stay whole: a field that is called `password` is no secret."""
        guard = Guard(redact=["secrets"])
        cleaned = guard.apply(decode(encode(self)), env)
        for name, contract in self.definition["contracts"].items():
            cleaned["definition"]["contracts"][name] |= {side: contract[side] for side in ("input", "output")}
        cleaned["definition"]["code"] = self.definition["code"]  # hashes, under names such as `tool get_token`
        return msgspec.convert(cleaned, Recording)


def of_run(tx: Transaction, run_id: str) -> Recording:
    run_id = runs.find(tx, run_id)
    [(stored,)] = tx.execute(
        "SELECT body FROM definitions JOIN runs ON definition = definitions.id WHERE runs.id = ?", run_id
    )
    entries = [Entry(r.id, r.task, r.key, r.kind, r.at, r.value) for r in journal.of_run(tx, run_id)]
    return Recording(FORMAT, runs.result(tx, run_id), decode(stored), entries)


def of_file(path: Path) -> Recording:
    from catherd.spec.text import read_text

    try:
        data = decode(read_text(path))
        if isinstance(data, dict) and isinstance(data.get("format"), int) and data["format"] > FORMAT:
            raise UsageError(f"{path.name} was written by a newer version; upgrade catherd")
        found = msgspec.convert(data, Recording)
        _ = found.request
    except (msgspec.MsgspecError, RecursionError, StopIteration) as error:
        raise UsageError(f"{path.name} is not a run that `catherd export` wrote: {error}") from None
    return found
