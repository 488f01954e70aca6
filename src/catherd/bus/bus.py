"""Runs a handler for each mailbox that this process holds. One `due` column is both the timer and the lease."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from catherd.bus import journal, leases
from catherd.bus.dispatcher import Address, Dispatcher
from catherd.bus.mailbox import Fenced, Mailbox
from catherd.bus.post import Post
from catherd.bus.workers import is_alive, new_worker
from catherd.spec.errors import StoreError
from catherd.store.database import Database, Transaction

if TYPE_CHECKING:
    from catherd.bus.shift import Shift

LEASE = 6.0
SHARED_LEASE = 12.0  # a shared store reports a dead worker at once, so this only has to catch a frozen one
POLL = 0.25
RETRY = 1.0
LINGER = 60.0  # a waiting handler stays in memory this long, which spares it a replay
MAX_LINGERING = 1000
GRACE = 30.0
log = logging.getLogger("catherd")


@dataclass
class Watch:
    """Someone's interest in a run. `quiet` is set when this process has nothing to do for it."""

    quiet: asyncio.Event = field(default_factory=asyncio.Event)
    error: Exception | None = None


class Bus:
    """Handles the runs that this process waits for, unless workers do. On a `shift` it is a worker itself."""

    def __init__(
        self, database: Database, dispatcher: Dispatcher, handle: Callable[[Mailbox], Awaitable[None]]
    ) -> None:
        self.database, self.dispatcher, self._handle = database, dispatcher, handle
        self.presence = database.presence
        self.worker, self.lease = new_worker(), SHARED_LEASE if self.presence.is_shared else LEASE
        self.watched: dict[str, list[Watch]] = {}
        self.tap: Callable[[str, Sequence[journal.Record]], None] | None = None  # hears what this process commits
        self.shift: Shift | None = None
        self.closing = False
        self._resident: dict[Address, tuple[Mailbox, asyncio.Task[None]]] = {}
        self._awake: Counter[str] = Counter()
        self._strays: set[tuple[Address, int]] = set()
        self._background: set[asyncio.Task[Any]] = set()

    async def start(self) -> None:
        await self.presence.join(self.worker)
        self.spawn(self._poll())

    async def close(self) -> None:
        self.closing = True
        await self.hand_back(lambda _: True)
        for task in self._background:
            task.cancel()

    async def hand_back(self, which: Callable[[Mailbox], bool]) -> None:
        """Let effects in flight finish, then give mailboxes up, so that nobody has to wait out their leases."""
        give_up = time.monotonic() + GRACE
        releases = []
        while leaving := [mailbox for mailbox, _ in self._resident.values() if which(mailbox)]:
            for mailbox in leaving:
                mailbox.leaving = True
                if not mailbox.acting or time.monotonic() > give_up:
                    self._evict(mailbox)
                    if mailbox.parked_at is None:
                        releases.append(self._release(mailbox.address, mailbox.epoch))
            await asyncio.sleep(0.01 if any(not mailbox.closed for mailbox in leaving) else 0)
        # Also the releases of handlers that ended by themselves meanwhile.
        if releases := releases + [task for task in self._background if task.get_name() == "release"]:
            await asyncio.wait(releases, timeout=self.lease)

    async def post[T](self, run: str, work: Callable[[Post], T], *, sync: bool = False) -> T:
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

    def count_awake(self, run: str) -> int:
        return self._awake[run]

    def awake(self) -> list[Address]:
        return [address for address, (mailbox, _) in self._resident.items() if mailbox.parked_at is None]

    def is_alive(self, worker: str) -> bool | None:
        """None where it cannot be told. A worker that lost its connection may live on."""
        alive = is_alive(worker)
        return True if alive is None and self.presence.is_present(worker) else alive

    def is_lost(self, worker: str) -> bool:
        """Whether its leases need not be waited out."""
        return worker != self.worker and (is_alive(worker) is False or self.presence.is_gone(worker))

    def takes(self, address: Address, *, fresh: bool = False) -> bool:
        """Whether this process would handle the mailbox now. A `fresh` one is a run that has not begun."""
        if self.closing:
            return False
        if self.shift and self.shift.serves(address.queue):
            return self.shift.has_room(address, fresh)
        return address.run in self.watched and not self.presence.has_workers

    async def pick_up(self, run: str) -> None:
        """Take what is due of one run, without waiting out the lease of a process that is known to be dead."""
        if self.presence.has_workers and not self.shift:
            return
        sql = "SELECT task, queue, worker, due, fresh FROM mailboxes WHERE run = ? AND due IS NOT NULL"
        now, rows = await self.database.read(lambda tx: (tx.now, tx.execute(sql, run)))
        claims = []
        for task, queue, worker, due, fresh in rows:
            address, is_free = Address(run, task, queue), due <= now and (not worker or self.presence.is_steady)
            if (is_free or (worker and self.is_lost(worker))) and self.takes(address, fresh=fresh):
                claims.append(self.offer(address, worker))
        if claims:
            await asyncio.wait(claims)
        for claim in claims:
            claim.result()

    def offer(self, address: Address, holder: str | None = None) -> asyncio.Task[None]:
        """Handle a mailbox if it is due, or take it from `holder`. Until that is known it counts as awake."""

        def claim(post: Post) -> None:
            for epoch, strikes in leases.claim(post.tx, address, self.worker, self.lease, holder):
                if self.shift and not self.shift.dares(address, strikes):
                    leases.release(post.tx, address, epoch)
                else:
                    self.activate(post.tx, address, epoch)

        async def offer() -> None:
            try:
                if address in self._resident:
                    self._resident[address][0].ring()
                else:
                    await self.post(address.run, claim)
            finally:
                self._count(address, -1)

        self._count(address, +1)
        return self.spawn(offer())

    def activate(self, tx: Transaction, address: Address, epoch: int) -> None:
        """Start the handler once the transaction is committed. Its slot is taken now."""
        self._count(address, +1)
        tx.failed(lambda _: self._count(address, -1))
        records = journal.of_task(tx, address.run, address.task)
        tx.after(lambda: self._admit(Mailbox(self, address, epoch, records)))

    def ring(self, addresses: Sequence[Address]) -> None:
        """These mailboxes have become due."""
        for address in addresses:
            if address in self._resident:
                self._resident[address][0].ring()
            elif self.takes(address):
                self.offer(address)
            else:
                self.pass_on(address)

    def pass_on(self, address: Address, *, fresh: bool = False) -> None:
        if not self.dispatcher.announce(address) and self.shift:
            self.shift.note(address, fresh)

    def parked(self, mailbox: Mailbox) -> None:
        if mailbox.parked_at is None and not mailbox.closed:
            mailbox.parked_at = time.monotonic()
            self._count(mailbox.address, -1)

    def woke(self, mailbox: Mailbox) -> None:
        if mailbox.parked_at is not None and not mailbox.closed:
            mailbox.parked_at = None
            self._count(mailbox.address, +1)

    def lost(self, mailbox: Mailbox) -> None:
        """Another worker has had the mailbox since. The mail that woke this copy may still be waiting."""
        if not mailbox.closed:
            if self.takes(mailbox.address):
                self.offer(mailbox.address)
            self._evict(mailbox)

    def spawn[T](self, work: Coroutine[Any, Any, T], name: str | None = None) -> asyncio.Task[T]:
        """Do housekeeping that a later poll makes up for if it fails."""
        self._background.add(task := asyncio.create_task(work, name=name))
        task.add_done_callback(self._spawned)
        return task

    def _spawned(self, task: asyncio.Task[Any]) -> None:
        self._background.discard(task)
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            log.warning("%s", error)

    def _admit(self, mailbox: Mailbox) -> None:
        if stale := self._resident.get(mailbox.address):
            self._evict(stale[0])
        if self.closing:
            self._count(mailbox.address, -1)
            self._release(mailbox.address, mailbox.epoch)
        else:
            self._resident[mailbox.address] = mailbox, asyncio.create_task(self._serve(mailbox))

    async def _serve(self, mailbox: Mailbox) -> None:
        try:
            await self._handle(mailbox)
        except Fenced:
            if mailbox.leaving and not mailbox.closed:
                self._release(mailbox.address, mailbox.epoch)
        except Exception as error:
            # The mailbox is handed back, and tried again after a pause by whoever wants the run.
            for watch in self.watched.get(mailbox.run, ()):
                watch.error = error
                watch.quiet.set()
            if mailbox.run not in self.watched:
                log.error("run %s is held up: %s", mailbox.run, error)
            version = self.shift.version if self.shift and not isinstance(error, StoreError) else None
            self._release(mailbox.address, mailbox.epoch, RETRY, version)
        finally:
            self._forget(mailbox)

    def _release(
        self, address: Address, epoch: int, pause: float = 0.0, shunned: str | None = None
    ) -> asyncio.Task[None]:
        return self.spawn(
            self.post(address.run, lambda p: leases.release(p.tx, address, epoch, pause, shunned)), "release"
        )

    def _evict(self, mailbox: Mailbox) -> None:
        self._resident[mailbox.address][1].cancel()
        self._forget(mailbox)

    def _forget(self, mailbox: Mailbox) -> None:
        mailbox.closed = True
        if self._resident.get(mailbox.address, (None,))[0] is mailbox:
            del self._resident[mailbox.address]
            if mailbox.parked_at is None:
                self._count(mailbox.address, -1)

    def _count(self, address: Address, change: int) -> None:
        run = address.run
        self._awake[run] += change
        if not self._awake[run]:
            del self._awake[run]
            for watch in self.watched.get(run, ()):
                watch.quiet.set()
        if self.shift:
            self.shift.count(address, change)

    async def _poll(self) -> None:
        renewed = time.monotonic()
        while True:
            await asyncio.sleep(POLL)
            with suppress(StoreError):  # the handlers and the watchers meet it too, and report it
                if self._resident and time.monotonic() - renewed > self.lease / 6:
                    renewed = time.monotonic()
                    await self._renew()
                    self._trim()
            await self._look_in()

    async def _look_in(self) -> None:
        """Have the watchers look at their runs, except those that workers are known to be busy with."""
        runs = [run for run in self.watched if run not in self._awake]
        busy: set[str] = set()
        if runs and (self.presence.has_workers or (self.shift and self.shift.serves_all)):
            with suppress(StoreError):
                busy = await self.database.read(partial(leases.busy_runs, runs=runs))
        for run in runs:
            for watch in self.watched.get(run, ()) if run not in busy else ():
                watch.quiet.set()

    async def _renew(self) -> None:
        """Extend this worker's leases, and notice the mail and the takeovers of other processes."""
        awake = [mailbox for mailbox, _ in self._resident.values() if mailbox.parked_at is None]
        rows = await self.database.write(lambda tx: leases.renew(tx, self.worker, self.lease)) if awake else []
        held = {(Address(run, task, queue), epoch): mail for run, task, queue, epoch, mail in rows}
        for mailbox in awake:
            if held.get((mailbox.address, mailbox.epoch), True) and not mailbox.closed and mailbox.parked_at is None:
                mailbox.ring()
        # A claim or a release whose commit was in doubt can leave a lease that no handler has.
        strays = held.keys() - {(address, mailbox.epoch) for address, (mailbox, _) in self._resident.items()}
        for address, epoch in strays & self._strays:
            self._release(address, epoch)
        self._strays = strays

    def _trim(self) -> None:
        now, lingering = time.monotonic(), 0
        for mailbox, _ in reversed(list(self._resident.values())):
            if mailbox.parked_at is not None:
                lingering += (is_spare := mailbox.run not in self.watched and not mailbox.acting)
                if now - mailbox.parked_at > LINGER or (is_spare and lingering > MAX_LINGERING):
                    self._evict(mailbox)
