"""What built-in tools keep between calls, and what the gate hands to one call."""

import asyncio
import threading
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from catherd.spec.errors import NotDone, UsageError
from catherd.spec.settings import connect


class Workshop:
    """One for each open team, shared by all its runs. It holds nothing until a tool asks."""

    def __init__(self, folder: Path, env: Mapping[str, str]) -> None:
        self.folder, self.env = folder, env
        self.stack = AsyncExitStack()
        self._kept: dict[Any, Any] = {}
        self._lock = threading.RLock()

    def keep[T](self, key: Any, make: Callable[[], T]) -> T:
        with self._lock:
            if key not in self._kept:
                self._kept[key] = make()
            return self._kept[key]  # type: ignore[no-any-return]

    def settings(self, value: Any) -> Any:
        """Connection settings, with their variables filled in."""
        try:
            return connect(value, self.env)
        except UsageError as error:
            raise NotDone(str(error)) from None

    @property
    def sandboxes(self) -> asyncio.Semaphore:
        """Bounds what all the sandboxes of this process can take together."""
        return self.keep("sandboxes", lambda: asyncio.Semaphore(8))

    async def close(self) -> None:
        await self.stack.aclose()


@dataclass
class Bench:
    """One call's place in the workshop."""

    workshop: Workshop
    cpu_left: float | None = None
    files: dict[str, bytes] = field(default_factory=dict)  # the scratch folder, before the call and after it
    used: dict[str, Any] = field(default_factory=dict)  # goes into the journal as the call's resources
