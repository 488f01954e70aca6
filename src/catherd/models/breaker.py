"""Circuit breakers, which spare an agent or a model that keeps failing."""

import time
from collections import deque
from dataclasses import dataclass, field

THRESHOLD = 5
REST = 30.0


@dataclass
class Breakers:
    """One opens at THRESHOLD failures among its last `window` calls. By default, that is so many in a row."""

    window: int = THRESHOLD
    _recent: dict[str, deque[bool]] = field(default_factory=dict)
    _open: dict[str, float] = field(default_factory=dict)  # until when
    _trying: set[str] = field(default_factory=set)

    def is_resting(self, name: str) -> bool:
        return name in self._open and time.monotonic() < self._open[name]

    def allows(self, name: str) -> bool:
        """Closed, or open for long enough that one caller may try."""
        if name not in self._open:
            return True
        if is_rested := not self.is_resting(name):
            self.rest(name, REST)
            self._trying.add(name)
        return is_rested

    def record(self, name: str, ok: bool) -> None:
        if name in self._trying:
            self._trying.discard(name)
            if ok:
                del self._open[name]
        elif name not in self._open and (not ok or name in self._recent):  # a late result reopens nothing
            recent = self._recent.setdefault(name, deque(maxlen=self.window))
            recent.append(ok)
            if recent.count(False) >= THRESHOLD:
                self.rest(name, REST)

    def rest(self, name: str, seconds: float) -> None:
        self._open[name] = time.monotonic() + seconds
        self._recent.pop(name, None)
