"""The port to a database. The engine's SQL is written once, in the dialect that SQLite and PostgreSQL share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
Row = tuple[Any, ...]


class Transaction(Protocol):
    """Statements take `?` parameters. `now` is the database's clock, in seconds since 1970."""

    now: float

    def execute(self, sql: str, *parameters: Any) -> list[Row]: ...

    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None: ...

    def lock(self, name: str) -> None:
        """Keep out, until this transaction ends, all others that lock the same name."""

    def after(self, callback: Callable[[], None]) -> None:
        """Call back on the event loop once the transaction is committed."""


class Database(Protocol):
    """Runs plain functions as transactions. Its own failures are raised as StoreError."""

    async def write(self, work: Callable[[Transaction], T], *, sync: bool = False) -> T:
        """Commit `work`. With `sync`, it and all before it are on the disk on return."""

    async def read(self, work: Callable[[Transaction], T]) -> T: ...

    async def close(self) -> None: ...
