"""Runs a handler for each mailbox that is due. One `due` column is both the timer and the lease."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from catherd.bus import journal
from catherd.bus.dispatcher import Address, Dispatcher
from catherd.bus.mailbox import Fenced, Mailbox
from catherd.bus.post import Post
from catherd.bus.workers import is_alive, new_worker
from catherd.spec.errors import StoreError
from catherd.store.database import Database, Transaction

T = TypeVar("T")
LEASE = 6.0
POLL = 0.25
RETRY = 1.0
LINGER = 60.0  # a waiting handler stays in memory this long, which spares it a replay
GRACE = 30.0
log = logging.getLogger("catherd")


@dataclass
class Watch:
    """Someone's interest in a run. `quiet` is set when this process has nothing to do for it."""

    quiet: asyncio.Event = field(default_factory=asyncio.Event)
    error: Exception | None = None


class Bus:
    def __init__(
        self, database: Database, dispatcher: Dispatcher, handle: Callable[[Mailbox], Awaitable[None]]
    ) -> None:
        self.database, self.dispatcher, self._handle = database, dispatcher, handle
        self.worker, self.lease = new_worker(), LEASE
        self.watched: dict[str, list[Watch]] = {}
        self.tap: Callable[[str, Sequence[journal.Record]], None] | None = None  # hears what this process commits
        self.closing = False
        self._resident: dict[Address, tuple[Mailbox, asyncio.Task[None]]] = {}
        self._awake: Counter[str] = Counter()
        self._background: set[asyncio.Task[Any]] = set()

    async def start(self) -> None:
        await self.dispatcher.start(self)
        self.spawn(self._poll())

    async def close(self) -> None:
        """Let effects in flight finish, then hand every mailbox back so that a resume need not wait."""
        self.closing = True
        give_up, held = time.monotonic() + GRACE, bool(self._resident)
        while self._resident and time.monotonic() < give_up:
            for mailbox, _ in list(self._resident.values()):
                if not mailbox.acting:
                    self._evict(mailbox)
            await asyncio.sleep(0.01 if self._resident else 0)
        for mailbox, _ in list(self._resident.values()):
            self._evict(mailbox)
        for task in self._background:
            task.cancel()
        if held:
            sql = "UPDATE mailboxes SET worker = NULL, epoch = epoch + 1, due = ? WHERE worker = ?"
            with suppress(StoreError):
                await self.database.write(lambda tx: tx.execute(sql, tx.now, self.worker))
        await self.dispatcher.close()

    async def post(self, run: str, work: Callable[[Post], T], *, sync: bool = False) -> T:
        """Act on a run from outside its handlers."""
        return await self.database.write(lambda tx: work(Post(self, tx, run)), sync=sync)

    @contextmanager
    def watch(self, run: str) -> Iterator[Watch]:
        self.watched.setdefault(run, []).append(watch := Watch())
        try:
            yield watch
        finally:
            self.watched[run] = [other for other in self.watched[run] if other is not watch]
            if not self.watched[run]:
                del self.watched[run]

    def is_working_on(self, run: str) -> bool:
        return run in self._awake

    def takes(self, address: Address) -> bool:
        return not self.closing and self.dispatcher.takes(address)

    async def pick_up(self, run: str) -> None:
        """Take what is due of one run, without waiting out the lease of a process that is known to be dead."""
        sql = "SELECT task, queue, worker, due FROM mailboxes WHERE run = ? AND due IS NOT NULL"
        now, rows = await self.database.read(lambda tx: (tx.now, tx.execute(sql, run)))
        claims = []
        for task, queue, worker, due in rows:
            dead = worker if worker and is_alive(worker) is False else None
            if (dead or due <= now) and self.takes(address := Address(run, task, queue)):
                claims.append(self.offer(address, dead))
        await asyncio.gather(*claims)

    async def offer(self, address: Address, dead: str | None = None) -> None:
        """Handle a mailbox if it is due. The new epoch fences off whoever had it before."""
        if address in self._resident:
            return self._resident[address][0].ring()

        def claim(post: Post) -> None:
            for (epoch,) in post.tx.execute(
                "UPDATE mailboxes SET epoch = epoch + 1, worker = ?, due = ?, busy = 1, mail = 0"
                " WHERE run = ? AND task = ? AND (due <= ? OR worker = ?) RETURNING epoch",
                *(self.worker, post.tx.now + self.lease, address.run, address.task, post.tx.now, dead),
            ):
                self.activate(post.tx, address, epoch)

        return await self.post(address.run, claim)

    def activate(self, tx: Transaction, address: Address, epoch: int) -> None:
        records = journal.of_task(tx, address.run, address.task)
        tx.after(lambda: self._admit(Mailbox(self, address, epoch, records)))

    def ring(self, addresses: Sequence[Address]) -> None:
        """Mail has been committed to these mailboxes."""
        for address in addresses:
            if address in self._resident:
                self._resident[address][0].ring()
            elif self.takes(address):
                self._count(address.run, +1)
                self.spawn(self.offer(address)).add_done_callback(lambda _, run=address.run: self._count(run, -1))  # type: ignore[misc]
            else:
                self.dispatcher.announce([address])

    def parked(self, mailbox: Mailbox) -> None:
        if mailbox.parked_at is None and not mailbox.closed:
            mailbox.parked_at = time.monotonic()
            self._count(mailbox.run, -1)

    def woke(self, mailbox: Mailbox) -> None:
        if mailbox.parked_at is not None and not mailbox.closed:
            mailbox.parked_at = None
            self._count(mailbox.run, +1)

    def lost(self, mailbox: Mailbox) -> None:
        if not mailbox.closed:
            self._evict(mailbox)

    def spawn(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        """Do housekeeping that the next poll makes up for if it fails."""

        def done(task: asyncio.Task[Any]) -> None:
            self._background.discard(task)
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                log.warning("%s", error)

        self._background.add(task := asyncio.create_task(work))
        task.add_done_callback(done)
        return task

    def _admit(self, mailbox: Mailbox) -> None:
        self._count(mailbox.run, +1)
        if stale := self._resident.get(mailbox.address):
            self._evict(stale[0])
        self._resident[mailbox.address] = mailbox, asyncio.create_task(self._serve(mailbox))

    async def _serve(self, mailbox: Mailbox) -> None:
        try:
            await self._handle(mailbox)
        except Fenced:
            pass
        except Exception as error:
            # The mailbox is handed back, and tried again after a pause by whoever wants the run.
            for watch in self.watched.get(mailbox.run, ()):
                watch.error = error
                watch.quiet.set()
            if mailbox.run not in self.watched:
                log.error("run %s is held up: %s", mailbox.run, error)
            place = mailbox.run, mailbox.task, mailbox.epoch
            release = "UPDATE mailboxes SET worker = NULL, due = ? WHERE run = ? AND task = ? AND epoch = ?"
            self.spawn(self.post(mailbox.run, lambda p: p.tx.execute(release, p.tx.now + RETRY, *place)))
        finally:
            self._forget(mailbox)

    def _evict(self, mailbox: Mailbox) -> None:
        self._resident[mailbox.address][1].cancel()
        self._forget(mailbox)

    def _forget(self, mailbox: Mailbox) -> None:
        mailbox.closed = True
        if self._resident.get(mailbox.address, (None,))[0] is mailbox:
            del self._resident[mailbox.address]
            if mailbox.parked_at is None:
                self._count(mailbox.run, -1)

    def _count(self, run: str, change: int) -> None:
        self._awake[run] += change
        if not self._awake[run]:
            del self._awake[run]
            for watch in self.watched.get(run, ()):
                watch.quiet.set()

    async def _poll(self) -> None:
        renewed = time.monotonic()
        while True:
            await asyncio.sleep(POLL)
            with suppress(StoreError):  # the handlers and the watchers meet it too, and report it
                if self._resident and time.monotonic() - renewed > self.lease / 6:
                    renewed = time.monotonic()
                    await self._renew()
                await self._sweep()
            for run, watches in self.watched.items():
                for watch in watches if run not in self._awake else ():
                    watch.quiet.set()

    async def _renew(self) -> None:
        """Extend this worker's leases, and notice the mail and the takeovers of other processes."""
        awake = [mailbox for mailbox, _ in self._resident.values() if mailbox.parked_at is None]
        sql = "UPDATE mailboxes SET due = ? WHERE worker = ? AND due IS NOT NULL RETURNING run, task, mail"
        rows = await self.database.write(lambda tx: tx.execute(sql, tx.now + self.lease, self.worker)) if awake else []
        quiet = {(run, task) for run, task, mail in rows if not mail}
        for mailbox in awake:
            if (mailbox.run, mailbox.task) not in quiet and not mailbox.closed and mailbox.parked_at is None:
                mailbox.ring()
        for mailbox, _ in list(self._resident.values()):
            if mailbox.parked_at is not None and time.monotonic() - mailbox.parked_at > LINGER:
                self._evict(mailbox)

    async def _sweep(self) -> None:
        sql = "SELECT run, task, queue FROM mailboxes WHERE due <= ? ORDER BY due"
        due = [Address(*row) for row in await self.database.read(lambda tx: tx.execute(sql, tx.now))]
        await asyncio.gather(*(self.offer(address) for address in due if self.takes(address)))
        self.dispatcher.announce([address for address in due if not self.takes(address)])
