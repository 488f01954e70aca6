"""A mailbox as its handler sees it: the records so far, and fenced writes."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import msgspec

from catherd.bus import journal
from catherd.bus.dispatcher import Address
from catherd.bus.journal import Record
from catherd.bus.post import Post
from catherd.spec.errors import StoreError
from catherd.spec.values import encode
from catherd.store.database import Transaction

if TYPE_CHECKING:
    from catherd.bus.bus import Bus

_MINE = "WHERE run = ? AND task = ? AND epoch = ?"


class Fenced(BaseException):
    """The mailbox has passed to another worker, or the bus is closing. No handler may catch this and go on."""


class Mailbox:
    """A handler is ordinary async code. It starts again from the top after a crash, and finds its records here."""

    def __init__(self, bus: Bus, address: Address, epoch: int, records: list[Record]) -> None:
        self.bus, self.address, self.epoch = bus, address, epoch
        self.run, self.task = address.run, address.task
        self.records: dict[str, Record] = {}
        # The records that this handler did not write itself, in the journal's order.
        self.mail: list[Record] = []
        self.on_mail: Callable[[], None] = lambda: None
        self.borrow: Callable[[str], Record | None] | None = None  # finds a missing record in another journal
        self.parked_at: float | None = None
        self.acting = 0
        self.closed = self.leaving = False
        self._broken: StoreError | None = None
        self._cursor = self._committing = 0
        self._unsaved: list[Record] = []
        self._deferred: list[Callable[[Post], object]] = []
        self._bell: asyncio.Event | None = None
        self._take(records)

    def get[T](self, key: str, kind: type[T]) -> T | None:
        if (record := self.records.get(key)) is None and self.borrow and (record := self.borrow(key)):
            self.write(key, record.kind, msgspec.Raw(record.body))
        return record.read(kind) if record else None

    def write(self, key: str, kind: str, value: Any, also: Callable[[Post], object] | None = None) -> None:
        """Add a record to the next commit, with other changes that stand or fall with it."""
        self.records[key] = record = Record(0, self.task, key, kind, 0.0, encode(value))
        self._unsaved.append(record)
        if also:
            self._deferred.append(also)

    async def commit[T](self, work: Callable[[Post], T] | None = None, *, sync: bool = False) -> T:
        """Save what was written, fetch new mail, and run `work`, all in one transaction."""
        return await self._transact(work, sync, self._hold)

    async def flush(self) -> None:
        if self._unsaved or self._committing:
            await self.commit()

    async def wait(self, until: float | None = None, *, busy: bool = False) -> None:
        """Give up the lease until mail comes or the time is reached. A `busy` wait does not wait for a person."""
        seen = len(self.mail)
        bell = self._bell = self._bell or asyncio.Event()

        def park(tx: Transaction, flagged: bool) -> None:
            if len(self.mail) > seen or bell.is_set():
                return self._hold(tx, flagged)
            sql = f"UPDATE mailboxes SET worker = NULL, due = ?, busy = ?, mail = 0, strikes = 0 {_MINE}"
            tx.execute(sql, until, int(busy), self.run, self.task, self.epoch)
            return tx.after(lambda: None if bell.is_set() else self.bus.parked(self))

        await self._transact(None, False, park)
        if len(self.mail) == seen:
            timer = asyncio.get_running_loop().call_later(until - time.time(), self.ring) if until else None
            try:
                await bell.wait()
            finally:
                if timer:
                    timer.cancel()
            await self.commit()

    async def close[T](self, work: Callable[[Post], T], *, sync: bool = False) -> T:
        """The last commit. The mailbox goes, and its records stay in the journal."""

        def remove(tx: Transaction, _: bool) -> None:
            tx.execute(f"DELETE FROM mailboxes {_MINE}", self.run, self.task, self.epoch)

        result = await self._transact(work, sync, remove)
        self.closed = True
        return result

    def ring(self) -> None:
        if self._bell:
            self._bell.set()
            self._bell = None
            self.bus.woke(self)
        else:
            self.bus.spawn(self.commit())

    @contextmanager
    def uninterrupted(self) -> Iterator[None]:
        """Mark work that a closing bus lets finish, because cutting it short would leave it in doubt."""
        if self.leaving or self.bus.closing:
            raise Fenced
        self.acting += 1
        try:
            yield
        finally:
            self.acting -= 1

    async def _transact[T](
        self, work: Callable[[Post], T] | None, sync: bool, then: Callable[[Transaction, bool], None]
    ) -> T:
        # On PostgreSQL, other coroutines run between the statements, and may write to this mailbox or ring it.
        def transaction(tx: Transaction) -> Any:
            post = Post(self.bus, tx, self.run)
            if self._broken:
                raise self._broken
            rows = tx.execute(f"SELECT mail, worker FROM mailboxes {_MINE}", self.run, self.task, self.epoch)
            if self.closed or not rows:
                return Fenced
            [(mail, worker)] = rows
            if mail:
                self._take(journal.of_task(tx, self.run, self.task, self._cursor))
                tx.after(self._delivered)
            self._save(post)
            result = work(post) if work else None
            self._save(post)
            then(tx, bool(mail) or (worker is None and not self._bell))
            return result

        self._committing += 1
        try:
            result = await self.bus.database.write(transaction, sync=sync)
        except StoreError as error:
            self._broken = error  # what this handler holds in memory may now be ahead of the store
            raise
        finally:
            self._committing -= 1
        if result is Fenced:
            self.bus.lost(self)
            raise Fenced
        return result  # type: ignore[no-any-return]

    def _save(self, post: Post) -> None:
        if not self._unsaved:
            return
        tx, unsaved, deferred = post.tx, self._unsaved, self._deferred
        self._unsaved, self._deferred = [], []

        def put_back(error: BaseException) -> None:
            self._unsaved[:0], self._deferred[:0] = unsaved, deferred
            if isinstance(error, StoreError):
                self._broken = error

        tx.failed(put_back)
        now = tx.now
        tx.execute_many(journal.APPEND, [(self.run, self.task, r.key, r.kind, now, r.body) for r in unsaved])
        if tap := self.bus.tap:
            tx.after(lambda: tap(self.run, unsaved))
        for change in deferred:
            change(post)
        self._save(post)

    def _hold(self, tx: Transaction, stale: bool) -> None:
        if stale:
            sql = f"UPDATE mailboxes SET worker = ?, due = ?, busy = 1, mail = 0 {_MINE}"
            tx.execute(sql, self.bus.worker, tx.now + self.bus.lease, self.run, self.task, self.epoch)

    def _take(self, records: list[Record]) -> None:
        for record in records:
            self._cursor = record.id
            if record.key not in self.records:
                self.records[record.key] = record
                self.mail.append(record)

    def _delivered(self) -> None:
        if self._bell:
            self.ring()
        self.on_mail()
