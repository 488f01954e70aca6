"""A worker's shift: which mailboxes it takes, how many at once, and what it does about workers that are lost."""

import asyncio
import logging
import random
import time
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from catherd.bus import leases
from catherd.bus.bus import POLL, Bus
from catherd.bus.dispatcher import Address, Done
from catherd.bus.leases import Lease
from catherd.bus.post import Post
from catherd.spec.errors import StoreError
from catherd.store.database import Transaction

AHEAD = 16  # hints of one queue that a worker holds
HOLD = 60.0  # and for how long, which is far below a broker's ack timeout
SUSPECT, QUARANTINE = 2, 3  # strikes
SET_ASIDE = 600.0
log = logging.getLogger("catherd")


@dataclass
class Lane:
    """Mailboxes that wait for a slot: those found in the store go first, then those of hints."""

    found: dict[Address, None] = field(default_factory=dict)
    hints: dict[Address, tuple[Done, float]] = field(default_factory=dict)
    has_more: bool = False  # the store has more than was read

    def __bool__(self) -> bool:
        return bool(self.found or self.hints or self.has_more)

    def pop(self) -> tuple[Address, Done | None] | None:
        if (address := next(iter(self.found or self.hints), None)) is None:
            return None
        self.found.pop(address, None)
        return address, self.hints.pop(address, (None,))[0]


