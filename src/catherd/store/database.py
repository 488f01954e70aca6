"""The port to a database. The engine's SQL is written once, in the dialect that SQLite and PostgreSQL share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

Row = tuple[Any, ...]


class Transaction(Protocol):
    """Statements take `?` parameters. `now` is the database's clock, in seconds since 1970."""

    skip_locked: str  # ends a SELECT that passes over the rows which other transactions hold

    @property
    def now(self) -> float: ...

    def execute(self, sql: str, *parameters: Any) -> list[Row]: ...

    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None: ...

    def lock(self, name: str) -> None:
        """Keep out, until this transaction ends, all others that lock the same name. `a` covers `a/b`."""

    def after(self, callback: Callable[[], None]) -> None:
        """Call back on the event loop once the transaction is committed."""

    def failed(self, callback: Callable[[BaseException], None]) -> None:
        """Call back if it is rolled back or its fate is unknown, even if its caller has stopped waiting."""


class Presence:
    """What a database can tell of the processes that use it. A file can tell nothing."""

    is_shared = False
    is_connected = True
    has_workers = False

    @property
    def is_steady(self) -> bool:
        """False for a while after an outage, in which nobody could renew a lease."""
        return True

    async def join(self, worker: str, *, working: bool = False) -> None:
        """Make this process known."""

    def is_present(self, worker: str) -> bool:
        return False

    def is_gone(self, worker: str) -> bool:
        return False


class Database(Protocol):
    """Runs plain functions as transactions. Its own failures are raised as StoreError."""

    presence: Presence

    async def write[T](self, work: Callable[[Transaction], T], *, sync: bool = False) -> T:
        """Commit `work`. With `sync`, it and all before it are on the disk on return."""

    async def read[T](self, work: Callable[[Transaction], T]) -> T: ...

    async def close(self) -> None: ...
