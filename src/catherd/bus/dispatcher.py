"""The port that tells other processes of due mailboxes. SQL holds the truth, so hints may be lost or doubled."""

from collections.abc import Callable, Collection
from typing import NamedTuple, Protocol


class Address(NamedTuple):
    run: str
    task: str
    queue: str


Done = Callable[[], None]
Hear = Callable[[Address, Done], None]


class Dispatcher(Protocol):
    is_connected: bool

    def announce(self, address: Address) -> bool:
        """Hint that a mailbox is due. False if there is no way to."""

    async def listen(self, queues: Collection[str], ahead: int, hear: Hear) -> None:
        """Pass on hints. At most `ahead` of each queue are out until their `Done` is called."""

    async def stop_listening(self) -> None: ...


class InProcess:
    """Tells nobody. Other processes find what is due by polling."""

    is_connected = False

    def announce(self, address: Address) -> bool:
        return False

    async def listen(self, queues: Collection[str], ahead: int, hear: Hear) -> None:
        pass

    async def stop_listening(self) -> None:
        pass