class Shift:
    """Runs that have begun go before new ones, so a backlog waits in the store and drains from its front.

    `light` queues only coordinate other mailboxes. Every worker serves them, and they never wait for a slot.
    `queues` are those to hear hints of. With `only`, no others are served.
    """

    def __init__(
        self,
        bus: Bus,
        *,
        queues: Collection[str],
        light: Collection[str],
        only: bool,
        slots: int,
        version: str,
        quarantine: Callable[[Post, str], None],
    ) -> None:
        self.bus, self.slots, self.version, self._quarantine = bus, slots, version, quarantine
        self._light, self._queues, self._only = {"", *light}, {"", *light, *queues}, only
        self.is_draining = False
        self.load = self.tasks = 0  # the mailboxes that are awake, and those of them that take a slot
        self.totals: Counter[str] = Counter()
        self._awake: Counter[Address] = Counter()
        self._begun, self._fresh = Lane(), Lane()
        self._suspect: Address | None = None
        self._is_filling = False
        self._hungry = asyncio.Event()
        self._sweeper: asyncio.Task[None] | None = None

    async def begin(self) -> None:
        bus = self.bus
        bus.shift = self  # before any hint comes, or its task would take no slot and not be drained
        for address in bus.awake():
            self.count(address, +1)
        await bus.dispatcher.listen(self._queues, min(AHEAD, self.slots), self._hear)
        await bus.presence.join(bus.worker, working=True)
        self._sweeper = bus.spawn(self._sweep_on())

    async def end(self, drain: float) -> None:
        """Take nothing more, give what is at work some time to finish, and hand back the rest."""
        bus, give_up = self.bus, time.monotonic() + drain
        self.is_draining = True
        try:
            if self._sweeper:
                self._sweeper.cancel()
            await bus.presence.join(bus.worker)
            await bus.dispatcher.stop_listening()
            while any(address.run not in bus.watched for address in self._awake) and time.monotonic() < give_up:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
            await bus.hand_back(lambda mailbox: mailbox.run not in bus.watched)
        finally:
            bus.shift = None

    @property
    def serves_all(self) -> bool:
        return not self.is_draining and not self._only

    def serves(self, queue: str) -> bool:
        return not self.is_draining and (not self._only or queue in self._queues)

    def has_room(self, address: Address, fresh: bool) -> bool:
        if fresh:
            return self.load < self.slots and not self._begun and not self._fresh
        return address.queue in self._light or self.tasks < self.slots

    def dares(self, address: Address, strikes: int) -> bool:
        """A worker has one suspect at a time, so that the neighbours of a deadly task are not blamed with it."""
        if strikes >= SUSPECT:
            if self._suspect not in (None, address):
                return False
            self._suspect = address
        return True

    def count(self, address: Address, change: int) -> None:
        was_awake = address in self._awake
        self._awake[address] += change
        if self._awake[address] <= 0:
            del self._awake[address]
        if step := (address in self._awake) - was_awake:
            self.load += step
            self.tasks += step * (address.queue not in self._light)
        if step < 0:
            self._suspect = None if address == self._suspect else self._suspect
            self._fill_soon()

    def note(self, address: Address, fresh: bool) -> None:
        """A mailbox is due, and nobody else can be told."""
        lane = self._fresh if fresh else self._begun
        if self.serves(address.queue):
            if len(lane.found) < self.slots and not lane.has_more:
                lane.found[address] = None
            else:
                lane.has_more = True
            self._fill_soon()

    def _hear(self, address: Address, done: Done) -> None:
        lane = self._begun if address.task else self._fresh
        self.totals["hints"] += 1
        if address in lane.hints:
            done()
        elif address.task and address.queue in self._light and self.serves(address.queue):
            self.bus.offer(address).add_done_callback(lambda _: done())
        else:
            lane.hints[address] = done, time.monotonic()
            self._fill_soon()

    def _fill_soon(self) -> None:
        # Not at once: the commit that freed a slot may be about to hand it to the next task of the same run.
        if not self._is_filling and (self._begun or self._fresh):
            self._is_filling = True
            asyncio.get_running_loop().call_soon(self._fill)

    def _fill(self) -> None:
        self._is_filling = False
        while self.load < self.slots and not self.is_draining and (lane := self._begun or self._fresh):
            if (waiting := lane.pop()) is None:
                return self._hungry.set()
            address, done = waiting
            claim = self.bus.offer(address)
            if done:
                claim.add_done_callback(lambda _, done=done: done())  # type: ignore[misc]

    async def _sweep_on(self) -> None:
        """The store is polled for timers, lost hints and lost workers, and is all that is needed without a broker."""
        while True:
            self._hungry.clear()
            try:
                await self._sweep()
            except StoreError as error:
                log.warning("%s", error)
                await asyncio.sleep(4 * POLL)
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL):
                    await self._hungry.wait()

    async def _sweep(self) -> None:
        lost, light, begun, fresh = await self.bus.database.read(self._look)
        for address in light:
            self.bus.offer(address)
        for lane, found in ((self._begun, begun), (self._fresh, fresh)):
            lane.has_more = not lane.hints and len(found) >= self._window(lane)
            if self.bus.presence.is_shared and not lane.hints:
                random.shuffle(found)  # or all workers would reach for the same ones
            lane.found = dict.fromkeys(address for address in found if address not in self._awake)
            lane.has_more &= bool(lane.found)
            for address in [address for address, (_, at) in lane.hints.items() if time.monotonic() - at > HOLD]:
                lane.hints.pop(address)[0]()
        self._fill()
        await asyncio.gather(*(self.bus.post(each.address.run, partial(self._free, each, dead)) for each, dead in lost))

    def _window(self, lane: Lane) -> int:
        """While hints flow, a few are enough to keep one whose hint was lost from starving."""
        return 2 if lane.hints else max(32, 2 * self.slots)

    def _look(self, tx: Transaction) -> tuple[list[tuple[Lease, bool]], list[Address], list[Address], list[Address]]:
        lost = []
        for worker, first in leases.holders(tx):
            if (is_dead := self.bus.is_lost(worker)) or (first <= tx.now and self.bus.presence.is_steady):
                held = leases.held_by(tx, worker)
                lost += [(e, is_dead) for e in held if is_dead or (e.has_run_out and e.address not in self._awake)]
        due = partial(leases.due, tx, version=self.version, strikes=SUSPECT if self._suspect else 2**31)
        light, begun, window = [], [], self._window(self._begun)
        for queue in filter(self.serves, leases.queues_due(tx)):
            if queue in self._light:
                light += due(queue, max(256, self.slots))
            else:
                begun += due(queue, window)
        fresh = due("", self._window(self._fresh), fresh=True)
        return lost, [a for _, a in light], [a for _, a in sorted(begun)[:window]], [a for _, a in fresh]

    def _free(self, lease: Lease, is_dead: bool, post: Post) -> None:
        address = lease.address
        if not (strikes := leases.strike(post.tx, lease, is_dead)):
            return
        post.tx.after(lambda: self.totals.update(["takeovers"]))
        if strikes < QUARANTINE:
            return post.tx.after(lambda: self.bus.ring([address]))
        if strikes == QUARANTINE:
            self._quarantine(post, address.task)
            post.tx.after(lambda: self.totals.update(["quarantined"]))
        # If even stopping it is deadly, it is tried only now and then.
        leases.set_back(post.tx, address, SET_ASIDE if strikes > QUARANTINE else 0.0)
        log.error("task '%s' of run %s is in quarantine: %d workers died on it", address.task, address.run, strikes)
