"""A task's scratch folder. Each call's changes are journaled with it, and what stands at the end are its artifacts."""

from collections.abc import Mapping

from catherd.bus.mailbox import Mailbox

Changes = dict[str, bytes | None]
KIND = "artifact"
MAX_WRITTEN = 100_000_000  # over all of an attempt's calls


def applied(files: Mapping[str, bytes], changes: Changes) -> dict[str, bytes]:
    return {name: data for name, data in {**files, **changes}.items() if data is not None}


class Scratch:
    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox, self._written = mailbox, 0
        self.files: dict[str, bytes] = {}

    def recall(self, key: str) -> None:
        if record := self._mailbox.records.get(f"{key}.files"):
            self._take(record.read(Changes))

    def keep(self, key: str, files: Mapping[str, bytes]) -> str | None:
        """Journal what a call changed, or say why not. The call's own record must follow with no await between."""
        changes: Changes = {n: files.get(n) for n in {**self.files, **files} if files.get(n) != self.files.get(n)}
        if self._written + _size(changes) > MAX_WRITTEN:
            return f"its files were not kept: a task can write {MAX_WRITTEN:,} bytes in all"
        if changes:
            self._mailbox.write(f"{key}.files", KIND, changes)
            self._take(changes)
        return None

    def _take(self, changes: Changes) -> None:
        self.files, self._written = applied(self.files, changes), self._written + _size(changes)


def _size(changes: Changes) -> int:
    return sum(len(data or b"") for data in changes.values())
