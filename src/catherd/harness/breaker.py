"""Circuit breakers, which spare an agent or a model that keeps failing."""

import time
from dataclasses import dataclass, field

THRESHOLD = 5
REST = 30.0


@dataclass
class Breakers:
    _failures: dict[str, tuple[int, float]] = field(default_factory=dict)

    def allows(self, name: str) -> bool:
        """Closed, or open for long enough that one caller may try."""
        count, last = self._failures.get(name, (0, 0.0))
        if count < THRESHOLD:
            return True
        if is_rested := time.monotonic() - last > REST:
            self._failures[name] = count, time.monotonic()
        return is_rested

    def record(self, name: str, ok: bool) -> None:
        if ok:
            self._failures.pop(name, None)
        else:
            self._failures[name] = self._failures.get(name, (0, 0.0))[0] + 1, time.monotonic()
