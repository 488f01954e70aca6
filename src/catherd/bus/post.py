"""Sending, inside one transaction on one run."""

from typing import TYPE_CHECKING, Any

from catherd.bus import journal
from catherd.bus.dispatcher import Address
from catherd.spec.values import encode
from catherd.store.database import Transaction

if TYPE_CHECKING:
    from catherd.bus.bus import Bus

_OPEN = (
    "INSERT INTO mailboxes (run, task, queue, epoch, worker, due, busy, mail, fresh) VALUES (?, ?, ?, 0, ?, ?, 1, 0, ?)"
)
# A held mailbox keeps its lease: its worker sees the flag at its next commit or heartbeat.
_RING = (
    "UPDATE mailboxes SET mail = 1, busy = 1, fresh = 0, due = CASE WHEN worker IS NULL THEN ? ELSE due END"
    " WHERE run = ?"
)


class Post:
    """Transactions on one run take turns, so its journal has one order and its ledger needs no other lock."""

    def __init__(self, bus: Bus, tx: Transaction, run: str) -> None:
        tx.lock(run)
        self.bus, self.tx, self.run = bus, tx, run

    def append(self, task: str, key: str, kind: str, value: Any) -> None:
        self.tx.execute(journal.APPEND, self.run, task, key, kind, self.tx.now, body := encode(value))
        if tap := self.bus.tap:
            self.tx.after(lambda: tap(self.run, [journal.Record(0, task, key, kind, self.tx.now, body)]))

    def open(self, task: str, queue: str, kind: str, value: Any) -> None:
        """Make a mailbox, with its first message. Where this process will handle it, it is born claimed."""
        self.append(task, kind, kind, value)
        address = Address(self.run, task, queue)
        mine = self.bus.takes(address, fresh=not task)
        if mine:
            self.bus.activate(self.tx, address, epoch=0)
            self.tx.execute(_OPEN, *address, self.bus.worker, self.tx.now + self.bus.lease, 0)
        else:
            self.tx.execute(_OPEN, *address, None, self.tx.now, int(not task))
            self.tx.after(lambda: self.bus.pass_on(address, fresh=not task))

    def send(self, task: str, key: str, kind: str, value: Any) -> None:
        self.append(task, key, kind, value)
        self._ring(self.tx.execute(f"{_RING} AND task = ? RETURNING task, queue", self.tx.now, self.run, task))

    def broadcast(self, top: str, key: str, kind: str, value: Any, *, skip: str | None = None) -> list[str]:
        """Send one message to every open mailbox of a task and of those below it, and say which they were."""
        below, parameters = journal.under(top)
        sql = f"{_RING} AND {below} AND task <> ? RETURNING task, queue"
        rows = self.tx.execute(sql, self.tx.now, self.run, *parameters, "/" if skip is None else skip)
        for task, _ in rows:
            self.append(task, key, kind, value)
        self._ring(rows)
        return [task for task, _ in rows]

    def _ring(self, rows: list[tuple[Any, ...]]) -> None:
        if rows:
            self.tx.after(lambda: self.bus.ring([Address(self.run, task, queue) for task, queue in rows]))
