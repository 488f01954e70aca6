"""The port that decides which process handles a mailbox. SQL holds the truth, so hints may be lost or doubled."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from catherd.bus.bus import Bus


class Address(NamedTuple):
    run: str
    task: str
    queue: str


class Dispatcher(Protocol):
    async def start(self, bus: "Bus") -> None:
        """Begin to pass hints from other processes to `bus.offer`."""

    def takes(self, address: Address) -> bool:
        """Whether this process handles the mailbox itself, with no hint sent."""

    def announce(self, addresses: Sequence[Address]) -> None:
        """Hint to other processes that these mailboxes are due."""

    async def close(self) -> None: ...


class InProcess:
    """Handles the runs that this process waits for, or all of them. Other processes find theirs by polling."""

    def __init__(self, everything: bool = False) -> None:
        self.everything = everything

    async def start(self, bus: "Bus") -> None:
        self._bus = bus

    def takes(self, address: Address) -> bool:
        return self.everything or address.run in self._bus.watched

    def announce(self, addresses: Sequence[Address]) -> None:
        pass

    async def close(self) -> None:
        pass
